"""A mixture of experts, as two layer ops between a sort and its inverse."""

from collections.abc import Sequence

import mlx.core as mx

from mlx_steelkit.core.dtypes import dtype_name
from mlx_steelkit.core.operands import Shape
from mlx_steelkit.core.quantized import Quantized, format_of
from mlx_steelkit.families.gemm.ops.layers import Weight, gated_linear, linear, not_a_weight
from mlx_steelkit.families.gemm.product import Epilogue

# With fewer routed rows than this, sorting them takes more launches than it saves.
MIN_ROWS_TO_SORT = 64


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
    sort = indices.size >= MIN_ROWS_TO_SORT
    if sort:
        order = mx.argsort(indices.reshape(-1))
        rows = rows.flatten(0, -3)[order // indices.shape[-1]]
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
        raise not_a_weight("moe", name, array)
    if isinstance(w, Quantized) and array.ndim:
        bits = format_of("moe", w.mode, w.bits, w.group_size).bits
        return *array.shape[:-1], array.shape[-1] * 32 // bits
    return array.shape
