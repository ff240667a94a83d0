"""Wall-clock timing of lazy MLX calls."""

import contextlib
import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import mlx.core as mx
from mlx.utils import tree_reduce

Name = TypeVar("Name")
Arguments = Sequence[Sequence[mx.array]]

# What a timing may allocate: this for its operands and one result, and as much again for results.
MEMORY_BUDGET = 512 * 2**20
_MAX_CALLS = 32


def in_turns(
    functions: Mapping[Name, Callable[..., Any]],
    arguments: Arguments,
    rounds: int = 7,
    around: Callable[[Name], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
    room: int = MEMORY_BUDGET,
    scratch: int = 0,
) -> dict[Name, float]:
    """Median seconds per call. The functions take turns, so that all see the same clocks.

    A round evaluates many independent calls at once, cycling through `arguments`, so it measures
    the slower of the host and the GPU. `around` gives a context for each function's turn, and
    a round's results, with `scratch` more bytes for each call, take at most `room` bytes.
    """
    feed = itertools.cycle(arguments)

    def timed(name: Name, calls: int) -> float:
        with around(name):
            start = time.perf_counter()
            mx.eval([functions[name](*next(feed)) for _ in range(calls)])
            return (time.perf_counter() - start) / calls

    names = list(functions)
    with around(names[0]):
        results = functions[names[0]](*arguments[0])
    result_bytes = tree_reduce(lambda total, x: total + x.nbytes, results, 0)
    calls = max(len(arguments[:2]), min(_MAX_CALLS, room // max(1, result_bytes + scratch)))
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
