"""Operands for checks and timings. Each member is judged as a product of its own."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import mlx.core as mx
import numpy as np

from mlx_steelkit.families.gemm import cases as single
from mlx_steelkit.families.gemm import compare, trials
from mlx_steelkit.families.gemm.linears.problem import Linears, joined
from mlx_steelkit.families.gemm.linears.source import most_ragged, variant_of
from mlx_steelkit.families.gemm.samples import random_operands
from mlx_steelkit.runtime import budget
from mlx_steelkit.runtime.family import Case, Trial
from mlx_steelkit.runtime.plan import Plan
from mlx_steelkit.runtime.samples import on_cpu, small_chip


def cases(plan: Plan[Linears]) -> Iterator[Case]:
    random, small = np.random.default_rng(0), _miniature(plan)
    single.require_suitable(small, variant_of(small) == variant_of(plan))
    problem = small.problem
    for of_a, of_b in single.STORAGES:
        values = [single.values_for(each, random) for each in problem.members]
        for own in values[1:]:
            own |= {role: values[0][role] for role in own.keys() & {"a", "norm"}}
        arrays = joined(
            single.stored(each, own, of_a, of_b)
            for each, own in zip(problem.members, values, strict=True)
        )
        judge = on_cpu(_count_wrong, problem, values)
        yield Case(f"A by {of_a.order}, B by {of_b.order}", small, list(arrays.values()), judge)


def _count_wrong(
    problem: Linears, values: Sequence[dict[str, np.ndarray]], results: Sequence[mx.array]
) -> int:
    return sum(map(single.count_wrong, problem.members, values, results))


def _miniature(plan: Plan[Linears]) -> Plan[Linears]:
    """Each member is a tile wider than the last, so that none can pass for another."""
    assert plan.chip is not None and plan.tile is not None
    one = single.miniature(most_ragged(plan), shared_b=True).problem
    members = tuple(
        replace(each, m=one.m, n=one.n + i * plan.tile.bn, k=one.k, batch=one.batch)
        for i, each in enumerate(plan.problem.members)
    )
    chip = small_chip(plan.chip, 3, variant_of(plan).one_tile)
    return Plan(Linears(members), chip, plan.schedule, "the first-use check")


def _random_operands(problem: Linears) -> list[mx.array]:
    drawn = (zip(each.operands(), random_operands(each), strict=True) for each in problem.members)
    arrays = list(joined(map(dict, drawn)).values())
    mx.eval(arrays)
    return arrays


def trial(plan: Plan[Linears], limit: float, memory: int | None = None) -> Trial:
    tile = plan.tile
    assert tile is not None
    problem = budget.shrunk(plan, limit, _smaller, lambda x: x.whole.tiles(tile), _scratch, memory)
    return Trial([replace(plan, problem=problem)], [_random_operands(problem)], _scratch(problem))


def _smaller(problem: Linears) -> Iterator[Linears]:
    """The steps that the widest member could take. Every member of that width or depth follows."""
    widest = max(problem.members, key=lambda each: each.n)
    for less in trials.smaller(widest):
        widths = (less.n if each.n == widest.n else each.n for each in problem.members)
        members = zip(problem.members, widths, strict=True)
        yield Linears(tuple(replace(x, batch=less.batch, n=n, k=less.k) for x, n in members))


def _scratch(problem: Linears) -> int:
    return sum(map(trials.scratch, problem.members))


def random_cases(plan: Plan[Linears]) -> list[Case]:
    problem, arrays = plan.problem, _random_operands(plan.problem)

    def judge(results: Sequence[mx.array]) -> int:
        return sum(map(compare.count_wrong, problem.members, results, problem.split(arrays)))

    return [Case("random values", plan, arrays, judge)]
