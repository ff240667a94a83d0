"""Paged attention is for inference: it refuses derivatives, and maps by a call for each index."""

from collections.abc import Sequence
from typing import Any, NoReturn

import mlx.core as mx

from mlx_steelkit.core.derivatives import Axes, unrolled, with_rules
from mlx_steelkit.core.errors import UnsupportedError
from mlx_steelkit.runtime.binder import Function


def for_inference(function: Function) -> Function:
    def vmap(inputs: Sequence[mx.array], axes: Axes) -> Any:
        return unrolled(for_inference(function), inputs, axes)

    return with_rules(function, _refuse, _refuse, vmap)


def _refuse(*_: object) -> NoReturn:
    raise UnsupportedError(
        "[paged_attention] it is for inference, and has no derivative. To train on a ragged batch, "
        "use scaled_dot_product_attention with key_ranges."
    )
