"""What first use may spend on a timing, and which problems share one.

Once a problem fills the chip, its time follows its size for the kit and for stock alike. So a
timing runs a problem that just fills the chip, and its verdict holds for all that are larger.
"""

import math
from collections.abc import Callable, Iterable

from mlx_steelkit.core.chips import Chip
from mlx_steelkit.runtime.plan import Plan, Posed, Problem, footprint

MEMORY = 512 * 2**20  # for all of a timing's arrays, of which its operands may take half
_CORE_FLOPS = 1.5e8  # some 0.4 ms of an Apple GPU's core
_FLOPS_PER_BYTE = 35  # a core does about so many in the time that memory takes to bring it a byte
# With fewer tiles for each core, the last wave would weigh on the time. Hopper's are the larger.
_APPLE_TILES, _HOPPER_TILES = 12, 4
_MAX_CALLS = 32


def work(problem: Problem) -> float:
    """In FLOPs, or in the FLOPs that would take as long as its bytes do."""
    return max(problem.flops, _FLOPS_PER_BYTE * footprint(problem.touched))


def most_work(chip: Chip) -> float:
    """For one call. Hopper is quick enough to time whatever fits in memory."""
    return math.inf if chip.is_hopper else _CORE_FLOPS * chip.cores


def timing_class(problem: Problem, chip: Chip) -> str:
    """Problems of one class and kernel share a timing."""
    if chip.is_hopper:  # its speed swings with how full the last wave of its few large tiles is
        return problem.size_class
    share = work(problem) / most_work(chip)
    bound = "gpu" if share >= 1 / 4 else "either" if share >= 1 / 16 else "host"
    return f"{problem.shape_class}-{bound}"


def shrunk(
    plan: Plan[Posed],
    limit: float,
    smaller: Callable[[Posed], Iterable[Posed]],
    tiles: Callable[[Posed], int],
    scratch: Callable[[Posed], int],
    memory: int | None = None,
) -> Posed:
    """The plan's problem, made to fit in memory, and in `limit` as far as it still fills the chip.

    `smaller` gives the steps that could be taken, best first. `scratch` is as in a Trial.
    """
    assert plan.chip is not None
    problem, memory = plan.problem, memory or MEMORY
    per_core = _HOPPER_TILES if plan.chip.is_hopper else _APPLE_TILES
    enough = min(tiles(problem), per_core * plan.chip.cores / plan.parts)
    while True:
        size = footprint(problem)
        fits = size <= memory / 2 and size + scratch(problem) <= memory * 7 / 8
        if fits and work(problem) <= limit:
            return problem
        steps = list(smaller(problem))
        steps = [each for each in steps if tiles(each) >= enough] or ([] if fits else steps)
        if not steps:
            return problem
        problem = steps[0]


def calls_at_once(problem: Problem, chip: Chip, scratch: int) -> int:
    """Enough to outweigh the cost of an evaluation, as far as the budgets allow."""
    results = sum(each.nbytes for each in problem.results().values())
    by_memory = (MEMORY * 7 // 8 - footprint(problem)) // (results + scratch)
    return int(max(1, min(_MAX_CALLS, by_memory, max(2, 2 * most_work(chip) / work(problem)))))
