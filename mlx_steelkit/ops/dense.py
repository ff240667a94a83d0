"""Dense products: drop-ins for `mx.matmul` and `mx.addmm`, and the linear layer."""

import mlx.core as mx

from mlx_steelkit.ops.product import Call, Stream, product
from mlx_steelkit.runtime.context import current_route

_MATMUL = Call("matmul", ("a", "b", "c"))
_ADDMM = Call("addmm", ("a", "b", "c"))
_LINEAR = Call("linear", ("x", "w", "bias"), weight=True)


def matmul(a: mx.array, b: mx.array, /, *, stream: Stream = None) -> mx.array:
    """`a @ b`, with the broadcasting, promotion and 1-d rules of `mx.matmul`.

    Operands of any strides are read in place. Sums are float32.
    """
    return product(_MATMUL, current_route(), stream, a, b)


def addmm(
    c: mx.array,
    a: mx.array,
    b: mx.array,
    /,
    alpha: float = 1.0,
    beta: float = 1.0,
    *,
    stream: Stream = None,
) -> mx.array:
    """`alpha * (a @ b) + beta * c`, like `mx.addmm`. `c` broadcasts to the product's shape."""
    call = _ADDMM._replace(alpha=_scalar("alpha", alpha), beta=_scalar("beta", beta))
    return product(call, current_route(), stream, a, b, c)


def linear(x: mx.array, w: mx.array, bias: mx.array | None = None) -> mx.array:
    """`x @ w.T + bias`, for `x` (..., in), `w` (out, in) and `bias` (out,)."""
    if getattr(w, "ndim", 2) != 2:
        raise ValueError(f"[linear] w must be (out, in), but has shape {w.shape}")
    if bias is None:
        return product(_LINEAR, current_route(), None, x, w)
    return product(_LINEAR, current_route(), None, x, w, bias)


def _scalar(name: str, value: float) -> float:
    if not hasattr(value, "__float__"):
        raise TypeError(f"[addmm] {name} must be a number, not {type(value).__name__}")
    return float(value)
