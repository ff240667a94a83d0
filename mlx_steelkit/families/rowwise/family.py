"""The row-wise kernels, as the runtime sees them. No command poses such a problem.

Each is one text for every chip, with one schedule. They are checked at first use, but not timed:
at their sizes a launch is the whole cost, and each takes the place of two or more.
"""

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from mlx_steelkit import sim
from mlx_steelkit.codegen.source import Draft, KernelSource
from mlx_steelkit.core.arguments import Signature
from mlx_steelkit.core.chips import Chip
from mlx_steelkit.core.dtypes import dtype_name
from mlx_steelkit.core.operands import Operand, Shape
from mlx_steelkit.core.quantized import Format
from mlx_steelkit.core.schedule import Layer, Schedule, Tile
from mlx_steelkit.families.rowwise.problem import Call, Form, Rowwise
from mlx_steelkit.families.rowwise.rope import Rope
from mlx_steelkit.families.rowwise.top_k import TopK
from mlx_steelkit.families.rowwise.weighted_sum import WeightedSum
from mlx_steelkit.runtime import routing
from mlx_steelkit.runtime.binder import Function, Launch, Launches
from mlx_steelkit.runtime.context import Route
from mlx_steelkit.runtime.family import Baseline, Case, Family, Trial
from mlx_steelkit.runtime.launchers import in_device_space, is_small
from mlx_steelkit.runtime.plan import Plan

_ONE_SIMDGROUP = Tile(1, 32, 1, 1, 1)
# As Qwen3's mixture of experts has them.
_EXAMPLES = {
    "rope": Rope(128, 128, False, 1e6, 1.0, 1e-6),
    "top_k": TopK(128, 8, True, False, "Normalized"),
    "weighted_sum": WeightedSum(8, True),
}


class RowwiseKernels(Family[Rowwise]):
    name, call, problem = "row-wise kernels", Call, Rowwise
    ops, options, shape_help, bench_shapes, streamed = (), (), "", (), ()

    def plan(self, call: Call, signature: Signature, route: Route, traced: bool) -> Plan[Rowwise]:
        given = tuple(Operand(shape, dtype_name(dtype)) for shape, dtype in signature)
        return routing.choose(Rowwise(call.form, given), route, timed=False)

    def wrap(
        self,
        call: Call,
        signature: Signature,
        route: Route,
        traced: bool,
        plan: Plan[Rowwise],
        kernel: Function,
    ) -> Function:
        return call.form.differentiable(kernel) if traced and plan.schedule else kernel

    def why_unsupported(self, problem: Rowwise, chip: Chip) -> str | None:
        return None

    def plans(self, problem: Rowwise, chip: Chip) -> list[Plan[Rowwise]]:
        schedule = Schedule("hopper" if chip.is_hopper else "steel", "rowwise", _ONE_SIMDGROUP)
        return [Plan(problem, chip, schedule, "one launch in place of several")]

    def kernels(self, plan: Plan[Rowwise]) -> tuple[KernelSource, ...]:
        problem = plan.problem
        inputs = tuple(each.dtype for each in problem.given)
        return (_kernel(_Variant(plan.layer, problem.form, inputs, problem.scalars)),)

    def launches(self, plan: Plan[Rowwise]) -> Launches:
        problem, operands = plan.problem, plan.problem.operands()
        views = {
            role: [in_device_space]
            for role, (shape, _) in operands.items()
            if shape and is_small(plan, shape)
        }
        outputs = {name: each.shape for name, each in problem.results().items()}
        launch = Launch(self.kernels(plan)[0], problem.form.grid(*problem.given), outputs, views)
        return Launches(list(operands), [launch], lambda arrays: [arrays[x] for x in outputs])

    def stock(self, problem: Rowwise, traced: bool = False) -> Function:
        return problem.form.stock

    def cases(self, plan: Plan[Rowwise], run: sim.Run | None) -> Iterable[Case]:
        from mlx_steelkit.families.rowwise.cases import cases

        return cases(plan)

    def random_cases(self, plan: Plan[Rowwise]) -> list[Case]:
        from mlx_steelkit.families.rowwise.cases import case

        return [case(plan, "rows")]

    def trial(
        self, plan: Plan[Rowwise], limit: float = math.inf, memory: int | None = None
    ) -> Trial:
        return Trial([plan], [each.operands for each in self.random_cases(plan)])

    def example(
        self, op: str, sizes: Shape, dtype: str, format: Format | None, **options: Any
    ) -> Rowwise:
        form = _EXAMPLES[op]
        dtypes = ["int32" if role == "offset" else dtype for role in form.roles]
        return Rowwise(form, tuple(form.small(*dtypes)))

    def catalogue(self, chip: Chip) -> list[Plan[Rowwise]]:
        by_sequence = self.example("rope", (), "bfloat16", None)
        return [*self.checklist(chip), *self.plans(by_sequence, chip)]

    def checklist(self, chip: Chip) -> list[Plan[Rowwise]]:
        problems = (self.example(op, (), "bfloat16", None) for op in _EXAMPLES)
        return [self.plans(each.with_scalars({"offset"}), chip)[0] for each in problems]

    def baselines(self, problem: Rowwise, chip: Chip) -> list[Baseline]:
        return []  # the wheel has no header for MLX's rope or norm


class _Variant(NamedTuple):
    layer: Layer
    form: Form
    dtypes: tuple[str, ...]
    scalars: frozenset[str]
    one_tile: bool = False


@functools.lru_cache(maxsize=512)
def _kernel(variant: _Variant) -> KernelSource:
    form = variant.form
    results = form.results(*form.small(*variant.dtypes))
    outputs = {name: each.dtype for name, each in results.items()}
    draft = Draft(variant, form.op, outputs, dict(zip(form.roles, variant.dtypes, strict=True)))
    draft.includes.append(f"rowwise/{form.op}.h")
    draft.scalars |= variant.scalars
    form.declare(draft)
    return draft.finish(32)
