"""Products with a layer's weights: (out, in), or (experts, out, in) with `indices`."""

import mlx.core as mx

from mlx_steelkit.core.arguments import Operands
from mlx_steelkit.core.quantized import Format, Quantized, format_of
from mlx_steelkit.families.gemm.call import Call, given, weighted
from mlx_steelkit.families.gemm.epilogue import run
from mlx_steelkit.families.gemm.norms import NormArguments, with_norm
from mlx_steelkit.families.gemm.ops.quantized import quantized_call
from mlx_steelkit.families.gemm.problem import PARTS, SIDES
from mlx_steelkit.families.gemm.product import Epilogue
from mlx_steelkit.tracer.captures import known_pure

Weight = mx.array | Quantized
LoRA = tuple[mx.array, mx.array]
Side = tuple[Weight, mx.array | None, LoRA | None]  # a weight, its bias and its LoRA

_LINEAR = Call("linear", ("a", "b"), weight=True)
_BIASED = Call("linear", ("a", "b", "c"), weight=True)
_PARTS = {side: [f"{side}_{part}" for part in PARTS] for side, _ in SIDES}


def linear(
    x: mx.array,
    w: Weight,
    bias: mx.array | None = None,
    *,
    epilogue: Epilogue | None = None,
    operands: Operands = (),
    out_dtype: mx.Dtype | None = None,
    lora: LoRA | None = None,
    indices: mx.array | None = None,
    sorted_indices: bool = False,
    norm: NormArguments | None = None,
) -> mx.array:
    """`epilogue(x @ w.T + bias, *operands)`. `lora=(x_a, b)` adds `x_a @ b` before the epilogue.

    With `indices`, each matrix of `x` (..., M, in) meets the expert that its index picks from `w`,
    from `bias` (experts, out) and from `b` (experts, rank, out). `sorted_indices` promises that
    they never decrease.

    `norm=(weight or None, eps)` first normalizes `x`, as `mx.fast.rms_norm` does.
    """
    if indices is lora is norm is None:  # a model makes hundreds of these calls for each token
        if type(w) is mx.array:
            call, inputs = (_LINEAR, [x, w]) if bias is None else (_BIASED, [x, w, bias])
            return run(call, inputs, epilogue, operands, out_dtype)
        if type(w) is Quantized and bias is w.global_scale is None:
            call, inputs = quantized_call("linear", x, *w[:6], True)
            return run(call, inputs, epilogue, operands, out_dtype)
    call, arrays = linear_call(w, bias, lora, indices, sorted_indices)
    if norm is not None:
        call, arrays = with_norm(call, arrays, norm)
    return run(call, (x, *arrays), epilogue, operands, out_dtype)


def linear_call(
    w: Weight,
    bias: mx.array | None,
    lora: LoRA | None,
    indices: mx.array | None,
    is_sorted: bool,
    op: str = "linear",
) -> tuple[Call, list[mx.array]]:
    """And the arrays that follow `x`."""
    stored, format, parts = _side(op, "b", "w", w, "lora", lora)
    roles, arrays = given(rhs=indices, c=bias)
    call = weighted(op, ("a", "b", *roles, *parts), True, bool(is_sorted), format)
    return call, [stored, *arrays, *parts.values()]


def _side(
    op: str, role: str, name: str, w: Weight, lora_name: str, lora: LoRA | None
) -> tuple[mx.array, Format | None, dict[str, mx.array]]:
    """The array that takes `role`, its format, and the side's other arrays by their roles."""
    format, parts = None, {}
    scales, biases, global_scale, left, right = _PARTS[role]
    if isinstance(w, Quantized):
        format = format_of(op, w.mode, w.bits, w.group_size)
        parts[scales] = w.scales
        if w.biases is not None:
            parts[biases] = w.biases
        if w.global_scale is not None:
            parts[global_scale] = w.global_scale
        w = w.packed
    elif not isinstance(w, mx.array):
        raise not_a_weight(op, name, w)
    if lora is not None:
        if not isinstance(lora, tuple | list) or len(lora) != 2:
            raise TypeError(f"[{op}] {lora_name} must be a pair of arrays, (x_a, b)")
        parts[left], parts[right] = lora
    return w, format, parts


def not_a_weight(op: str, name: str, w: object) -> TypeError:
    return TypeError(f"[{op}] {name} must be an mx.array or a Quantized, not {type(w).__name__}")


@known_pure
def _swiglu(gate: mx.array, up: mx.array) -> mx.array:
    return gate * mx.sigmoid(gate) * up


def gated_linear(
    x: mx.array,
    w_gate: Weight,
    w_up: Weight,
    *,
    gate_bias: mx.array | None = None,
    up_bias: mx.array | None = None,
    activation: Epilogue | None = None,
    operands: Operands = (),
    out_dtype: mx.Dtype | None = None,
    gate_lora: LoRA | None = None,
    up_lora: LoRA | None = None,
    indices: mx.array | None = None,
    sorted_indices: bool = False,
    norm: NormArguments | None = None,
) -> mx.array:
    """`activation(gate, up, *operands)` of two linear layers, neither of which is stored.

    The default is SwiGLU: `silu(gate) * up`. `indices`, `norm` and each LoRA are as in `linear`.
    """
    if activation is None and isinstance(operands, tuple | list) and operands:
        raise ValueError(
            "[gated_linear] operands are arguments for an activation, and there is none"
        )
    sides = (w_gate, gate_bias, gate_lora), (w_up, up_bias, up_lora)
    call, arrays = gated_call(*sides, indices, sorted_indices)
    if norm is not None:
        call, arrays = with_norm(call, arrays, norm)
    function = _swiglu if activation is None else activation
    return run(call, (x, *arrays), function, operands, out_dtype)


def gated_call(
    of_gate: Side, of_up: Side, indices: mx.array | None, is_sorted: bool
) -> tuple[Call, list[mx.array]]:
    """And the arrays that follow `x`."""
    (w_gate, gate_bias, gate_lora), (w_up, up_bias, up_lora) = of_gate, of_up
    gate, format, gate_parts = _side("gated_linear", "b", "w_gate", w_gate, "gate_lora", gate_lora)
    up, up_format, up_parts = _side("gated_linear", "up", "w_up", w_up, "up_lora", up_lora)
    if format != up_format:
        raise ValueError(
            "[gated_linear] w_gate and w_up must have one mode, bits and group_size, but they are "
            f"{format or 'dense'} and {up_format or 'dense'}"
        )
    roles, arrays = given(rhs=indices, c=gate_bias, up_bias=up_bias)
    parts = gate_parts | up_parts
    roles = ("a", "b", "up", *roles, *parts)
    call = weighted("gated_linear", roles, True, bool(is_sorted), format)
    return call, [gate, up, *arrays, *parts.values()]
