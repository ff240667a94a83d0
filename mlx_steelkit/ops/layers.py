"""Products with a layer's weights: (out, in), or (experts, out, in) with `indices`."""

from collections.abc import Sequence

import mlx.core as mx

from mlx_steelkit.dispatch.problem import PARTS, SIDES, Format, Shape
from mlx_steelkit.dtypes import dtype_name
from mlx_steelkit.ops.call import Call, given, weighted
from mlx_steelkit.ops.fused import Epilogue, Operands, run
from mlx_steelkit.ops.weights import Quantized, format_of
from mlx_steelkit.tracer.captures import known_pure

Weight = mx.array | Quantized
LoRA = tuple[mx.array, mx.array]

_LINEAR = Call("linear", ("a", "b"), weight=True)
_BIASED = Call("linear", ("a", "b", "c"), weight=True)
_PARTS = {side: [f"{side}_{part}" for part in PARTS] for side, _ in SIDES}
# With fewer routed rows than this, sorting them takes more launches than it saves.
_MIN_ROWS_TO_SORT = 64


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
) -> mx.array:
    """`epilogue(x @ w.T + bias, *operands)`. `lora=(x_a, b)` adds `x_a @ b` before the epilogue.

    With `indices`, each matrix of `x` (..., M, in) meets the expert that its index picks from `w`,
    from `bias` (experts, out) and from `b` (experts, rank, out). `sorted_indices` promises that
    they never decrease.
    """
    if indices is None and lora is None and type(w) is mx.array:
        if bias is None:
            return run(_LINEAR, (x, w), epilogue, operands, out_dtype)
        return run(_BIASED, (x, w, bias), epilogue, operands, out_dtype)
    stored, format, parts = _side("linear", "b", "w", w, "lora", lora)
    roles, arrays = given(rhs=indices, c=bias)
    roles = ("a", "b", *roles, *parts)
    call = weighted("linear", roles, True, bool(sorted_indices), format)
    return run(call, (x, stored, *arrays, *parts.values()), epilogue, operands, out_dtype)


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
        raise _not_a_weight(op, name, w)
    if lora is not None:
        if not isinstance(lora, tuple | list) or len(lora) != 2:
            raise TypeError(f"[{op}] {lora_name} must be a pair of arrays, (x_a, b)")
        parts[left], parts[right] = lora
    return w, format, parts


def _not_a_weight(op: str, name: str, w: object) -> TypeError:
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
) -> mx.array:
    """`activation(gate, up, *operands)` of two linear layers, neither of which is stored.

    The default is SwiGLU: `silu(gate) * up`. `indices` and each LoRA are as in `linear`.
    """
    if activation is None and isinstance(operands, tuple | list) and operands:
        raise ValueError(
            "[gated_linear] operands are arguments for an activation, and there is none"
        )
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
    call = weighted("gated_linear", roles, True, bool(sorted_indices), format)
    function = _swiglu if activation is None else activation
    return run(call, (x, gate, up, *arrays, *parts.values()), function, operands, out_dtype)


def moe(
    x: mx.array,
    w_gate: Weight,
    w_up: Weight,
    w_down: Weight,
    indices: mx.array,
    weights: mx.array | None = None,
    *,
    biases: Sequence[mx.array | None] | None = None,
    activation: Epilogue | None = None,
) -> mx.array:
    """A mixture of gated MLPs: `x` (..., in) goes through the experts in `indices` (..., top_k).

    Returns (..., top_k, out), or with `weights` (..., top_k) their weighted sum (..., out).
    `biases` is (gate, up, down), each (experts, out) or None.
    """
    _check_routing(x, w_gate, w_down, indices, weights, biases)
    gate_bias, up_bias, down_bias = biases or (None,) * 3
    indices = mx.stop_gradient(indices)
    # Reshapes, because mx.vmap misplaces its axis when indexing adds two.
    rows, routed, scales = x.reshape(*x.shape[:-1], 1, 1, x.shape[-1]), indices, weights
    sort = indices.size >= _MIN_ROWS_TO_SORT
    if sort:
        order = mx.argsort(indices.reshape(-1))
        rows = x.reshape(-1, 1, x.shape[-1])[order // indices.shape[-1]]
        routed = indices.reshape(-1)[order]
        scales = None if weights is None else weights.reshape(-1)[order]

    hidden = gated_linear(
        rows,
        w_gate,
        w_up,
        gate_bias=gate_bias,
        up_bias=up_bias,
        activation=activation,
        indices=routed,
        sorted_indices=sort,
    )
    y = linear(
        hidden,
        w_down,
        down_bias,
        epilogue=None if scales is None else mx.multiply,
        operands=() if scales is None else (scales.reshape(*scales.shape, 1, 1),),
        indices=routed,
        sorted_indices=sort,
    )
    y = (y[mx.argsort(order)] if sort else y).reshape(*indices.shape, y.shape[-1])
    return y if weights is None else y.sum(-2)


def _check_routing(
    x: mx.array,
    w_gate: Weight,
    w_down: Weight,
    indices: mx.array,
    weights: mx.array | None,
    biases: Sequence[mx.array | None] | None,
) -> None:
    arrays = {"x": x, "indices": indices}
    for name, array in (arrays if weights is None else arrays | {"weights": weights}).items():
        if not isinstance(array, mx.array):
            raise TypeError(f"[moe] {name} must be an mx.array, not {type(array).__name__}")
    if biases is not None and not (isinstance(biases, tuple | list) and len(biases) == 3):
        raise ValueError("[moe] biases must be a tuple of three: (gate, up, down)")
    if not x.ndim or not indices.ndim or x.shape[:-1] != indices.shape[:-1]:
        raise ValueError(
            "[moe] x must be (..., in) and indices (..., top_k), with the same leading dimensions: "
            f"got x {x.shape}, indices {indices.shape}"
        )
    if weights is not None and weights.shape != indices.shape:
        raise ValueError(
            f"[moe] weights must have the shape of indices {indices.shape}, not {weights.shape}"
        )
    gate, down = _shape("w_gate", w_gate), _shape("w_down", w_down)
    if len(gate) != 3 or len(down) != 3 or down[::2] != gate[:2]:
        raise ValueError(
            "[moe] w_gate must be (experts, hidden, in) and w_down (experts, out, hidden): "
            f"got w_gate {gate}, w_down {down}"
        )
    if x.shape[-1] != gate[2]:
        raise ValueError(f"[moe] x {x.shape} must end in the last dimension of w_gate {gate}")
    if not mx.issubdtype(indices.dtype, mx.integer):
        raise ValueError(f"[moe] indices must hold integers, not {dtype_name(indices.dtype)}")
    for i, (bias, w) in enumerate(zip(biases or (), (gate, gate, down), strict=False)):
        if isinstance(bias, mx.array) and bias.shape != w[:2]:
            raise ValueError(f"[moe] biases[{i}] must be (experts, out) {w[:2]}, not {bias.shape}")


def _shape(name: str, w: Weight) -> Shape:
    """That the weight stands for."""
    array = w.packed if isinstance(w, Quantized) else w
    if not isinstance(array, mx.array):
        raise _not_a_weight("moe", name, array)
    if isinstance(w, Quantized) and array.ndim:
        bits = format_of("moe", w.mode, w.bits, w.group_size).bits
        return *array.shape[:-1], array.shape[-1] * 32 // bits
    return array.shape
