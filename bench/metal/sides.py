"""The ways to solve a row: the kit's plan, and what it is compared with."""

from dataclasses import replace

import mlx.core as mx

from bench.metal.rows import Row
from mlx_steelkit import sim
from mlx_steelkit.core.chips import Chip
from mlx_steelkit.families.attention import launches
from mlx_steelkit.families.attention.problem import Attention
from mlx_steelkit.families.gemm.baselines.choices import Operands
from mlx_steelkit.families.gemm.problem import Gemm
from mlx_steelkit.runtime.binder import bind, executor
from mlx_steelkit.runtime.family import Baseline
from mlx_steelkit.runtime.plan import Plan, Problem
from mlx_steelkit.runtime.profiling import as_baseline
from mlx_steelkit.runtime.registry import family_of


def plan_for(problem: Problem, chip: Chip) -> Plan:
    family = family_of(problem)
    if obstacle := family.why_unsupported(problem, chip):
        raise ValueError(obstacle)
    return family.plans(problem, chip)[0]


def kit(row: Row, chip: Chip) -> Baseline:
    if isinstance(row.problem, Attention) and row.is_backward:
        return _backward(row.problem, chip)
    if isinstance(row.problem, Gemm) and row.problem.reduces:
        return _unmerged(plan_for(row.problem, chip))
    return as_baseline(plan_for(row.problem, chip))


def rivals(row: Row, chip: Chip) -> list[Baseline]:
    """MLX's kernels. The wheel has no header for a backward pass, which gets the kit's forward.

    A norm, the loss and paging get the kit's own kernel without them, which shows what they add.
    """
    if isinstance(row.problem, Gemm) and row.is_normed:
        return [as_baseline(plan_for(replace(row.problem, norm=None), chip))]
    if isinstance(row.problem, Attention) and row.is_backward:
        return [as_baseline(plan_for(replace(row.problem, goal="result"), chip))]
    if isinstance(row.problem, Attention) and row.is_paged:
        return [as_baseline(plan_for(replace(row.problem, paging=None), chip))]
    if isinstance(row.problem, Gemm) and row.group == "loss":
        return [as_baseline(plan_for(replace(row.problem, reduces=False, out_dtype=None), chip))]
    return family_of(row.problem).baselines(row.problem, chip)


def _unmerged(plan: Plan) -> Baseline:
    """The kernel's own outputs. MLX merges them, and neither instrument sees its launches."""
    data = family_of(plan.problem).launches(plan)
    data = replace(data, results=lambda arrays: [arrays["result"], arrays["picked"]])
    return Baseline(plan.choice, plan.problem, lambda run, x: bind(data, plan, run)(*x.values()))


def _backward(problem: Attention, chip: Chip) -> Baseline:
    """Its first launch is the forward pass, which supplies the rest and is not counted."""
    forward = plan_for(replace(problem, goal="result", has_lse=True), chip)
    for_queries, for_keys = (plan_for(replace(problem, goal=x), chip) for x in ("queries", "keys"))
    assert forward.parts == 1

    def launch(run: sim.Run, arrays: Operands) -> list[mx.array]:
        q, k, v, cotangent, unused = arrays.values()
        result, statistics = executor(forward, run)(q, k, v)
        stats, cotangent = launches.preprocess(for_queries, run)(
            result, statistics, cotangent, unused[..., 0]
        )
        return [
            gradient
            for plan in (for_queries, for_keys)
            for gradient in executor(plan, run)(q, k, v, cotangent, stats)
        ]

    return Baseline(f"{for_queries.schedule} and {for_keys.tile}", problem, launch)
