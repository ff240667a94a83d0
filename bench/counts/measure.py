"""What a row is, and how its kernels are counted."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import mlx.core as mx

from mlx_steelkit import sim
from mlx_steelkit.dispatch.chips import parse_chip
from mlx_steelkit.dispatch.plan import Schedule
from mlx_steelkit.dispatch.problem import ceil_div
from mlx_steelkit.runtime.context import Route, Session, routed

LIMIT = 1.05

# Launches one or more kernels under the Run that it is given.
Work = Callable[[sim.Run], mx.array]


class Row(NamedTuple):
    name: str
    choice: str  # MLX's algorithm and tile
    stock: Work
    kit: Work  # under MLX's choice
    planned: Work  # under the kit's own
    regular: bool = True  # whether threadgroups differ only at the edges, so that a sample will do


class Counts(NamedTuple):
    device_bytes: int
    mma_flops: int
    threadgroup_bytes: int
    barriers: int


def on_kit(chip: str, call: Callable[[], mx.array], schedule: Schedule | None = None) -> Work:
    """The kit ops in `call`, under `schedule` or the tables' choice."""

    def work(run: sim.Run) -> mx.array:
        with routed(Route("kit", Session(parse_chip(chip), run, schedule=schedule))):
            return call()

    return work


def count(work: Work) -> Counts:
    """Scales up one threadgroup of each launch if the first and last agree; else runs them all."""
    first = launches_of(work, lambda grid: [(0, 0, 0)])
    last = launches_of(work, lambda grid: [(grid[0] - 1, grid[1] - 1, grid[2] - 1)])
    if [launch.counters for launch in first] != [launch.counters for launch in last]:
        return count_all(work)
    return _total(first, [math.prod(map(ceil_div, x.grid, x.threadgroup)) for x in first])


def count_all(work: Work) -> Counts:
    launches = launches_of(work)
    return _total(launches, [1] * len(launches))


def ratios(kit: Counts, stock: Counts) -> list[float]:
    return [
        ours / theirs if theirs else math.inf if ours else 1.0
        for ours, theirs in zip(kit, stock, strict=True)
    ]


def within_limit(kit: Counts, stock: Counts) -> bool:
    device_bytes, mma_flops, *_ = ratios(kit, stock)
    return max(device_bytes, mma_flops) <= LIMIT


def launches_of(work: Work, threadgroups: Callable | None = None) -> list[sim.Launch]:
    run = sim.Run(threadgroups=threadgroups)
    work(run)
    return run.launches


def _total(launches: Sequence[sim.Launch], weights: Sequence[int]) -> Counts:
    totals = [0] * len(Counts._fields)
    for launch, weight in zip(launches, weights, strict=True):
        each = launch.counters
        assert each is not None
        device = each.device_read + each.device_written
        threadgroup = each.threadgroup_read + each.threadgroup_written
        for index, value in enumerate((device, each.mma_flops, threadgroup, each.barriers)):
            totals[index] += weight * value
    return Counts(*totals)
