"""Products, as the runtime and the commands see them."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import mlx.core as mx

from mlx_steelkit import sim
from mlx_steelkit.codegen.source import KernelSource
from mlx_steelkit.core.arguments import Signature
from mlx_steelkit.core.chips import Chip
from mlx_steelkit.core.operands import Shape
from mlx_steelkit.core.quantized import Format
from mlx_steelkit.families.gemm import (
    catalogue,
    examples,
    planner,
    product,
    schedules,
    stock,
    tables,
)
from mlx_steelkit.families.gemm.call import Call
from mlx_steelkit.families.gemm.launches import launches
from mlx_steelkit.families.gemm.problem import Gemm, Norm
from mlx_steelkit.families.gemm.source.kernels import kernels
from mlx_steelkit.families.gemm.source.variant import variant_of
from mlx_steelkit.runtime.binder import Function
from mlx_steelkit.runtime.context import Route
from mlx_steelkit.runtime.family import Baseline, Case, Family, Option, Trial
from mlx_steelkit.runtime.plan import Plan

_PROMPT_ROWS = (100, 200, 600, 1300, 2048)


class Products(Family[Gemm]):
    name, call, problem = "products", Call, Gemm
    tunable_loops = tables.LOOPS
    ops = examples.OPS
    options = (
        Option("bias", "give linear or gated_linear a bias"),
        Option("norm", "give them an RMS norm first, for up to 32 rows"),
        Option("lora", "give them a low-rank update", int, "RANK"),
        Option("untransposed", "transpose=False, for quantized_matmul and gather_qmm"),
    )
    shape_help = "A product is (M, K) @ (K, N), and B is a batch, or a count of experts or segments"
    # Decoding, batched decoding and prefill of an 8B model's layers, and a long thin product.
    bench_shapes = (
        *((rows, 4096, 4096) for rows in (1, 16, 512)),
        *((2048, 14336, 4096), (4096, 4096, 4096), (64, 64, 262144)),
    )
    streamed = ("b", "up")

    wrap = staticmethod(product.wrap)
    why_unsupported = staticmethod(planner.why_unsupported)
    plans = staticmethod(planner.plans)
    takes = staticmethod(planner.takes)
    starting_points = staticmethod(schedules.starting_points)
    neighbours = staticmethod(schedules.neighbours)
    launches = staticmethod(launches)
    checklist = staticmethod(catalogue.checklist)
    catalogue = staticmethod(catalogue.every_kernel)

    def plan(self, call: Call, signature: Signature, route: Route, traced: bool) -> Plan[Gemm]:
        return product.plan_for(call, signature, route)

    def kernels(self, plan: Plan[Gemm]) -> tuple[KernelSource, ...]:
        return kernels(variant_of(plan))

    def stock(self, problem: Gemm, traced: bool = False) -> Function:
        return stock.composition(problem)

    def example(
        self, op: str, sizes: Shape, dtype: str, format: Format | None, **options: Any
    ) -> Gemm:
        bias, rank, transposed = (
            options.get("bias", False),
            options.get("lora", 0),
            not options.get("untransposed"),
        )
        problem = examples.problem(
            op, sizes, dtype, bias, format=format, transposed=transposed, rank=rank
        )
        if not options.get("norm"):
            return problem
        if op not in ("linear", "gated_linear") or problem.rows > tables.FEW_ROWS:
            raise ValueError(
                f"a norm goes with linear or gated_linear of up to {tables.FEW_ROWS} rows"
            )
        return replace(problem, norm=Norm(1e-5))

    def cases(self, plan: Plan[Gemm], run: sim.Run | None) -> Iterable[Case]:
        from mlx_steelkit.families.gemm.cases import cases

        return cases(plan)

    def trial(self, plan: Plan[Gemm], limit: float = math.inf, memory: int | None = None) -> Trial:
        from mlx_steelkit.families.gemm.trials import trial

        return trial(plan, limit, memory)

    def at_other_lengths(self, problem: Gemm) -> list[Gemm]:
        is_layer = problem.weight and problem.matrices == 1 and not problem.wiring
        if not is_layer or problem.reduces:
            return []
        return [replace(problem, m=rows, norm=None) for rows in _PROMPT_ROWS]  # it runs apart

    def random_cases(self, plan: Plan[Gemm]) -> list[Case]:
        from mlx_steelkit.families.gemm.trials import random_cases

        return random_cases(plan)

    def structure(self, problem: Gemm) -> dict[str, mx.array]:
        from mlx_steelkit.families.gemm.samples import deciding_operands

        return deciding_operands(problem)

    def baselines(self, problem: Gemm, chip: Chip) -> list[Baseline]:
        from mlx_steelkit.families.gemm.baselines.choices import baselines

        return baselines(problem, chip)
