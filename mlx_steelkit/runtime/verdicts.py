"""What first use found out about a kernel on this machine, kept in memory and on disk.

Each verdict is its own file, renamed into place, so processes need no lock. A file that is damaged
or belongs to something else counts as missing.
"""

import contextlib
import dataclasses
import functools
import json
import platform
from pathlib import Path
from typing import Any

from mlx_steelkit import sim
from mlx_steelkit.codegen.source import KernelSource
from mlx_steelkit.core import cache
from mlx_steelkit.core.chips import MLX_VERSION, Chip
from mlx_steelkit.runtime.plan import Plan

FORMAT = 2  # format 1 also held failures that were not the kernel's fault

Verdict = dict[str, Any]

_known: dict[str, Verdict] = {}


def folder() -> Path:
    return cache.root() / "verdicts"


def key_for(plan: Plan, run: sim.Run | None, *question: str) -> str:
    machine = None if run is None else repr(dataclasses.replace(run, threadgroups=None))
    return _key(plan.chip, machine, plan.kernels, question)


@functools.lru_cache(maxsize=2048)
def _key(
    chip: Chip | None,
    simulation: str | None,
    sources: tuple[KernelSource, ...],
    question: tuple[str, ...],
) -> str:
    system = platform.system(), platform.release(), platform.version(), platform.machine()
    text = cache.digest([(source.header, source.body) for source in sources])
    return cache.digest(chip, simulation or system, MLX_VERSION, text, question)


def recall(key: str) -> Verdict | None:
    if key not in _known:
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
            entry = json.loads((folder() / f"{key}.json").read_bytes())
            if entry["format"] == FORMAT and entry["seal"] == cache.digest(key, entry["verdict"]):
                _known[key] = entry["verdict"]
    return _known.get(key)


def record(key: str, verdict: Verdict, *, lasting: bool = True) -> Verdict:
    _known[key] = verdict
    entry = {"format": FORMAT, "verdict": verdict, "seal": cache.digest(key, verdict)}
    if lasting:
        with contextlib.suppress(OSError):
            folder().mkdir(parents=True, exist_ok=True)
            with cache.publishing(folder() / f"{key}.json") as scratch:
                scratch.write_text(json.dumps(entry))
    return verdict


def forget_all() -> None:
    """Drops what this process remembers. The files stay."""
    _known.clear()
    _key.cache_clear()
