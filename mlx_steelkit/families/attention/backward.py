"""Which kernel, or which of MLX's operations, finds each gradient of an attention call."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import mlx.core as mx

from mlx_steelkit.core.derivatives import gradients_of
from mlx_steelkit.core.dtypes import is_floating
from mlx_steelkit.families.attention import gradients
from mlx_steelkit.families.attention.flex.functions import Bound
from mlx_steelkit.families.attention.route import prepare_backward
from mlx_steelkit.families.attention.unfused import Arrays, Unfused
from mlx_steelkit.runtime import routing
from mlx_steelkit.runtime.binder import Function
from mlx_steelkit.runtime.context import Route

# From a call that also has "cotangent" and "row_stats", to gradients by role.
Finder = Callable[[Unfused], Arrays]
Part = tuple[Sequence[str], Finder]


def parts(
    whole: Unfused, route: Route, by_score: Sequence[str]
) -> tuple[Function | None, Iterator[Part]]:
    """The kernel that makes the row stats, if any, and the gradients that are found together.

    `by_score` names a mask, or a score function's arrays.
    """
    posed, launches = _planned(whole, route)
    return launches[0] if launches else None, _parts(whole, posed, launches[1:], by_score)


def _parts(
    whole: Unfused, posed: Unfused, launches: Sequence[Function], by_score: Sequence[str]
) -> Iterator[Part]:
    finders: dict[str, Callable[[Unfused], list[mx.array]]] = {"qkv": gradients.of_stock}
    if launches:
        pairs = zip(("q", "kv"), launches, strict=True)
        finders = {owners: functools.partial(_launch, posed, launch) for owners, launch in pairs}
    for owners, finder in finders.items():
        roles = [
            role
            for role, x in whole.arrays.items()
            if role.partition("_")[0] in set(owners) and is_floating(x)
        ]
        yield roles, functools.partial(_pulled_back, finder, owners, roles)
    if whole.problem.sinks:
        yield ["sinks"], _of_sinks
    if by_score:
        yield by_score, lambda given: gradients.in_chunks(given, by_score)


def _planned(whole: Unfused, route: Route) -> tuple[Unfused, list[Function]]:
    """The call as the kernels see it, and the kernels. There are none if it takes stock."""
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
    if route.session:
        for plan in plans:
            route.session.record(plan)
    return Unfused(problem, {}, posed.traces), launches


def _launch(posed: Unfused, launch: Function, given: Unfused) -> list[mx.array]:
    return launch(*posed.having(**given.arrays).operands())


def _pulled_back(
    finder: Callable[[Unfused], list[mx.array]], owners: str, roles: Sequence[str], given: Unfused
) -> Arrays:
    """From the gradients of the joined Q, K or V to those of the arrays that make them."""

    def joined(*primals: mx.array) -> list[mx.array]:
        arrays = given.having(**dict(zip(roles, primals, strict=True))).joined().arrays
        return [arrays[owner] for owner in owners]

    found = finder(given.joined())
    if list(roles) != list(owners):
        found = gradients_of(joined, [given.arrays[role] for role in roles], found)
    return dict(zip(roles, found, strict=True))


def _of_sinks(given: Unfused) -> Arrays:
    sinks = given.arrays["sinks"]
    return {"sinks": gradients.of_sinks(sinks, given.arrays["row_stats"]).astype(sinks.dtype)}
