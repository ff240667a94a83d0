"""A language model's head and its loss, as one op."""

import math
import operator
from collections.abc import Sequence

import mlx.core as mx

from mlx_steelkit.core.arguments import Operands, checked_operands, signature_of
from mlx_steelkit.core.dtypes import dtype_name, dtype_named
from mlx_steelkit.core.operands import Shape
from mlx_steelkit.core.quirks.tracers import in_transform
from mlx_steelkit.families.gemm import reduction as reductions
from mlx_steelkit.families.gemm.epilogue import require_broadcastable, run
from mlx_steelkit.families.gemm.loss.forward import Logits, forward
from mlx_steelkit.families.gemm.loss.rules import differentiable, made_finite
from mlx_steelkit.families.gemm.ops.layers import Weight, linear_call
from mlx_steelkit.families.gemm.product import Epilogue, traced_function
from mlx_steelkit.families.gemm.shapes import describe
from mlx_steelkit.families.gemm.stock import clamped
from mlx_steelkit.runtime.calls import current_stream
from mlx_steelkit.runtime.context import current_route

_OP = "linear_cross_entropy"


def linear_cross_entropy(
    x: mx.array,
    w: Weight,
    targets: mx.array,
    bias: mx.array | None = None,
    *,
    epilogue: Epilogue | None = None,
    operands: Operands = (),
    ignore_index: int = -100,
    reduction: str = "none",
) -> mx.array:
    """The cross-entropy of `epilogue(x @ w.T + bias, *operands)`, in float32. The logits are never
    stored whole.

    `x` is (..., in), `w` is (vocabulary, in) and `targets` is (...). A target equal to
    `ignore_index` gives zero loss and gradient, and any other outside the vocabulary gives NaN.
    `reduction` is "none", "sum" or "mean", which divides by the number of targets not ignored.
    """
    call, arrays = linear_call(w, bias, None, None, False, _OP)
    call, arrays = call._replace(out_dtype=mx.float32, wide=True), [x, *arrays]
    problem, shape, _ = describe(call, signature_of(call, arrays))
    _check(shape, targets, bias, reduction)
    checked = checked_operands(_OP, operands)
    if checked and epilogue is None:
        raise ValueError(f"[{_OP}] operands are arguments for an epilogue, and there is none")
    require_broadcastable(call, checked, shape)

    targets = mx.stop_gradient(targets)
    is_ignored, places = _equal(targets, ignore_index), clamped(targets, -1, problem.n)
    in_range = mx.clip(places, 0, problem.n - 1)
    dtype = dtype_named(problem.dtype)
    logits = Logits(call, current_route(), shape, dtype, None)
    losses = _losses(logits, in_range, is_ignored, arrays, epilogue, checked).reshape(targets.shape)
    # A factor, so that a bad target's gradient is NaN too.
    factors = mx.where(mx.logical_or(is_ignored, places == in_range), 1.0, math.nan)
    losses = mx.where(is_ignored, 0, losses * factors)
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / mx.maximum((~is_ignored).sum(), 1)


def _check(shape: Shape, targets: mx.array, bias: mx.array | None, reduction: str) -> None:
    """`shape` is the logits'."""
    if not isinstance(reduction, str) or reduction not in ("none", "sum", "mean"):
        raise ValueError(f'[{_OP}] reduction must be "none", "sum" or "mean", not {reduction!r}')
    if not isinstance(targets, mx.array):
        raise TypeError(f"[{_OP}] targets must be an mx.array, not {type(targets).__name__}")
    if not mx.issubdtype(targets.dtype, mx.integer):
        raise ValueError(f"[{_OP}] targets must hold integers, not {dtype_name(targets.dtype)}")
    if targets.shape != shape[:-1]:
        raise ValueError(
            f"[{_OP}] targets must have one entry for each row of x, in shape {shape[:-1]}, but "
            f"has shape {targets.shape}"
        )
    if not shape[-1]:
        raise ValueError(f"[{_OP}] w must have at least one row")
    if bias is not None and bias.shape != shape[-1:]:
        raise ValueError(f"[{_OP}] bias must have shape {shape[-1:]}, not {bias.shape}")


def _equal(targets: mx.array, index: int) -> mx.array:
    """MLX would wrap the index into the targets' dtype: -100 is 156 as a uint8."""
    try:
        index = operator.index(index)
    except TypeError:
        kind = type(index).__name__
        raise TypeError(f"[{_OP}] ignore_index must be an int, not {kind}") from None
    limits = mx.iinfo(targets.dtype)
    if not limits.min <= index <= min(limits.max, 2**63 - 1):
        return mx.zeros(targets.shape, mx.bool_)
    return targets == mx.array(index, targets.dtype)


def _losses(
    logits: Logits,
    targets: mx.array,
    is_ignored: mx.array,
    arrays: Sequence[mx.array],
    epilogue: Epilogue | None,
    operands: Sequence[mx.array],
) -> mx.array:
    call, (x, *others) = logits.call, arrays
    traced, arguments = None, list[mx.array]()
    if epilogue is not None:
        traced, arguments = traced_function(call, signature_of(call, arrays), epilogue, operands)
    if not x.size or (traced and traced.obstacle):
        x = made_finite(x, is_ignored)
        # Only a program can be cut into blocks. `run` refuses, or says why in its plan.
        return reductions.losses(run(call, [x, *others], epilogue, operands, None), targets)
    logits = logits._replace(epilogue=traced)
    flat = (targets.flatten(), x.reshape(targets.size, x.shape[-1]), *others, *arguments)
    if in_transform():
        return differentiable(logits, current_stream(), *flat)[:, 0]
    return forward(logits, *flat)[:, 0]
