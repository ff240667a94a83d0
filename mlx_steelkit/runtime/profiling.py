"""Profiles a plan of the kit's beside MLX's best kernel for the same problem."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_steelkit import sim
from mlx_steelkit.core.chips import Chip
from mlx_steelkit.core.dtypes import dtype_named
from mlx_steelkit.runtime.binder import executor
from mlx_steelkit.runtime.context import diverted
from mlx_steelkit.runtime.family import Baseline
from mlx_steelkit.runtime.plan import Plan, Problem
from mlx_steelkit.runtime.registry import family_of
from mlx_steelkit.sim.buffers import View
from mlx_steelkit.sim.launcher import Dispatch
from mlx_steelkit.sim.profiler.sampling import measure


class Side(NamedTuple):
    """The launches of one way to solve a problem."""

    name: str
    profiles: Sequence[sim.Profile]
    streamed_bytes: int  # read from the weights or the cache

    @property
    def slots(self) -> int:
        return sum(each.slots for each in self.profiles)

    @property
    def seconds(self) -> float:
        return sum(each.seconds for each in self.profiles)

    @property
    def mma_flops(self) -> int:
        return sum(each.counters.mma_flops for each in self.profiles)

    @property
    def instructions(self) -> Counter[str]:
        return sum((Counter(each.instructions) for each in self.profiles), Counter[str]())

    @property
    def limits(self) -> dict[str, float]:
        names = self.profiles[0].limits
        return {name: sum(each.limits[name] for each in self.profiles) for name in names}

    @property
    def bound(self) -> str:
        """That of the longest launch."""
        return max(self.profiles, key=lambda each: each.seconds).bound

    def as_dict(self) -> dict[str, Any]:
        totals = (
            "name",
            "seconds",
            "bound",
            "slots",
            "instructions",
            "mma_flops",
            "streamed_bytes",
        )
        launches = [each.as_dict() for each in self.profiles]
        return {name: getattr(self, name) for name in totals} | {"launches": launches}


def require_room(problem: Problem) -> None:
    """Few threadgroups run, but the arrays are whole, and some are copied or split in parts."""
    results = sum(4 * math.prod(shape) for shape, _ in problem.results().values())
    needed = 2 * (results + sum(each.nbytes for each in problem.operands().values()))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > memory:
        raise ValueError(f"{problem} is too large to profile in {memory / 2**30:.0f} GiB of memory")


def stand_ins(problem: Problem) -> dict[str, mx.array]:
    """Typical masks and indices, and zeros for the rest, whose values cost nothing."""
    operands = problem.operands().items()
    found = {role: mx.zeros(shape, dtype_named(dtype)) for role, (shape, dtype) in operands}
    found |= family_of(problem).structure(problem)
    mx.eval(found)
    return found


def as_baseline(plan: Plan) -> Baseline:
    """A plan of the kit's, in the same form."""

    def launch(run: sim.Run, arrays: Mapping[str, mx.array]) -> list[mx.array]:
        results = executor(plan, run)(*arrays.values())
        return results if isinstance(results, list) else [results]

    return Baseline(plan.choice, plan.problem, launch)


def profiled(way: Baseline, chip: Chip) -> Side:
    arrays, macos = stand_ins(way.problem), "{}.{}".format(*chip.macos)
    roles = arrays.keys() & family_of(way.problem).streamed
    streamed = {View.of(arrays[role]).address for role in roles}
    profiles: list[sim.Profile] = []
    reads: list[int] = []

    def instrument(dispatch: Dispatch) -> None:
        profiles.append(measure(dispatch, chip.name, macos))
        named = zip(dispatch.signature.definition.input_names, dispatch.inputs, strict=True)
        traffic = profiles[-1].counters.buffers
        reads.extend(traffic[name][0] for name, view in named if view.address in streamed)

    with diverted(chip, macos, instrument) as run:
        way.launch(run, arrays)
    return Side(way.name, profiles, sum(reads))


def best_of(ways: Sequence[Baseline], chip: Chip) -> Side | None:
    return fastest(profiled(way, chip) for way in ways)


def fastest(sides: Iterable[Side]) -> Side | None:
    """The one with the least estimated time, and among equals the fewest slots."""
    return min(sides, key=lambda side: (float(f"{side.seconds:.2g}"), side.slots), default=None)
