"""What every attention op ends in: from a call to its plan, and on to its launches."""

from collections.abc import Mapping, Sequence

import mlx.core as mx

from mlx_steelkit.core.arguments import Signature, signature_of
from mlx_steelkit.core.quirks.tracers import is_followed
from mlx_steelkit.families.attention import stock
from mlx_steelkit.families.attention.call import Call, describe, steps, unpadded
from mlx_steelkit.families.attention.flex.functions import Bound
from mlx_steelkit.families.attention.paged.rules import for_inference
from mlx_steelkit.families.attention.problem import Attention
from mlx_steelkit.families.attention.rules import Differentiable, by_score
from mlx_steelkit.families.attention.unfused import Arrays, Unfused
from mlx_steelkit.runtime.binder import Function, after_steps
from mlx_steelkit.runtime.calls import Prepared, prepared
from mlx_steelkit.runtime.context import Route
from mlx_steelkit.runtime.plan import Plan


def attend(
    call: Call,
    route: Route,
    arrays: Sequence[mx.array],
    functions: Mapping[str, Bound] | None = None,
    kinds: mx.array | None = None,
) -> list[mx.array]:
    """The result, and perhaps the lse's two parts. `kinds` are a block mask's."""
    found = prepared(call, route, arrays)
    if found.function is None:
        return _with_derivatives(call, route, found, arrays, functions or {}, kinds)
    if not functions:
        return found.function(*arrays)
    inputs = [x for each in functions.values() for x in each.arrays]
    return found.function(*arrays, *inputs, *(() if kinds is None else (kinds,)))


def wrap(
    call: Call,
    signature: Signature,
    route: Route,
    traced: bool,
    plan: Plan[Attention],
    kernel: Function,
) -> Function | None:
    """It also takes the inputs of the call's programs, and then a block mask's kinds."""
    if plan.problem.paging:
        function = after_steps(steps(call, signature, plan.problem), kernel)
        return for_inference(function) if traced else function
    if call.obstacle or (traced and (call.score_mod or call.mask_mod)):
        return None
    if traced and plan.schedule:
        kernel = _differentiable(call, route, plan.problem, kernel)
    elif call.force_fused and not plan.schedule:
        kernel = stock.function(plan.problem, traced, force_fused=True)
    function = after_steps(steps(call, signature, plan.problem), kernel)
    if (dim := describe(call, signature).value_dim) == plan.problem.value_dim:
        return function
    return lambda *arrays: unpadded(function(*arrays), dim)


def _differentiable(call: Call, route: Route, problem: Attention, kernel: Function) -> Function:
    """With rules that every call shares. Only a mask can change them, by being followed."""

    def reenter(arrays: Arrays) -> list[mx.array]:
        return attend(call._replace(keeps_lse=True), route, list(arrays.values()))

    def ruled(*followed: str) -> Function:
        rules = route, call.roles, followed, call.return_lse, reenter
        return Differentiable(problem, kernel, *rules).function()

    if problem.mask in (None, "bool"):
        return ruled()
    constant, learned, place = ruled(), ruled("mask"), call.roles.index("mask")
    return lambda *arrays: (learned if is_followed(arrays[place]) else constant)(*arrays)


def _with_derivatives(
    call: Call,
    route: Route,
    found: Prepared,
    arrays: Sequence[mx.array],
    functions: Mapping[str, Bound],
    kinds: mx.array | None,
) -> list[mx.array]:
    """Functions keep their traces and their own arrays, which their programs' inputs are not."""
    problem, signature = found.plan.problem, signature_of(call, arrays)
    operands = after_steps(steps(call, signature, problem), lambda *xs: xs)(*arrays)
    named = dict(zip(call.roles, operands, strict=True))
    for role, each in functions.items():
        named |= each.named(role)
    if kinds is not None:
        named["blocks"] = kinds
    traces = {role: each.traced for role, each in functions.items()}
    if not found.plan.schedule:
        return stock.results(Unfused(problem, named, traces))

    # A block mask's lists are kept with its very array, which MLX would replace.
    kept = {"blocks": named.pop("blocks")} if kinds is not None and not is_followed(kinds) else {}
    # A function is told its batch, so vmap cannot reenter with a larger one.
    rules = route, list(named), by_score(named), call.return_lse
    ruled = Differentiable(problem, found.kernel, *rules, traces=traces, kept=kept).function()
    return unpadded(ruled(*named.values()), describe(call, signature).value_dim)
