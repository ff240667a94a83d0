"""What both attention ops end in: Call -> Plan -> launch."""

from collections.abc import Mapping, Sequence

import mlx.core as mx

from mlx_steelkit.core.arguments import signature_of
from mlx_steelkit.families.attention import stock
from mlx_steelkit.families.attention.call import Call, describe, steps, unpadded
from mlx_steelkit.families.attention.flex.functions import Bound
from mlx_steelkit.families.attention.rules import Differentiable
from mlx_steelkit.families.attention.unfused import Arrays, Unfused
from mlx_steelkit.runtime.binder import after_steps
from mlx_steelkit.runtime.calls import Prepared, prepared
from mlx_steelkit.runtime.context import Route


def attend(
    call: Call,
    route: Route,
    arrays: Sequence[mx.array],
    functions: Mapping[str, Bound] | None = None,
    kinds: mx.array | None = None,
) -> list[mx.array]:
    """The result, and perhaps the lse's two parts. `kinds` are a block mask's."""
    found = prepared(call, route, arrays, _followed(functions) if functions else ())
    if found.function is None:
        return _with_derivatives(call, route, found, arrays, functions or {}, kinds)
    if not functions:
        return found.function(*arrays)
    inputs = [x for each in functions.values() for x in each.arrays]
    return found.function(*arrays, *inputs, *(() if kinds is None else (kinds,)))


def _followed(functions: Mapping[str, Bound]) -> list[mx.array]:
    return [x for each in functions.values() for x in (each.offset, *each.arguments)]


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

    def reenter(arrays: Arrays) -> list[mx.array]:
        return attend(call._replace(keeps_lse=True), route, list(arrays.values()))

    # A function is told its batch, so that cannot grow.
    rules = (route, traces, call.return_lse, None if functions else reenter)
    results = Differentiable(problem, found.kernel, *rules)(named)
    return unpadded(results, describe(call, signature).value_dim)
