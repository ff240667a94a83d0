"""MLX's own derivatives of a function, in the form that a custom function's rules take them."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from mlx_steelkit.dtypes import is_floating


def gradients_of(
    function: Callable[..., Any], primals: Sequence[mx.array], cotangents: Sequence[mx.array]
) -> list[mx.array]:
    """mx.vjp, with zeros for arrays that are not floating-point."""
    wanted = [i for i, x in enumerate(primals) if is_floating(x)]
    along = _in_terms_of(function, primals, wanted)
    found = mx.vjp(along, [primals[i] for i in wanted], list(cotangents))[1]
    by_place = dict(zip(wanted, found, strict=True))
    return [by_place[i] if i in by_place else mx.zeros_like(x) for i, x in enumerate(primals)]


def tangents_of(
    function: Callable[..., Any], primals: Sequence[mx.array], tangents: Sequence[mx.array | None]
) -> list[mx.array]:
    """mx.jvp, where some arrays stand still."""
    moved = {i: t for i, t in enumerate(tangents) if t is not None and is_floating(primals[i])}
    along = _in_terms_of(function, primals, list(moved))
    return mx.jvp(along, [primals[i] for i in moved], list(moved.values()))[1]


def _in_terms_of(
    function: Callable[..., Any], arrays: Sequence[mx.array], places: Sequence[int]
) -> Callable[..., Any]:
    def partial(*chosen: mx.array) -> Any:
        by_place = dict(zip(places, chosen, strict=True))
        return function(*(by_place.get(i, x) for i, x in enumerate(arrays)))

    return partial
