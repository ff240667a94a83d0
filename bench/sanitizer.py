"""Runs compute-sanitizer's memcheck and racecheck over every kind of Hopper kernel.

    python -m bench.sanitizer [--only TEXT]

Each group's plans run on the small problems of their first-use checks, once with aligned operands
and once with odd strides. Then one of its kernels runs with a fault planted in it. The command
fails if a result is wrong, if a tool reports any other kernel, or if it misses the planted fault.

memcheck knows only MLX's allocations, which are rounded up. racecheck watches only shared memory.
"""

import argparse
import functools
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import mlx.core as mx

from mlx_steelkit.codegen.source import KernelSource
from mlx_steelkit.core.chips import Chip, local_chip
from mlx_steelkit.families import FAMILIES
from mlx_steelkit.runtime.binder import bind
from mlx_steelkit.runtime.check import first_failure
from mlx_steelkit.runtime.family import Family
from mlx_steelkit.runtime.launchers import compile_ahead
from mlx_steelkit.runtime.plan import Plan
from mlx_steelkit.runtime.registry import family_of

PLANTED, FINISHED = "_planted", "every result is right"
_PLANTS = Path(__file__).with_name("support") / "plants.h"
_TOOLS = {
    "racecheck": [],
    "memcheck": ["--destroy-on-device-error", "kernel", "--report-api-errors", "no"],
}
_OPTIONS = ["--kernel-name", "kns=steelkit", "--show-backtrace", "no", "--print-limit", "0"]
_COMMAND = [sys.executable, "-m", "bench.sanitizer"]
_BANNER = re.compile(r"COMPUTE-SANITIZER|(ERROR|RACECHECK) SUMMARY")


def kind(plan: Plan) -> tuple[object, ...]:
    includes = (name for source in plan.kernels for name in source.includes)
    return plan.kernel, plan.loop, frozenset(x for x in includes if x.startswith("hopper/"))


def chosen_plans(family: Family, chip: Chip) -> list[Plan]:
    """`steelkit doctor`'s, and one of each kind that they lack. Attention's tiles all differ."""
    if family.name == "attention":
        return family.catalogue(chip)
    plans = family.checklist(chip)
    kinds = set(map(kind, plans))
    others = {kind(plan): plan for plan in reversed(family.catalogue(chip))}
    return [*plans, *(plan for each, plan in others.items() if each not in kinds)]


def groups(chip: Chip) -> dict[str, list[Plan]]:
    found: dict[str, list[Plan]] = {}
    for family in FAMILIES:
        for plan in chosen_plans(family, chip):
            name, problem = family.name, plan.problem
            if plan.op == "linear_cross_entropy":
                name = "loss"
            elif name == "attention" and problem.goal != "result":
                name = "backward attention"
            elif name == "attention" and problem.is_ragged:
                name = "ragged and paged attention"
            found.setdefault(name, []).append(plan)
    # Attention's runs take longest, so they start first.
    return dict(sorted(found.items(), key=lambda group: "attention" not in group[0]))


def victim(plans: Sequence[Plan]) -> tuple[Plan, KernelSource]:
    """The kernel with the most shared memory and threads."""
    pairs = ((plan, source) for plan in plans for source in plan.kernels)
    return max(pairs, key=lambda pair: (pair[1].shared_bytes, pair[1].threads))


def planted(source: KernelSource, tool: str) -> KernelSource:
    """With a fault after its own work. A race needs two warps, so a lone one gets a second."""
    threads = max(source.threads, 64)
    config = source.config.replace(f"bounds__({source.threads}", f"bounds__({threads}")
    fault = f"read_past({next(iter(source.outputs))})" if tool == "memcheck" else "race(&storage)"
    return replace(
        source,
        name=source.name + PLANTED,
        config=_PLANTS.read_text() + config,
        body=f"{source.body}  planted::{fault};\n",
        threads=threads,
    )


def sources(plans: Sequence[Plan]) -> list[KernelSource]:
    _, source = victim(plans)
    return [*(x for plan in plans for x in plan.kernels), *(planted(source, x) for x in _TOOLS)]


def launch(plans: Sequence[Plan], tool: str) -> None:
    """This is what runs under the tool."""
    mx.set_cache_limit(0)  # a reused buffer may be larger than its array
    for plan in plans:
        first, *_, last = family_of(plan.problem).cases(plan, None)
        if failure := first_failure([first, last]):
            sys.exit(f"{plan}: {failure.message}")
    print(FINISHED, flush=True)

    plan, source = victim(plans)
    family = family_of(plan.problem)
    case = next(iter(family.cases(plan, None)))
    data = family.launches(case.plan)
    launches = [
        replace(each, source=planted(source, tool)) if each.source is source else each
        for each in data.launches
    ]
    mx.eval(bind(replace(data, launches=launches), case.plan)(*case.operands))
    mx.synchronize()


def reports(log: str) -> tuple[list[str], list[str]]:
    """Those of planted kernels, and whatever else the tool said."""
    lines = (line.lstrip("=").rstrip() for line in log.splitlines() if not _BANNER.search(line))
    found = ["\n".join(block) for is_text, block in itertools.groupby(lines, bool) if is_text]
    return [x for x in found if PLANTED in x], [x for x in found if PLANTED not in x]


def faults(output: str, log: str) -> list[str]:
    """Why a run fails, given its own output and the tool's."""
    caught, found = reports(log)
    if FINISHED not in output:
        found.append(f"Not every plan ran and was right:\n{output[-2000:]}")
    elif not caught:
        found.append(f"The planted fault was missed.\n{output[-2000:]}")
    return found


def sanitize(group: str, tool: str, seconds: int) -> bool:
    start = time.perf_counter()
    with tempfile.NamedTemporaryFile("r") as log:
        command = ["compute-sanitizer", "--tool", tool, "--log-file", log.name, *_OPTIONS]
        command += [*_TOOLS[tool], *_COMMAND, "--launch", group, tool, "--seconds", str(seconds)]
        # Without graphs, each launch ends before the next begins.
        environment = os.environ | {"MLX_USE_CUDA_GRAPHS": "0"}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        text = Path(log.name).read_text()
    output = done.stdout + done.stderr
    heading = f"{tool}, {group} ({time.perf_counter() - start:.0f} s)"
    print(f"{heading}: {summary(output, text)}\n", flush=True)
    return not faults(output, text)


def summary(output: str, log: str) -> str:
    """The verdict, every fault, and last a planted kernel's report."""
    found, (caught, _) = _distinct(faults(output, log)), reports(log)
    verdict = f"FAILED, with {len(found)} reports" if found else "ok"
    return "\n".join([verdict, *found, *(f"Planted:\n{each}" for each in caught[:1])])


def _distinct(found: Iterable[str]) -> list[str]:
    """A tool repeats a report for each thread and launch. An instruction's offset follows a +."""
    return list({re.sub(r"(?<!\+)\b(0x\w+|\d+)\b", "", each): each for each in found}.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="groups whose name contains this text")
    parser.add_argument("--jobs", type=int, default=4, help="runs at once (default: 4)")
    parser.add_argument("--seconds", type=int, default=600, help="for each run (default: 600)")
    parser.add_argument("--compile", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--launch", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    chip = local_chip()
    if not (chip and chip.is_hopper and shutil.which("compute-sanitizer")):
        parser.error("this needs a Hopper GPU and compute-sanitizer")
    chosen = {name: plans for name, plans in groups(chip).items() if arguments.only in name}
    if not chosen:
        parser.error(f"no group's name holds {arguments.only!r}")

    if arguments.compile:  # into MLX's disk cache. The process ends when all are there
        compile_ahead(source for plans in chosen.values() for source in sources(plans))
        return 0
    if arguments.launch:
        signal.alarm(arguments.seconds)
        launch(chosen[arguments.launch[0]], arguments.launch[1])
        return 0

    print(", ".join(f"{len(plans)} of {name}" for name, plans in chosen.items()), "\n", flush=True)
    subprocess.run([*_COMMAND, "--compile", "--only", arguments.only], check=True)
    run = functools.partial(sanitize, seconds=arguments.seconds)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        passed = [pool.submit(run, group, tool) for tool in _TOOLS for group in chosen]
    return int(not all(each.result() for each in passed))


if __name__ == "__main__":
    sys.exit(main())
