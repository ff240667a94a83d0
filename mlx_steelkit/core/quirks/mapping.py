"""Ways round MLX's vmap rules that go wrong when only some of an op's operands are mapped."""

from collections.abc import Callable

import mlx.core as mx

Binary = Callable[[mx.array, mx.array], mx.array]


def not_equal(x: mx.array, y: mx.array) -> mx.array:
    """mx.not_equal loses the mapped axis unless its first operand has it."""
    return mx.logical_not(mx.equal(x, y))


def bitwise(of_integers: Binary, of_booleans: Binary | None = None) -> Binary:
    """A bitwise op does not broadcast along the mapped axis, and so goes out of bounds."""

    def function(x: mx.array, y: mx.array) -> mx.array:
        if of_booleans and x.dtype == y.dtype == mx.bool_:
            return of_booleans(x, y)
        return of_integers(mx.where(True, x, y), mx.where(True, y, x))

    return function


def mapped_with(a: mx.array, c: mx.array) -> mx.array:
    """mx.addmm cannot be mapped over C alone. An empty update ties A to it, and copies nothing."""
    a = mx.array(a)
    a[..., :0] = mx.stop_gradient(c[(slice(1),) * c.ndim]).flatten()[:0]
    return a
