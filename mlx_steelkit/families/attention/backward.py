"""Which kernel, or which of MLX's operations, finds each gradient of an attention call."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import mlx.core as mx

from mlx_steelkit.core.derivatives import gradients_of
from mlx_steelkit.core.dtypes import is_floating
from mlx_steelkit.families.attention import gradients
from mlx_steelkit.families.attention.flex.functions import Bound
from mlx_steelkit.families.attention.problem import Attention
from mlx_steelkit.families.attention.route import prepare_backward
from mlx_steelkit.families.attention.unfused import Unfused
from mlx_steelkit.runtime import routing
from mlx_steelkit.runtime.binder import Function
from mlx_steelkit.runtime.context import Route
from mlx_steelkit.runtime.plan import Plan

# From a call that also has "cotangent" and "row_stats", to the gradients of a part's roles.
Finder = Callable[[Unfused], list[mx.array]]
Part = tuple[Sequence[str], Finder]


class Backward(NamedTuple):
    """It holds no arrays, so it serves every call of the same problem."""

    plans: Sequence[Plan[Attention]]
    preprocess: Function | None  # as in launches.py, if the kit's kernels run
    parts: Sequence[Part]  # the gradients that are found together


def planned(whole: Unfused, route: Route, by_score: Sequence[str]) -> Backward:
    """`by_score` names a mask, or a score function's arrays."""
    posed, plans, launches = _kernels(whole, route)
    parts = list(_parts(whole, posed, launches[1:], by_score))
    return Backward(plans, launches[0] if launches else None, parts)


def _parts(
    whole: Unfused, posed: Unfused, launches: Sequence[Function], by_score: Sequence[str]
) -> Iterator[Part]:
    finders: dict[str, Finder] = {"qkv": gradients.of_stock}
    if launches:
        pairs = zip(("q", "kv"), launches, strict=True)
        finders = {owners: functools.partial(_launch, posed, launch) for owners, launch in pairs}
    for owners, finder in finders.items():
        roles = [
            role
            for role, x in whole.arrays.items()
            if role.partition("_")[0] in set(owners) and is_floating(x)
        ]
        is_joined = whole.problem.is_quantized or whole.problem.extra_dim
        yield roles, functools.partial(_pulled_back, finder, owners, roles) if is_joined else finder
    if whole.problem.sinks:
        yield ["sinks"], _of_sinks
    if by_score:
        yield by_score, lambda given: list(gradients.in_chunks(given, by_score).values())


def _kernels(whole: Unfused, route: Route) -> tuple[Unfused, list[Plan[Attention]], list[Function]]:
    """The call as the kernels see it, their plans, and the kernels: none if it takes stock."""
    posed, obstacle = whole.joined(), None
    problem = posed.problem.toward("queries", posed.problem.has_lse)
    if "score" in whole.traces:
        sloped = whole.traces["score"].with_slope
        posed, obstacle = replace(posed, traces={**whole.traces, "score": sloped}), sloped.obstacle
        if not obstacle:
            problem = replace(
                problem, score_mod=Bound.among(whole.arrays, "score", sloped).function
            )
    launches: list[Function] = []
    if obstacle:
        plans = [routing.without_kernel(problem, route, f"the derivative of {obstacle}")]
    else:
        plans, launches = prepare_backward(problem, route, mx.default_device().type is mx.gpu)
    return Unfused(problem, {}, posed.traces), plans, launches


def _launch(posed: Unfused, launch: Function, given: Unfused) -> list[mx.array]:
    return launch(*Unfused(posed.problem, given.arrays, posed.traces).operands())


def _pulled_back(
    finder: Finder, owners: str, roles: Sequence[str], given: Unfused
) -> list[mx.array]:
    """From the gradients of the joined Q, K or V to those of the arrays that make them."""

    def joined(*primals: mx.array) -> list[mx.array]:
        arrays = given.having(**dict(zip(roles, primals, strict=True))).joined().arrays
        return [arrays[owner] for owner in owners]

    found = finder(given.joined())
    if list(roles) != list(owners):
        found = gradients_of(joined, [given.arrays[role] for role in roles], found)
    return found


def _of_sinks(given: Unfused) -> list[mx.array]:
    sinks = given.arrays["sinks"]
    return [gradients.of_sinks(sinks, given.arrays["row_stats"]).astype(sinks.dtype)]
