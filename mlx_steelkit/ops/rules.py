"""The vjp, jvp and vmap rules of D = alpha * A B + beta * C. Each one re-enters the op.

Operands arrive normalized: A is (*batch, m, k), B has A's batch axes or none, and C is (n,) or has
D's shape. MLX differentiates the casts and broadcasts that led there.
"""

from collections.abc import Callable, Sequence
from typing import cast

import mlx.core as mx

from mlx_steelkit.ops.shapes import Call

# Runs another product under the route of the original call.
Reenter = Callable[..., mx.array]

_PLAIN = Call("matmul", ("a", "b", "c"))


def differentiable(
    launch: Callable[..., mx.array], call: Call, reenter: Reenter
) -> Callable[..., mx.array]:
    function = mx.custom_function(launch)
    function.vjp(lambda primals, cotangent, _: _vjp(call, reenter, primals, cotangent))
    function.jvp(lambda primals, tangents: _jvp(call, reenter, primals, tangents))
    function.vmap(lambda inputs, axes: (_vmap(call, reenter, inputs, axes), 0))
    return cast(Callable[..., mx.array], function)


def _transposed(x: mx.array) -> mx.array:
    return x.swapaxes(-1, -2)


def _scaled(x: mx.array, factor: float) -> mx.array:
    return x if factor == 1 else (x.astype(mx.float32) * factor).astype(x.dtype)


def _product(call: Call, reenter: Reenter, alpha: float, a: mx.array, b: mx.array) -> mx.array:
    """alpha * A B, scaled before it is rounded: A B alone might overflow float16."""
    if alpha == 1:
        return reenter(call._replace(alpha=1.0, beta=1.0), a, b)
    return reenter(call._replace(alpha=alpha, beta=0.0), a, b, mx.zeros((1,), a.dtype))


def _vjp(
    call: Call, reenter: Reenter, primals: Sequence[mx.array], cotangent: mx.array
) -> tuple[mx.array, ...]:
    a, b, *c = primals
    gradient_a = _product(
        _PLAIN, reenter, call.alpha, cotangent, b if call.weight else _transposed(b)
    )

    # A shared B sums over the batch as well as the rows.
    rows, g = (a.flatten(0, -2), cotangent.flatten(0, -2)) if b.ndim == 2 else (a, cotangent)
    left, right = (g, rows) if call.weight else (rows, g)
    gradient_b = _product(_PLAIN, reenter, call.alpha, _transposed(left), right)

    if not c:
        return gradient_a, gradient_b
    if c[0].ndim == 1:
        # A product with ones, for its float32 sum.
        g = cotangent.flatten(0, -2)
        ones = mx.broadcast_to(mx.array(1, g.dtype), g.shape[:1])
        return gradient_a, gradient_b, _product(_PLAIN, reenter, call.beta, ones, g)
    return gradient_a, gradient_b, _scaled(cotangent, call.beta)


def _jvp(
    call: Call, reenter: Reenter, primals: Sequence[mx.array], tangents: Sequence[mx.array | None]
) -> mx.array:
    a, b = primals[:2]
    terms = []
    if tangents[0] is not None:
        terms.append(_product(call, reenter, call.alpha, tangents[0], b))
    if tangents[1] is not None:
        terms.append(_product(call, reenter, call.alpha, a, tangents[1]))
    if len(tangents) == 3 and tangents[2] is not None:
        shape = (*a.shape[:-1], tangents[2].shape[-1])
        terms.append(mx.broadcast_to(_scaled(tangents[2], call.beta), shape))
    return sum(terms[1:], terms[0])


def _vmap(
    call: Call, reenter: Reenter, inputs: Sequence[mx.array], axes: Sequence[int | None]
) -> mx.array:
    """The mapped axis becomes the outermost batch axis."""
    rank = inputs[0].ndim - (axes[0] is not None)
    arrays = []
    for x, axis in zip(inputs, axes, strict=True):
        if axis is not None:
            x = mx.moveaxis(x, axis, 0)
            x = x.reshape(x.shape[0], *(1,) * (rank + 1 - x.ndim), *x.shape[1:])
        arrays.append(x)
    if axes[0] is None and axes[1] is None:
        # Only C is mapped, and it may not enlarge the product.
        arrays[0] = mx.broadcast_to(arrays[0], (arrays[2].shape[0], *arrays[0].shape))
    return reenter(call, *arrays)
