"""Wall-clock timing of lazy MLX calls."""

import contextlib
import dataclasses
import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import mlx.core as mx

from mlx_steelkit.dispatch.plan import ITEM_BYTES, Gemm, Plan
from mlx_steelkit.runtime.compare import random_operands

Name = TypeVar("Name")
Arguments = Sequence[Sequence[mx.array]]

# What a timing may allocate: this for its operands and one result, and as much again for results.
MEMORY_BUDGET = 512 * 2**20
_MAX_CALLS = 32


def in_turns(
    functions: Mapping[Name, Callable[..., mx.array]],
    arguments: Arguments,
    rounds: int = 7,
    around: Callable[[Name], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
) -> dict[Name, float]:
    """Median seconds per call. The functions take turns, so that all see the same clocks.

    A round evaluates many independent calls at once, cycling through `arguments`, so it measures
    the slower of the host and the GPU. `around` gives a context for each function's turn.
    """
    feed = itertools.cycle(arguments)

    def timed(name: Name, calls: int) -> float:
        with around(name):
            start = time.perf_counter()
            mx.eval([functions[name](*next(feed)) for _ in range(calls)])
            return (time.perf_counter() - start) / calls

    names = list(functions)
    with around(names[0]):
        result_bytes = functions[names[0]](*arguments[0]).nbytes
    calls = max(len(arguments[:2]), min(_MAX_CALLS, MEMORY_BUDGET // max(1, result_bytes)))
    samples: dict[Name, list[float]] = {name: [] for name in names}
    # Clocks fall as a chip heats, so no function may always follow the same one.
    for order in itertools.islice(itertools.cycle(_orders(names)), rounds + 1):
        for name in order:
            samples[name].append(timed(name, calls))
    # The first round compiles and allocates.
    return {name: statistics.median(times[1:]) for name, times in samples.items()}


def _orders(names: list[Name]) -> list[list[Name]]:
    rotations = [names[first:] + names[:first] for first in range(len(names))]
    return rotations + [order[::-1] for order in rotations]


def bounded(problem: Gemm) -> Gemm:
    """The problem, shrunk until it fits the budget. Sizes keep their remainders modulo any tile."""
    while footprint(problem) > MEMORY_BUDGET:
        sizes = {"m": problem.m, "n": problem.n, "k": problem.k}
        name = max(sizes, key=lambda name: sizes[name])
        if problem.matrices > 2:
            batch = (max(2, problem.matrices // 2), *(1,) * (len(problem.batch) - 1))
            problem = dataclasses.replace(problem, batch=batch)
        else:
            sizes[name] -= math.ceil(sizes[name] / 4096) * 1024
            problem = dataclasses.replace(problem, m=sizes["m"], n=sizes["n"], k=sizes["k"])
    return problem


def footprint(problem: Gemm) -> int:
    b = problem.n * problem.k * (1 if problem.shared_b else problem.matrices)
    results = problem.outputs * (2 if problem.addend == "full" else 1)
    return (problem.matrices * problem.m * problem.k + b + results) * ITEM_BYTES[problem.dtype]


def require_room(problem: Gemm) -> None:
    """Verifying a result takes float32 copies of everything, several times over."""
    device = mx.device_info()
    memory = int(device.get("memory_size", device.get("total_memory", 0)))
    if memory and 12 * footprint(problem) > memory:
        raise ValueError(f"{problem} is too large to verify in {memory / 2**30:.0f} GiB of memory")


def fresh_arguments(plan: Plan) -> Arguments:
    """Random operands from their own key. Where the op implies no layout, B comes in both."""
    a, b, *c = random_operands(plan)
    arguments = [(a, b, *c)]
    if not plan.problem.weight:
        by_columns = b.reshape(*b.shape[:-2], b.shape[-1], b.shape[-2]).swapaxes(-1, -2)
        arguments.append((a, by_columns, *c))
    mx.eval(arguments)
    return arguments
