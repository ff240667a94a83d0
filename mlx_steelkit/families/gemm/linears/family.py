"""Several layers in one launch, as the runtime and the commands see them."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import mlx.core as mx

from mlx_steelkit import sim
from mlx_steelkit.codegen.source import KernelSource
from mlx_steelkit.core.arguments import Signature
from mlx_steelkit.core.chips import Chip
from mlx_steelkit.core.derivatives import with_rules_of
from mlx_steelkit.core.operands import Shape, ceil_div
from mlx_steelkit.core.quantized import FORMATS, Format
from mlx_steelkit.core.schedule import Schedule
from mlx_steelkit.families.gemm import examples, norms, planner, schedules, stock, tables
from mlx_steelkit.families.gemm.forms import Form
from mlx_steelkit.families.gemm.linears import source
from mlx_steelkit.families.gemm.linears.problem import Calls, Linears, joined
from mlx_steelkit.families.gemm.problem import Norm
from mlx_steelkit.families.gemm.product import product
from mlx_steelkit.families.gemm.rules import with_fixed_codes
from mlx_steelkit.families.gemm.shapes import describe
from mlx_steelkit.runtime import routing
from mlx_steelkit.runtime.binder import Function, after_steps, bind
from mlx_steelkit.runtime.calls import current_stream
from mlx_steelkit.runtime.context import Route, Session
from mlx_steelkit.runtime.family import Baseline, Case, Family, Trial
from mlx_steelkit.runtime.plan import Plan, Problem
from mlx_steelkit.runtime.registry import family_of


class SeveralProducts(Family[Linears]):
    name, call, problem = "several products", Calls, Linears
    tunable_loops = tables.LOOPS
    ops, options = ("linears",), ()
    shape_help = "linears is a norm and then weights of N, N/4 and N/4 columns, for up to 32 rows"
    bench_shapes = ((1, 4096, 4096), (16, 4096, 4096))
    streamed = tuple(f"b{i}" for i in range(8))

    launches = staticmethod(source.launches)

    def plan(self, call: Calls, signature: Signature, route: Route, traced: bool) -> Plan[Linears]:
        members = tuple(form.problem for form in _forms(call, signature))
        return routing.choose(Linears(members), route)

    def wrap(
        self,
        call: Calls,
        signature: Signature,
        route: Route,
        traced: bool,
        plan: Plan[Linears],
        kernel: Function,
    ) -> Function:
        forms = _forms(call, signature)
        steps = joined(
            dict(zip(each.roles, form.steps, strict=True))
            for each, form in zip(call.members, forms, strict=True)
        ).values()
        launch = after_steps(steps, _differentiable(kernel, call, route) if traced else kernel)
        shapes = list(call.shapes or [form.result for form in forms])
        if shapes == [each.shape for each in plan.problem.results().values()]:
            return launch
        session = route.session or Session()
        if plan.schedule and not (traced or session.dry):  # even a view takes host time
            reshaped = source.launches(plan, shapes)
            return after_steps(steps, bind(reshaped, plan, session.run, session.poison))
        return lambda *arrays: list(map(mx.reshape, launch(*arrays), shapes))

    def why_unsupported(self, problem: Linears, chip: Chip) -> str | None:
        if problem.whole.rows > tables.FEW_ROWS:
            return f"weights share a launch for at most {tables.FEW_ROWS} rows"
        return planner.why_unsupported(problem.whole, chip)

    def plans(self, problem: Linears, chip: Chip) -> list[Plan[Linears]]:
        found = planner.one_launch(problem.whole, chip)
        return [Plan(problem, chip, each.schedule, each.reason) for each in found]

    def takes(self, problem: Linears, chip: Chip, schedule: Schedule) -> bool:
        whole = problem.whole
        return planner.takes(whole, chip, schedule) and planner.takes_prologue(whole, schedule)

    def starting_points(self, defaults: list[Plan[Linears]]) -> list[Schedule]:
        return [plan.schedule for plan in defaults if plan.schedule]

    def neighbours(self, plan: Plan[Linears]) -> list[Schedule]:
        whole = Plan(plan.problem.whole, plan.chip, plan.schedule, plan.reason)
        return [x for x in schedules.neighbours(whole) if planner.takes_prologue(whole.problem, x)]

    def kernels(self, plan: Plan[Linears]) -> tuple[KernelSource, ...]:
        return (source.kernel(source.variant_of(plan)),)

    def stock(self, problem: Linears, traced: bool = False) -> Function:
        norm = problem.members[0].norm
        products = [stock.composition(replace(each, norm=None)) for each in problem.members]
        first = list(problem.members[0].operands())
        end = -1 if norm and norm.weighted else None  # a member's last operand is the norm's

        def function(*arrays: mx.array) -> list[mx.array]:
            a, members = arrays[0], problem.split(arrays)
            if norm:
                a = stock.normalized(norm.eps, dict(zip(first, members[0], strict=True)), a.dtype)
            return [each(a, *own[1:end]) for each, own in zip(products, members, strict=True)]

        return function

    def cases(self, plan: Plan[Linears], run: sim.Run | None) -> Iterable[Case]:
        from mlx_steelkit.families.gemm.linears.cases import cases

        return cases(plan)

    def trial(
        self, plan: Plan[Linears], limit: float = math.inf, memory: int | None = None
    ) -> Trial:
        from mlx_steelkit.families.gemm.linears.cases import trial

        return trial(plan, limit, memory)

    def at_other_lengths(self, problem: Linears) -> list[Problem]:
        """For a prompt, each member is a product of its own."""
        members = (replace(each, op="linear") for each in problem.members)
        return [x for each in members for x in family_of(each).at_other_lengths(each)]

    def random_cases(self, plan: Plan[Linears]) -> list[Case]:
        from mlx_steelkit.families.gemm.linears.cases import random_cases

        return random_cases(plan)

    def example(
        self, op: str, sizes: Shape, dtype: str, format: Format | None, **options: Any
    ) -> Linears:
        """A norm, then q, k and v, where four heads of queries share each head of keys."""
        q = examples.problem("linear", sizes, dtype, options.get("bias", False), format=format)
        q = replace(q, norm=Norm(1e-5))
        return Linears((q, *[replace(q, n=ceil_div(q.n, 4))] * 2))

    def catalogue(self, chip: Chip) -> list[Plan[Linears]]:
        """Every loop that takes a prologue."""
        return [
            plan
            for format in (None, FORMATS[0])
            for rows in (1, 13)
            for plan in self.plans(
                self.example("linears", (rows, 132, 384), "bfloat16", format, bias=True), chip
            )
        ]

    def checklist(self, chip: Chip) -> list[Plan[Linears]]:
        return list({plan.layer: plan for plan in self.catalogue(chip)}.values())

    def baselines(self, problem: Linears, chip: Chip) -> list[Baseline]:
        return []  # the wheel has no header for MLX's norm


def _forms(call: Calls, signature: Signature) -> list[Form]:
    return list(map(describe, call.members, call.split(signature)))


def _differentiable(launch: Function, call: Calls, route: Route) -> Function:
    """Derivatives are those of the norm, once, and of each product."""
    stream, first = current_stream(), call.members[0]
    bare = [norms.normed(each, False, None) for each in call.members]

    def unfused(*arrays: mx.array) -> list[mx.array]:
        members = call.split(arrays)
        with mx.stream(stream):
            a = arrays[0] if first.eps is None else norms.apart(first, members[0])[1][0]
        return [
            product(each, route, stream, a, *own[1 : len(each.roles)])
            for each, own in zip(bare, members, strict=True)
        ]

    ruled = with_rules_of(unfused, launch)

    def function(*arrays: mx.array) -> Any:
        guarded = joined(
            dict(zip(each.roles, with_fixed_codes(each, own), strict=True))
            for each, own in zip(call.members, call.split(arrays), strict=True)
        )
        return ruled(*guarded.values())

    return function
