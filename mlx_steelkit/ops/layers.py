"""Products with a layer's weights: (out, in), or (experts, out, in) with `indices`."""

from collections.abc import Sequence

import mlx.core as mx

from mlx_steelkit.ops.call import Call, given
from mlx_steelkit.ops.fused import Epilogue, Operands, run
from mlx_steelkit.tracer.captures import known_pure

_LINEAR = Call("linear", ("a", "b"), weight=True)
_BIASED = Call("linear", ("a", "b", "c"), weight=True)
# With fewer routed rows than this, sorting them takes more launches than it saves.
_MIN_ROWS_TO_SORT = 64


def linear(
    x: mx.array,
    w: mx.array,
    bias: mx.array | None = None,
    *,
    epilogue: Epilogue | None = None,
    operands: Operands = (),
    out_dtype: mx.Dtype | None = None,
    indices: mx.array | None = None,
    sorted_indices: bool = False,
) -> mx.array:
    """`epilogue(x @ w.T + bias, *operands)`.

    With `indices`, each matrix of `x` (..., M, in) meets the expert that its index picks from `w`
    and from `bias` (experts, out). `sorted_indices` promises that they never decrease.
    """
    if indices is not None:
        roles, arrays = given(rhs=indices, c=bias)
        call = Call("linear", ("a", "b", *roles), True, sorted=bool(sorted_indices))
        return run(call, (x, w, *arrays), epilogue, operands, out_dtype)
    if bias is None:
        return run(_LINEAR, (x, w), epilogue, operands, out_dtype)
    return run(_BIASED, (x, w, bias), epilogue, operands, out_dtype)


@known_pure
def _swiglu(gate: mx.array, up: mx.array) -> mx.array:
    return gate * mx.sigmoid(gate) * up


def gated_linear(
    x: mx.array,
    w_gate: mx.array,
    w_up: mx.array,
    *,
    gate_bias: mx.array | None = None,
    up_bias: mx.array | None = None,
    activation: Epilogue | None = None,
    operands: Operands = (),
    out_dtype: mx.Dtype | None = None,
    indices: mx.array | None = None,
    sorted_indices: bool = False,
) -> mx.array:
    """`activation(gate, up, *operands)` of two linear layers, neither of which is stored.

    The default is SwiGLU: `silu(gate) * up`. `indices` are as in `linear`.
    """
    if activation is None and isinstance(operands, tuple | list) and operands:
        raise ValueError(
            "[gated_linear] operands are arguments for an activation, and there is none"
        )
    roles, arrays = given(rhs=indices, c=gate_bias, up_bias=up_bias)
    call = Call("gated_linear", ("a", "b", "up", *roles), True, sorted=bool(sorted_indices))
    function = _swiglu if activation is None else activation
    return run(call, (x, w_gate, w_up, *arrays), function, operands, out_dtype)


def moe(
    x: mx.array,
    w_gate: mx.array,
    w_up: mx.array,
    w_down: mx.array,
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
    w_gate: mx.array,
    w_down: mx.array,
    indices: mx.array,
    weights: mx.array | None,
    biases: Sequence[mx.array | None] | None,
) -> None:
    arrays = {"x": x, "w_gate": w_gate, "w_down": w_down, "indices": indices}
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
    if w_gate.ndim != 3 or w_down.ndim != 3 or w_down.shape[::2] != w_gate.shape[:2]:
        raise ValueError(
            "[moe] w_gate must be (experts, hidden, in) and w_down (experts, out, hidden): "
            f"got w_gate {w_gate.shape}, w_down {w_down.shape}"
        )
