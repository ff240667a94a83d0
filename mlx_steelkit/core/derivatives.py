"""Custom functions, and MLX's own derivatives in the form that their rules take them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, cast

import mlx.core as mx
from mlx.utils import tree_map

from mlx_steelkit.core.dtypes import is_floating
from mlx_steelkit.core.quirks.lifetimes import freed_later
from mlx_steelkit.core.quirks.tracers import in_transform

Function = Callable[..., Any]
Axes = Sequence[int | None]  # of a vmap rule's inputs


def with_rules(function: Function, vjp: Function, jvp: Function, vmap: Function) -> Function:
    """An `mx.custom_function` that a compiled graph can safely be the last owner of."""
    ruled = mx.custom_function(freed_later(function))
    ruled.vjp(freed_later(vjp))
    ruled.jvp(freed_later(jvp))
    ruled.vmap(freed_later(vmap))
    return ruled


with_contiguous_cotangent = with_rules(
    lambda x: x,
    lambda _, cotangent, __: mx.contiguous(cotangent),
    lambda _, tangent: tangent,
    lambda x, axis: (x, axis),
)


def with_rules_of(unfused: Function, function: Function) -> Function:
    """`function`, with the rules of an equal one. Both give an array, or both a list of them."""

    def vjp(primals: Sequence[mx.array], cotangents: Any, _: Any) -> tuple[mx.array, ...]:
        listed = [cotangents] if isinstance(cotangents, mx.array) else cotangents
        return tuple(gradients_of(unfused, primals, listed))

    def jvp(primals: Sequence[mx.array], tangents: Sequence[mx.array | None]) -> Any:
        found = tangents_of(unfused, primals, tangents)
        return found if len(found) > 1 else found[0]

    def vmap(inputs: Sequence[mx.array], axes: Axes) -> tuple[Any, Any]:
        found = mx.vmap(unfused, tuple(axes))(*inputs)
        return found, 0 if isinstance(found, mx.array) else [0] * len(found)

    return with_rules(function, vjp, jvp, vmap)


def mapped_count(inputs: Sequence[mx.array], axes: Axes) -> int:
    return next(x.shape[axis] for x, axis in zip(inputs, axes, strict=True) if axis is not None)


def unrolled(function: Function, inputs: Sequence[mx.array], axes: Axes) -> tuple[Any, Any]:
    """What a vmap rule returns, from a call for each index. Each gives an array or a list."""
    count = mapped_count(inputs, axes)

    def element(index: int, x: mx.array, axis: int | None) -> mx.array:
        if axis is None:
            return x
        x = mx.moveaxis(x, axis, 0)
        return x[index : index + 1].squeeze(0) if count else mx.zeros(x.shape[1:], x.dtype)

    # With no indices, it still takes a call to learn the results' shapes.
    found = [function(*map(functools.partial(element, i), inputs, axes)) for i in range(count or 1)]
    stacked = tree_map(lambda *same: mx.stack(list(same))[:count], *found)
    return stacked, tree_map(lambda _: 0, stacked)


def gradients_of(
    function: Function, primals: Sequence[mx.array], cotangents: Sequence[mx.array]
) -> list[mx.array]:
    """mx.vjp, with zeros for arrays that are not floating-point."""
    wanted = [i for i, x in enumerate(primals) if is_floating(x)]
    along = _in_terms_of(function, primals, wanted)
    found = mx.vjp(along, [primals[i] for i in wanted], list(cotangents))[1]
    by_place = dict(zip(wanted, found, strict=True))
    return [by_place[i] if i in by_place else mx.zeros_like(x) for i, x in enumerate(primals)]


def tangents_of(
    function: Function, primals: Sequence[mx.array], tangents: Sequence[mx.array | None]
) -> list[mx.array]:
    """mx.jvp, where some arrays stand still."""
    moved = {i: t for i, t in enumerate(tangents) if t is not None and is_floating(primals[i])}
    along = _in_terms_of(function, primals, list(moved))
    return mx.jvp(along, [primals[i] for i in moved], list(moved.values()))[1]


def _in_terms_of(function: Function, arrays: Sequence[mx.array], places: Sequence[int]) -> Function:
    def partial(*chosen: mx.array) -> Any:
        by_place = dict(zip(places, chosen, strict=True))
        return function(*(by_place.get(i, x) for i, x in enumerate(arrays)))

    return partial


def refusing(message: str) -> Callable[[mx.array], mx.array]:
    """An identity that raises if a derivative is taken in its argument."""

    def refuse(*_: object) -> NoReturn:
        raise ValueError(message)

    identity = mx.custom_function(lambda x: x)
    identity.vjp(refuse)
    identity.jvp(refuse)
    return cast(Function, identity)


_fixed = refusing(
    "a quantized weight's packed codes and uint8 scales have no derivative: freeze them, or pass "
    "them through mx.stop_gradient"
)


def fixed(codes: mx.array) -> mx.array:
    """A quantized array's integers, in which a derivative then raises, as it does in MLX."""
    return _fixed(codes) if in_transform() else codes
