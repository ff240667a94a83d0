"""Attention, as the runtime and the commands see it."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import mlx.core as mx

from mlx_steelkit import sim
from mlx_steelkit.codegen.source import KernelSource
from mlx_steelkit.core.chips import Chip
from mlx_steelkit.core.operands import Shape
from mlx_steelkit.core.quantized import Format
from mlx_steelkit.families.attention import (
    attend,
    catalogue,
    gradients,
    planner,
    route,
    source,
    stock,
)
from mlx_steelkit.families.attention.call import Call
from mlx_steelkit.families.attention.launches import launches
from mlx_steelkit.families.attention.problem import Attention
from mlx_steelkit.families.attention.unfused import Unfused
from mlx_steelkit.runtime.binder import Function
from mlx_steelkit.runtime.family import Baseline, Case, Family, Option, Trial
from mlx_steelkit.runtime.plan import Plan


class Attentions(Family[Attention]):
    name, call, problem = "attention", Call, Attention
    ops = ("attention",)
    options = (
        Option("heads", "(default: 32)", int),
        Option("kv_heads", "(default: a quarter as many)", int),
        Option("causal", "each query sees only the keys up to its own"),
        Option("window", "each query sees only so many keys", int, "SIZE"),
        Option("softcap", "bound the scores with a tanh", float, "CAP"),
        Option("key_ranges", "each batch sees only a range of its keys"),
        Option("page_size", "the cache is in pages of so many keys", int, "SIZE"),
    )
    shape_help = "Attention has M queries, N keys and a head dim of K, and a format is its cache's"
    bench_shapes = ((1, 32768, 128), (512, 4096, 128), (4096, 4096, 128))
    streamed = ("k", "v")

    plan = staticmethod(route.plan_for)
    wrap = staticmethod(attend.wrap)
    why_unsupported = staticmethod(planner.why_unsupported)
    launches = staticmethod(launches)
    checklist = staticmethod(catalogue.checklist)
    catalogue = staticmethod(catalogue.every_tile)

    def plans(self, problem: Attention, chip: Chip) -> list[Plan[Attention]]:
        return planner.plans(problem, chip)

    def kernels(self, plan: Plan[Attention]) -> tuple[KernelSource, ...]:
        return source.kernels(source.variant_of(plan))

    def stock(self, problem: Attention, traced: bool = False) -> Function:
        if problem.goal == "result":
            return stock.function(problem, traced)
        return lambda *arrays: gradients.of_stock(Unfused.of(problem, arrays))

    def example(
        self, op: str, sizes: Shape, dtype: str, format: Format | None, **options: Any
    ) -> Attention:
        return catalogue.example(sizes, dtype, format, **options)

    def cases(self, plan: Plan[Attention], run: sim.Run | None) -> Iterable[Case]:
        from mlx_steelkit.families.attention.cases import cases

        return cases(plan, run)

    def trial(
        self, plan: Plan[Attention], limit: float = math.inf, memory: int | None = None
    ) -> Trial:
        from mlx_steelkit.families.attention.samples import trial

        return trial(plan, limit, memory)

    def at_other_lengths(self, problem: Attention) -> list[Attention]:
        """A decoding step over a short cache and a long one, and a prompt."""
        is_causal = problem.causal or problem.queries == 1
        if problem.op == "flex_attention" or problem.goal != "result" or problem.is_ragged:
            return []
        sizes = ((1, 128), (1, 4096), (512, 512)) if is_causal and not problem.mask else ()
        return [replace(problem, queries=m, keys=n, causal=m > 1) for m, n in sizes]

    def random_cases(self, plan: Plan[Attention]) -> list[Case]:
        from mlx_steelkit.families.attention.cases import random_cases

        return random_cases(plan)

    def structure(self, problem: Attention) -> dict[str, mx.array]:
        from mlx_steelkit.families.attention.samples import tables

        return tables(problem, even=True)

    def baselines(self, problem: Attention, chip: Chip) -> list[Baseline]:
        from mlx_steelkit.families.attention.baselines import baselines

        return baselines(problem, chip)
