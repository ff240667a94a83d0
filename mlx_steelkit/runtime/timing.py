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


_FEWEST_ROUNDS = 3


def in_turns(
    functions: Mapping[Name, Callable[..., Any]],
    arguments: Arguments,
    rounds: int = 7,
    around: Callable[[Name], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
    room: int = 512 * 2**20,
    calls: int | None = None,
    until_clear: bool = False,
) -> dict[Name, float]:
    """Median seconds per call. The functions take turns, so that all see the same clocks.

    A round evaluates several independent `calls` at once, cycling through `arguments`, so it
    measures the slower of the host and the GPU. By default there are up to 32, whose results take
    at most `room` bytes. `around` gives a context for each function's turn. With `until_clear`, it
    stops once one function's slowest round is quicker than any round of the others.
    """
    feed = itertools.cycle(arguments)

    def timed(name: Name, calls: int) -> float:
        with around(name):
            start = time.perf_counter()
            mx.eval([functions[name](*next(feed)) for _ in range(calls)])
            return (time.perf_counter() - start) / calls

    names = list(functions)
    if calls is None:
        with around(names[0]):
            results = functions[names[0]](*arguments[0])
        result_bytes = tree_reduce(lambda total, x: total + x.nbytes, results, 1)
        calls = max(len(arguments[:2]), min(32, room // result_bytes))
    for name in names:  # it compiles and allocates
        timed(name, calls)
    samples: dict[Name, list[float]] = {name: [] for name in names}
    # Clocks fall as a chip heats, so no function may always follow the same one.
    for order in itertools.islice(itertools.cycle(_orders(names)), 1, rounds + 1):
        for name in order:
            samples[name].append(timed(name, calls))
        best, *rest = sorted(samples.values(), key=min)
        if until_clear and len(best) >= _FEWEST_ROUNDS and max(best) < min(map(min, rest)):
            break
    return {name: statistics.median(times) for name, times in samples.items()}


def _orders(names: list[Name]) -> list[list[Name]]:
    rotations = [names[first:] + names[:first] for first in range(len(names))]
    return rotations + [order[::-1] for order in rotations]
