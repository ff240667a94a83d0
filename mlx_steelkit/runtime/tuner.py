"""The tile search: from the tables' choices, climb to whichever neighbour is faster."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from mlx_steelkit.core.chips import Chip
from mlx_steelkit.core.schedule import Schedule
from mlx_steelkit.runtime import routing, timing
from mlx_steelkit.runtime.binder import executor
from mlx_steelkit.runtime.plan import Plan, Problem, scheduled
from mlx_steelkit.runtime.registry import family_of

# A smaller gain than this is within the noise of a wall clock.
_MIN_GAIN = 1.02
# More than first use may take, as the best tile depends on the very sizes.
_MEMORY = 2**30


class Found(NamedTuple):
    plan: Plan
    microseconds: dict[str, float]  # of the winner, the tables' choice and stock, in one race
    timed: Problem  # it is smaller than the plan's, if that would not fit


def search(problem: Problem, chip: Chip, budget: int, step: Callable[[str], None]) -> Found:
    """Tries up to `budget` schedules. `step` hears of each one."""
    family = family_of(problem)
    (bounded,), arguments, _ = family.trial(family.plans(problem, chip)[0], memory=_MEMORY)
    starts = family.starting_points(family.plans(bounded.problem, chip))
    queue = list(starts)
    tried: set[Schedule] = set()
    first = best = None
    failure = ""
    while queue and len(tried) < budget:
        schedule = queue.pop(0)
        if schedule in tried:
            continue
        tried.add(schedule)
        step(str(schedule))
        plan = scheduled(bounded.problem, chip, schedule, "tuned on this chip")
        # The compiler has the last word on which tiles are legal.
        if (verdict := routing.check_and_record(plan, None))["failure"]:
            failure = failure or verdict["message"]
            continue
        if best is not None:
            seconds = timing.in_turns({"new": executor(plan), "best": executor(best)}, arguments)
            if seconds["new"] * _MIN_GAIN > seconds["best"]:
                continue
        first, best = first or plan, plan
        queue = [each for each in queue if each in starts] + family.neighbours(plan)
    if first is None or best is None:
        raise RuntimeError(f"no kit kernel for {problem} passed its check: {failure}")

    plans = {"winner_us": best, "default_us": first, "stock_us": best.as_stock("the baseline")}
    final = timing.in_turns({name: executor(plan) for name, plan in plans.items()}, arguments, 15)
    if best is first or final["winner_us"] > final["default_us"]:
        best, final["winner_us"] = first, final["default_us"]
    microseconds = {name: round(1e6 * value, 1) for name, value in final.items()}
    return Found(dataclasses.replace(best, problem=problem), microseconds, bounded.problem)
