"""The ways to solve a row: the kit's plan, and what it is compared with."""

from dataclasses import replace
from typing import Any

import mlx.core as mx

from bench.metal.rows import Row
from mlx_steelkit import sim
from mlx_steelkit.core.chips import Chip
from mlx_steelkit.families.attention import launches
from mlx_steelkit.families.attention import planner as attention_planner
from mlx_steelkit.families.attention.problem import Attention
from mlx_steelkit.families.gemm import planner
from mlx_steelkit.families.gemm.baselines.choices import Baseline, Operands, baselines
from mlx_steelkit.families.gemm.problem import Gemm
from mlx_steelkit.runtime.plan import Plan
from mlx_steelkit.runtime.profiling import as_baseline


def plan_for(problem: Gemm | Attention, chip: Chip) -> Plan:
    """The tables' choice, whatever has been tuned on this machine."""
    planning: Any = attention_planner if isinstance(problem, Attention) else planner
    if obstacle := planning.why_unsupported(problem, chip):
        raise ValueError(obstacle)
    return planning.plans(problem, chip)[0]


def kit(row: Row, chip: Chip) -> Baseline:
    if isinstance(row.problem, Attention) and row.is_backward:
        return _backward(row.problem, chip)
    return as_baseline(plan_for(row.problem, chip))


def rivals(row: Row, chip: Chip) -> list[Baseline]:
    """MLX's kernels. The wheel has no header for a backward pass, which gets the kit's forward."""
    if isinstance(row.problem, Attention) and row.is_backward:
        return [as_baseline(plan_for(replace(row.problem, goal="result"), chip))]
    return baselines(row.problem, chip)


def _backward(problem: Attention, chip: Chip) -> Baseline:
    """Its first launch is the forward pass, which supplies the rest and is not counted."""
    forward = plan_for(replace(problem, goal="result", statistics=True), chip)
    for_queries, for_keys = (plan_for(replace(problem, goal=x), chip) for x in ("queries", "keys"))
    assert forward.parts == 1

    def launch(run: sim.Run, arrays: Operands) -> list[mx.array]:
        q, k, v, cotangent, unused = arrays.values()
        result, statistics = launches.launched(forward, run)(q, k, v)
        record = launches.recorder(for_queries, run)(result, statistics, cotangent, unused[..., 0])
        return [
            gradient
            for plan in (for_queries, for_keys)
            for gradient in launches.launched(plan, run)(q, k, v, cotangent, *record)
        ]

    return Baseline(f"{for_queries.schedule} and {for_keys.tile}", problem, launch)
