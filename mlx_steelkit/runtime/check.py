"""The first-use check: does this kernel variant compile, launch and give right results here?"""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Literal, NamedTuple

import mlx.core as mx

from mlx_steelkit import sim
from mlx_steelkit.runtime.binder import executor
from mlx_steelkit.runtime.family import Case
from mlx_steelkit.runtime.plan import Plan
from mlx_steelkit.runtime.registry import family_of

# What building or launching a kernel may raise.
FAILURES = (RuntimeError, ValueError, OSError, MemoryError)
# An error at a line of the source, from Apple's compiler or from NVRTC.
_DIAGNOSTIC = re.compile(r"(?::\d+:\d+|\(\d+\)): error\b")
# Both stop with these when they cannot read or write a file, whatever errors came before.
_STOPPED = re.compile(r"(?:fatal|catastrophic) error")
# Metal's limits on one pipeline.
_TOO_LARGE = re.compile(r"Thread ?group (?:memory )?size \(\d+\) (?:is greater than|exceeds)")


class Failure(NamedTuple):
    kind: Literal["compile", "launch", "result"]
    message: str
    is_lasting: bool = True  # it is known to be the kernel's fault, and not the moment's


def check(plan: Plan, run: sim.Run | None = None) -> Failure | None:
    """Runs the plan's variant on small problems. `run` says how to simulate, if that is needed."""
    if run is not None:
        run = replace(run, threadgroups=None, launches=[])
    return first_failure(family_of(plan.problem).cases(plan, run), run)


def first_failure(cases: Iterable[Case], run: sim.Run | None = None) -> Failure | None:
    try:
        for case in cases:
            results = executor(case.plan, run, poison=True)(*case.operands)
            mx.eval(results)
            if wrong := case.count_wrong(results):
                return Failure("result", f"{wrong} results were wrong ({case.name})")
    except FAILURES as error:
        return failure_of(error)
    return None


def failure_of(error: Exception) -> Failure:
    """An error that is not recognised may pass: a full disk, short memory, another's GPU fault."""
    text = str(error).strip()
    if isinstance(error, sim.KernelFault):
        return Failure("result", text, is_lasting=error.kind != "timeout")
    if isinstance(error, sim.CompileError):
        return Failure("compile", text)
    if _DIAGNOSTIC.search(text) or re.search("compile|build metal library", text):
        return Failure(
            "compile", text, bool(_DIAGNOSTIC.search(text) and not _STOPPED.search(text))
        )
    return Failure("launch", text, bool(_TOO_LARGE.search(text)))
