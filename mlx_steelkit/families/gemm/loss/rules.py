"""The loss's derivative and vmap rules.

A rule is not told which of its gradients are wanted. Elsewhere that is harmless, as MLX never
evaluates the others. Here each block waits for all of the last block's products, so an unwanted
gradient would be computed. So every array has a witness: a zero that is added to the loss, and
whose own rule MLX calls only if that array's gradient is wanted.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import mlx.core as mx

from mlx_steelkit.core.derivatives import (
    Axes,
    gradients_of,
    mapped_count,
    tangents_of,
    unrolled,
    with_rules,
)
from mlx_steelkit.core.dtypes import is_floating
from mlx_steelkit.families.gemm import reduction
from mlx_steelkit.families.gemm.loss.backward import Backward
from mlx_steelkit.families.gemm.loss.forward import Logits, forward
from mlx_steelkit.families.gemm.product import product
from mlx_steelkit.runtime.calls import current_stream
from mlx_steelkit.tracer.graph import Unfusable

Arrays = Sequence[mx.array]


def differentiable(logits: Logits, stream: mx.Stream, *given: mx.array) -> mx.array:
    """`forward`, of the targets and then the arrays. Only its losses have derivatives."""
    wanted: set[int] = set()

    def vjp(primals: Arrays, cotangent: mx.array, result: mx.array) -> tuple[mx.array, ...]:
        with mx.stream(stream):
            found = _gradients(logits, sorted(wanted), result, cotangent[:, 0], *primals)
        # Should MLX use one that had no witness, it is NaN, and not silently zero.
        return tuple(
            found[i].astype(x.dtype)
            if i in found
            else _filled(x, math.nan if is_floating(x) else 0)
            for i, x in enumerate(primals, -1)
        )

    def jvp(primals: Arrays, tangents: Arrays) -> mx.array:
        with mx.stream(stream):
            (change,) = tangents_of(functools.partial(_unchunked, logits), primals, tangents)
        return mx.stack([change, mx.zeros_like(change)], axis=-1)

    vmap = functools.partial(unrolled, functools.partial(differentiable, logits, stream))
    with mx.stream(stream):
        arrays, zeros = zip(*map(_with_a_zero, given[1:]), strict=True)
        result = with_rules(functools.partial(forward, logits), vjp, jvp, vmap)(given[0], *arrays)
        stopped = mx.stop_gradient(result)
        for i, zero in enumerate(zeros):
            # Coming after the result puts a witness's rule before the result's.
            result = result + _witness(functools.partial(wanted.add, i))(zero, stopped)
        return result


# An array, and a stand-in for its witness to read. A second reader of the array itself would have
# MLX add their gradients, in a copy.
_with_a_zero = with_rules(
    lambda x: (x, mx.array(0.0)),
    lambda _, cotangents, __: cotangents[0],
    lambda _, tangent: (tangent, mx.array(0.0)),
    lambda x, axis: ((x, mx.zeros(x.shape[axis])), (axis, 0)),
)


def _filled(x: mx.array, value: float) -> mx.array:
    return mx.broadcast_to(mx.array(value, x.dtype), x.shape)


def _witness(note: Callable[[], None]) -> Callable[..., mx.array]:
    def vjp(primals: Arrays, *_: Any) -> tuple[mx.array, ...]:
        note()
        return tuple(_filled(x, 0) for x in primals)

    def zero(*_: Any) -> mx.array:
        return mx.array(0.0)

    def vmap(inputs: Arrays, axes: Axes) -> tuple[mx.array, int]:
        return mx.zeros(mapped_count(inputs, axes)), 0

    return with_rules(zero, vjp, zero, vmap)


def _gradients(
    logits: Logits, wanted: Sequence[int], result: mx.array, weights: mx.array, *given: mx.array
) -> dict[int, mx.array]:
    """By their places among the arrays, which follow the targets in `given`."""
    call, stream = logits.call, current_stream()
    for role in (call.roles[i] for i in wanted if i < len(call.roles)):
        if call.format and role.startswith("b"):
            raise ValueError(
                f"[{call.op}] a quantized head has no gradient in {call.name(role)}: freeze it, "
                "or pass it through mx.stop_gradient"
            )
    wanted = [i for i in wanted if is_floating(given[1 + i])]
    if not wanted:
        return {}
    if logits.epilogue:
        logits.epilogue.require_unchanged()

    def gradients(
        result: mx.array, weights: mx.array, targets: mx.array, *arrays: mx.array
    ) -> list[mx.array]:
        try:
            found = Backward(logits, targets, arrays, result, weights, wanted).gradients()
        except Unfusable:
            function = functools.partial(_unchunked, logits, targets)
            x = made_finite(arrays[0], weights == 0)
            found = dict(enumerate(gradients_of(function, (x, *arrays[1:]), [weights])))
        return [found[i] for i in wanted]

    def vmap(inputs: Arrays, axes: Axes) -> Any:
        with mx.stream(stream):
            return unrolled(ruled, inputs, axes)

    def refuse(*_: Any) -> NoReturn:
        raise ValueError(f"[{call.op}] has no second derivative")

    def ruled(*arrays: mx.array) -> list[mx.array]:
        return with_rules(gradients, refuse, refuse, vmap)(*arrays)

    return dict(zip(wanted, ruled(result, weights, *given), strict=True))


def made_finite(x: mx.array, is_ignored: mx.array) -> mx.array:
    """An ignored row may hold NaN, which a gradient's sum over rows would spread."""
    return mx.where(is_ignored[..., None] & ~mx.isfinite(x), 0, x)


def _unchunked(logits: Logits, targets: mx.array, *arrays: mx.array) -> mx.array:
    """The losses from stored logits, for MLX to differentiate."""
    count = len(logits.call.roles)
    y = product(logits.call, logits.route, current_stream(), *arrays[:count])
    if traced := logits.epilogue:
        traced.require_unchanged()
        y = traced(y.reshape(logits.shape), *arrays[count:]).astype(mx.float32).reshape(y.shape)
    return reduction.losses(y, targets)
