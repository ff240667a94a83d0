"""Products at sizes that are safe to time, and operands for them."""

import math
from collections.abc import Sequence
from dataclasses import replace

import mlx.core as mx

from mlx_steelkit.core.operands import Shape
from mlx_steelkit.families.gemm.compare import count_wrong
from mlx_steelkit.families.gemm.problem import Gathering, Gemm
from mlx_steelkit.families.gemm.samples import random_operands
from mlx_steelkit.runtime.family import Case, Trial
from mlx_steelkit.runtime.plan import Plan, footprint
from mlx_steelkit.runtime.samples import require_bytes
from mlx_steelkit.runtime.timing import MEMORY_BUDGET, Arguments


def bounded(problem: Gemm) -> Gemm:
    """The problem, shrunk until it fits the budget. Sizes keep their remainders modulo any tile."""
    tables = tuple((spread, min(length, 2**16)) for spread, length in problem.inputs)
    problem = replace(problem, inputs=tables)
    while footprint(problem) > MEMORY_BUDGET:
        wiring = problem.wiring
        if isinstance(wiring, Gathering):
            wiring = replace(
                wiring, a_batch=_halved(wiring.a_batch), b_batch=_halved(wiring.b_batch)
            )
        smaller = replace(problem, batch=_halved(problem.batch), wiring=wiring)
        if smaller == problem:
            sizes = {"m": problem.m, "n": problem.n, "k": problem.k}
            name = max(sizes, key=lambda name: sizes[name])
            sizes[name] -= math.ceil(sizes[name] / 4096) * 1024
            smaller = replace(problem, m=sizes["m"], n=sizes["n"], k=sizes["k"])
        problem = smaller
    return problem


def _halved(batch: Shape) -> Shape:
    count = math.prod(batch)
    return (max(2, count // 2), *(1,) * (len(batch) - 1)) if count > 2 else batch


def trial(plan: Plan[Gemm]) -> Trial:
    plan = replace(plan, problem=bounded(plan.problem))
    return Trial([plan], _arguments(plan.problem))


def random_cases(plan: Plan[Gemm]) -> list[Case]:
    """Verifying a result takes float32 copies of everything, several times over."""
    problem = plan.problem
    require_bytes(12 * footprint(replace(problem, format=None)), problem)

    def case(arrays: Sequence[mx.array]) -> Case:
        named = zip(problem.operands(), arrays, strict=True)
        live = math.prod(float(x.astype(mx.bool_).mean()) for role, x in named if "mask" in role)
        return Case("random values", plan, arrays, lambda y: count_wrong(problem, y, arrays), live)

    return [case(arrays) for arrays in _arguments(problem)]


def _arguments(problem: Gemm) -> Arguments:
    """Random operands from their own key. Where the op implies no layout, B comes in both."""
    a, b, *c = random_operands(problem)
    arguments = [(a, b, *c)]
    if not (problem.weight or problem.format):
        by_columns = b.reshape(*b.shape[:-2], b.shape[-1], b.shape[-2]).swapaxes(-1, -2)
        arguments.append((a, by_columns, *c))
    mx.eval(arguments)
    return arguments
