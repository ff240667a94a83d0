"""Paged attention is for inference: it refuses derivatives, and maps by a call for each index."""

from collections.abc import Sequence
from typing import Any, NoReturn

import mlx.core as mx

from mlx_steelkit.core.derivatives import with_rules
from mlx_steelkit.core.errors import UnsupportedError
from mlx_steelkit.runtime.binder import Function


def for_inference(function: Function) -> Function:
    def vmap(inputs: Sequence[mx.array], axes: Sequence[int | None]) -> Any:
        pairs = list(zip(inputs, axes, strict=True))
        count = next(x.shape[axis] for x, axis in pairs if axis is not None)
        again = for_inference(function)
        each = (
            again(*(x if a is None else mx.take(x, i, a) for x, a in pairs)) for i in range(count)
        )
        found = [mx.stack(list(parts)) for parts in zip(*each, strict=True)]
        return found, [0] * len(found)

    return with_rules(function, _refuse, _refuse, vmap)


def _refuse(*_: object) -> NoReturn:
    raise UnsupportedError(
        "[paged_attention] it is for inference, and has no derivative. To train on a ragged batch, "
        "use scaled_dot_product_attention with key_ranges."
    )
