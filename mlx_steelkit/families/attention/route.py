"""From an attention call to its plan and its function. A warm call is one cache look-up."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import mlx.core as mx

from mlx_steelkit.core.arguments import Signature
from mlx_steelkit.families.attention import gradients, planner, stock
from mlx_steelkit.families.attention.call import Call, Step, describe, steps
from mlx_steelkit.families.attention.launches import Executor, launched, recorder
from mlx_steelkit.families.attention.problem import Attention
from mlx_steelkit.families.attention.unfused import Unfused
from mlx_steelkit.runtime import routing
from mlx_steelkit.runtime.context import Route, Session
from mlx_steelkit.runtime.plan import Plan

_RULES_US = 400  # of Python in a kernel's gradient rules, which no timing includes


class Prepared(NamedTuple):
    plan: Plan[Attention]
    problem: Attention  # padded only if a kit kernel runs
    steps: list[tuple[int, Step]]
    function: Executor | None  # of the problem's operands, if its functions have programs
    value_dim: int  # before any padding
    is_kit: bool = False


@functools.lru_cache(maxsize=256)
def prepare(call: Call, route: Route, signature: Signature, on_gpu: bool, traced: bool) -> Prepared:
    """A kernel that is `traced` records the statistics that its gradient would need."""
    problem, session = describe(call, signature), route.session or Session()
    build = None if session.dry else as_function
    plan = routing.choose(problem, route, on_gpu, build, timed=not call.force_fused)
    if traced and route.policy == "auto" and not call.force_fused and _trains_slower(plan):
        plan = plan.as_stock("with its backward pass, stock is faster here")
    if plan.schedule and traced and not problem.statistics:
        plan = routing.choose(replace(problem, statistics=True), route, on_gpu, build, timed=False)
    if plan.schedule:
        found = steps(call, signature, plan.problem)
        if session.dry:  # stock stands in for the kernel, behind the same gradient rules
            function = _stock(plan.problem, False, traced)
        else:
            function = launched(plan, session.run, session.poison)
        return Prepared(plan, plan.problem, found, function, problem.value_dim, is_kit=True)
    function = _stock(problem, call.force_fused, traced)
    return Prepared(plan, problem, steps(call, signature, problem), function, problem.value_dim)


def _trains_slower(plan: Plan[Attention]) -> bool:
    """Known only once a gradient has been timed, where stock's time includes its forward pass."""
    problem, forward = plan.problem, routing.timings(plan)
    if not forward or problem.is_quantized or problem.extra_dim or problem.flex_operands():
        return False
    assert plan.chip is not None
    backward = replace(problem, goal="keys")
    if planner.why_unsupported(backward, plan.chip):
        return False
    times = routing.timings(planner.plans(backward, plan.chip)[0])
    if not times or times["stock_us"] >= forward["kit_us"] + times["kit_us"] + _RULES_US:
        return False
    from mlx_steelkit.families.attention import samples  # it needs NumPy

    # The times add up only if both passes were timed at one size.
    return samples.bounded(backward).size_class == samples.bounded(problem).size_class


def _stock(problem: Attention, force_fused: bool, traced: bool = False) -> Executor:
    if not traced and (shortcut := stock.shortcut(problem, force_fused)):
        return shortcut
    roles = list(problem.operands())
    return lambda *arrays: stock.results(
        Unfused(problem, dict(zip(roles, arrays, strict=True))), force_fused
    )


def as_function(plan: Plan[Attention]) -> Callable[..., mx.array]:
    """What a forward call runs under `plan`, on the problem's own operands."""
    function = launched(plan) if plan.schedule else _stock(plan.problem, False)
    return lambda *arrays: function(*arrays)[0]


@functools.lru_cache(maxsize=256)
def prepare_backward(
    problem: Attention, route: Route, on_gpu: bool
) -> tuple[list[Plan[Attention]], list[Executor]]:
    """For dQ, and then for dK and dV. They are timed together, and take stock together.

    The record's launch comes before theirs.
    """
    session = route.session or Session()
    # A schedule that the caller chose is the forward pass's.
    route = route._replace(session=route.session and replace(session, schedule=None))

    def build(plan: Plan[Attention]) -> Callable[..., mx.array]:
        if not plan.schedule:
            return functools.partial(_all_of, [functools.partial(_stock_backward, plan.problem)])
        sibling = replace(first, problem=replace(plan.problem, goal="queries"))
        return functools.partial(_all_of, [launched(sibling), launched(plan)])

    builder = None if session.dry else build
    first = routing.choose(replace(problem, goal="queries"), route, on_gpu, builder, timed=False)
    if not first.schedule:
        return [first], []
    second = routing.choose(replace(problem, goal="keys"), route, on_gpu, builder)
    if route.policy == "auto":
        prepare.cache_clear()  # a traced forward pass goes by that timing too
    if not second.schedule:
        return [second], []
    if session.dry:
        return [first, second], []
    how = session.run, session.poison
    return [first, second], [recorder(first, *how), launched(first, *how), launched(second, *how)]


def _stock_backward(problem: Attention, *arrays: mx.array) -> list[mx.array]:
    return gradients.of_stock(Unfused(problem, dict(zip(problem.operands(), arrays, strict=True))))


def _all_of(functions: list[Executor], *arrays: mx.array) -> mx.array:
    first, *rest = (x for function in functions for x in function(*arrays))
    return mx.depends([first], rest)[0]


routing.forgetters += [prepare.cache_clear, prepare_backward.cache_clear]
