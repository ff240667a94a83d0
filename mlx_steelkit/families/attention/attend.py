"""What both attention ops end in: Call -> Plan -> launch."""

from collections.abc import Mapping, Sequence
from threading import get_ident

import mlx.core as mx

from mlx_steelkit.core.arguments import Signature, signature_of
from mlx_steelkit.core.quirks.tracers import is_followed
from mlx_steelkit.families.attention import stock
from mlx_steelkit.families.attention.call import Call, describe, steps
from mlx_steelkit.families.attention.flex.functions import Bound
from mlx_steelkit.families.attention.route import Prepared, prepare
from mlx_steelkit.families.attention.rules import Differentiable
from mlx_steelkit.families.attention.unfused import Arrays, Unfused
from mlx_steelkit.runtime import routing, warm
from mlx_steelkit.runtime.context import Route


def attend(
    call: Call,
    route: Route,
    arrays: Sequence[mx.array],
    functions: Mapping[str, Bound] | None = None,
    kinds: mx.array | None = None,
) -> list[mx.array]:
    """The result, and perhaps the statistics. `kinds` are a block mask's."""
    followed, obstacle = list(arrays), None
    for each in functions.values() if functions else ():
        followed += (each.offset, *each.arguments)
        obstacle = obstacle or each.traced.obstacle
    table = warm.table_for(get_ident(), call, route)
    prepared, traced = None if obstacle else table.get(followed), False
    if prepared is None:
        signature, traced = signature_of(call, arrays), is_followed(*followed)
        prepared = _prepared(call, route, signature, traced, obstacle)
        if not (traced or obstacle):
            table.add(followed, lambda: prepared)
    if route.session:
        route.session.record(prepared.plan)

    operands = list(arrays)
    for i, step in prepared.steps:
        operands[i] = step(operands[i])
    if prepared.function and not (traced and (prepared.is_kit or functions)):
        for each in functions.values() if functions else ():
            operands += each.arrays
        results = (
            prepared.function(*operands) if kinds is None else prepared.function(*operands, kinds)
        )
    else:
        results = _with_derivatives(call, route, prepared, operands, functions or {}, kinds)
    if prepared.problem.value_dim != prepared.value_dim:
        results[0] = results[0][..., : prepared.value_dim]
    return results


def _prepared(
    call: Call, route: Route, signature: Signature, traced: bool, obstacle: str | None
) -> Prepared:
    if not obstacle:
        return prepare(call, route, signature, mx.default_device().type is mx.gpu, traced)
    problem = describe(call, signature)
    plan = routing.without_kernel(problem, route, obstacle)
    return Prepared(plan, problem, steps(call, signature, problem), None, problem.value_dim)


def _with_derivatives(
    call: Call,
    route: Route,
    prepared: Prepared,
    operands: Sequence[mx.array],
    functions: Mapping[str, Bound],
    kinds: mx.array | None,
) -> list[mx.array]:
    """Functions keep their traces and their own arrays, which their programs' inputs are not."""
    named = dict(zip(call.roles, operands, strict=True))
    for role, each in functions.items():
        named |= each.named(role)
    if kinds is not None:
        named["blocks"] = kinds
    traces = {role: each.traced for role, each in functions.items()}
    if not (prepared.function and prepared.is_kit):
        return stock.results(Unfused(prepared.problem, named, traces))

    def reenter(arrays: Arrays) -> list[mx.array]:
        return attend(call._replace(records=True), route, list(arrays.values()))

    # A function is told its batch, so that cannot grow.
    rules = (route, traces, call.return_lse, None if functions else reenter)
    return Differentiable(prepared.problem, prepared.function, *rules)(named)
