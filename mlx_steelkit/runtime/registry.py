"""Finds the family that a call or a problem belongs to."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mlx_steelkit.runtime.family import Family

_by_type: dict[type, "Family"] = {}


def register(*families: "Family") -> tuple["Family", ...]:
    _by_type.update({kind: each for each in families for kind in (each.call, each.problem)})
    return families


def family_of(call_or_problem: object) -> "Family":
    return _by_type[type(call_or_problem)]
