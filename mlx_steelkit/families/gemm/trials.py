"""Products at sizes that are safe to time, and operands for them."""

import math
from dataclasses import replace

import mlx.core as mx

from mlx_steelkit.core.operands import Operand, Shape
from mlx_steelkit.families.gemm.problem import Gathering, Gemm
from mlx_steelkit.runtime.plan import Plan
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


def footprint(problem: Gemm) -> int:
    result = Operand((problem.outputs,), problem.result_dtype)
    return sum(each.nbytes for each in (*problem.operands().values(), result))


def require_room(problem: Gemm) -> None:
    """Verifying a result takes float32 copies of everything, several times over."""
    require_bytes(12 * footprint(replace(problem, format=None)), problem)


def require_bytes(count: int, problem: object) -> None:
    device = mx.device_info()
    memory = int(device.get("memory_size", device.get("total_memory", 0)))
    if memory and count > memory:
        raise ValueError(f"{problem} is too large to verify in {memory / 2**30:.0f} GiB of memory")


def fresh_arguments(plan: Plan) -> Arguments:
    """Random operands from their own key. Where the op implies no layout, B comes in both."""
    from mlx_steelkit.families.gemm.samples import random_operands  # it needs NumPy

    a, b, *c = random_operands(plan.problem)
    arguments = [(a, b, *c)]
    if not (plan.problem.weight or plan.problem.format):
        by_columns = b.reshape(*b.shape[:-2], b.shape[-1], b.shape[-2]).swapaxes(-1, -2)
        arguments.append((a, by_columns, *c))
    mx.eval(arguments)
    return arguments
