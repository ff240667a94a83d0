"""Stored tuning results: one JSON file for each chip and class of problem."""

import json
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

from mlx_steelkit.core import cache
from mlx_steelkit.core.chips import Chip
from mlx_steelkit.core.schedule import Schedule, Tile
from mlx_steelkit.runtime.plan import Plan, Problem, scheduled
from mlx_steelkit.runtime.registry import family_of

FORMAT = 1


def folder() -> Path:
    """Results took time to find, so by default they live with user data, not in the cache."""
    if os.environ.get("STEELKIT_CACHE_DIR"):
        return cache.root() / "tuning"
    import platformdirs

    return platformdirs.user_data_path("mlx_steelkit") / "tuning"


def path_for(problem: Problem, chip: Chip) -> Path:
    return folder() / f"{chip.name}-{problem.size_class}.json"


def plan_for(problem: Problem, chip: Chip) -> Plan | None:
    """The plan of a stored schedule, if there is one and the problem can run on it."""
    family = family_of(problem)
    if not family.tunable_loops or (schedule := stored(problem, chip)) is None:
        return None
    if family.takes(problem, chip, schedule):
        return scheduled(problem, chip, schedule, "tuned on this chip")
    reason = f"{problem.op} cannot run on {schedule} on this chip and system"
    warn_ignored(path_for(problem, chip), reason)
    return None


def stored(problem: Problem, chip: Chip) -> Schedule | None:
    path = path_for(problem, chip)
    try:
        return _parse(json.loads(path.read_bytes()), problem)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, RecursionError) as error:
        warn_ignored(path, str(error))
        return None


def warn_ignored(path: Path, reason: str) -> None:
    warnings.warn(f"mlx_steelkit ignores the tuning result {path}: {reason}", stacklevel=2)


def require_writable() -> None:
    """To be called before a search, whose result would otherwise be lost."""
    try:
        folder().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder()).close()
    except OSError as error:
        raise OSError(
            f"tuning results cannot be stored in {folder()} ({error.strerror}): "
            "set STEELKIT_CACHE_DIR to a writable folder"
        ) from error


def store(problem: Problem, chip: Chip, schedule: Schedule, measured: dict[str, Any]) -> Path:
    """A file that this release cannot read is kept, as `.unread`, and not overwritten."""
    path = path_for(problem, chip)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        old = path.read_bytes()
        _parse(json.loads(old), problem)
    except FileNotFoundError:
        pass
    except (ValueError, RecursionError):
        path.replace(path.with_suffix(f".{cache.digest(old)[:8]}.unread"))
    entry = {
        "format": FORMAT,
        **schedule._asdict(),
        "tile": schedule.tile._asdict(),
        "measured": {"problem": str(problem), **measured},
    }
    with cache.publishing(path) as scratch:
        scratch.write_text(json.dumps(entry, indent=2) + "\n")
    return path


def _parse(entry: Any, problem: Problem) -> Schedule:
    if not isinstance(entry, dict) or entry.get("format") != FORMAT:
        raise ValueError(f"it is not in format {FORMAT}")
    try:
        schedule = Schedule(entry["layer"], entry["loop"], Tile(**entry["tile"]), entry["parts"])
    except (KeyError, TypeError) as error:
        raise ValueError("it needs layer, loop, parts and a tile of bm, bn, bk, wm, wn") from error
    loops = family_of(problem).tunable_loops
    if not any(schedule[:2] == (layer, loop) for layer in loops for loop in loops[layer]):
        raise ValueError(f"unknown layer or loop: {schedule.layer!r}, {schedule.loop!r}")
    if not all(type(n) is int and 0 < n <= 1024 for n in (*schedule.tile, schedule.parts)):
        raise ValueError("tile sizes and parts must be whole numbers from 1 to 1024")
    return schedule
