"""Attention's part in the call path: the plans of both passes."""

import functools
from dataclasses import replace

from mlx_steelkit.core.arguments import Signature
from mlx_steelkit.families.attention import planner
from mlx_steelkit.families.attention.call import Call, describe
from mlx_steelkit.families.attention.launches import preprocess
from mlx_steelkit.families.attention.problem import Attention
from mlx_steelkit.runtime import calls, routing, warm
from mlx_steelkit.runtime.binder import Function, executor
from mlx_steelkit.runtime.context import Route, Session
from mlx_steelkit.runtime.plan import Plan

_RULES_US = 200  # of Python in a kernel's gradient rules, which no timing includes


def plan_for(call: Call, signature: Signature, route: Route, traced: bool) -> Plan[Attention]:
    """Only a kit kernel's dims are padded. If `traced`, it records what its gradient needs."""
    problem = describe(call, signature)
    if call.obstacle:
        return routing.without_kernel(problem, route, call.obstacle)
    # Stock gathers all that the block tables could name, so no small trial may choose it for pages.
    plan = routing.choose(problem, route, timed=not (call.force_fused or problem.paging))
    traced = traced and not problem.paging
    if traced and route.policy == "auto" and not call.force_fused and _trains_slower(plan):
        plan = plan.as_stock("with its backward pass, stock is faster here")
    if plan.schedule and traced and not problem.has_lse:
        plan = routing.choose(replace(problem, has_lse=True), route, timed=False)
    return plan if plan.schedule else replace(plan, problem=problem)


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
    return times.get("size") == forward.get("size")  # or else they would not add up


@functools.lru_cache(maxsize=256)
def prepare_backward(
    problem: Attention, route: Route, on_gpu: bool
) -> tuple[list[Plan[Attention]], list[Function]]:
    """For dQ, and then for dK and dV. They are timed together, and take stock together.

    The preprocessing launch comes before theirs. `on_gpu` only keys the cache.
    """
    session = route.session or Session()
    # A schedule that the caller chose is the forward pass's.
    route = route._replace(session=route.session and replace(session, schedule=None))
    first = routing.choose(replace(problem, goal="queries"), route, timed=False)
    if not first.schedule:
        return [first], []
    second = routing.choose(replace(problem, goal="keys"), route)
    if route.policy == "auto":
        calls.forget_traced_plans()  # a forward pass goes by that timing too
    if not second.schedule:
        return [second], []
    if session.dry:
        return [first, second], []
    how = session.run, session.poison
    return [first, second], [preprocess(first, *how), executor(first, *how), executor(second, *how)]


warm.forgetters.append(prepare_backward.cache_clear)
