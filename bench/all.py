"""Every timed row in one run, on a machine with many cores.

    python -m bench.all FILE [--models | --held-out] [--only REGEX] [--patience SECONDS]

Compiling takes longer than timing, so each group of rows gets a process, and all compile at once.
They are then timed one after another, while the rest sleep or are stopped. FILE gets a line of
JSON for each row.
"""

import argparse
import json
import multiprocessing
import os
import re
import signal
import sys
import time
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from multiprocessing.connection import Connection
from typing import Any
from unittest import mock

import mlx.core as mx

import mlx_steelkit as sk
from bench import attention, fusions, gemm, held_out, models, quantized, serving
from bench.support import race
from mlx_steelkit.runtime import routing
from mlx_steelkit.runtime.binder import executor
from mlx_steelkit.runtime.context import Session
from mlx_steelkit.runtime.registry import family_of
from mlx_steelkit.runtime.warm import forget_plans

OPS = (*gemm.CASES, *fusions.CASES, *quantized.CASES, *attention.CASES, *serving.CASES)
MODELS = (*models.CASES, *serving.MODEL_CASES)
# Rows that share kernels, in groups that take about as long to compile. The first match counts.
GROUPS = (
    r"^(?!16x|64x).* linear$",
    r"^\d",
    "^gelu|^swiglu|^lora",
    "^masked|^segmented",
    "sorted gather",
    r"^affine4g64 \d",
    "^affine[1235]",
    r"^affine\w+ \d",
    "fp[48] ",
    "untransposed",
    "^norm",
    "softcap$(?<!flex softcap)",
    "^causal|flex causal",
    "^decode",
    "^ragged|^paged",
    "backward",
    *(f"flex {name}" for name in ("documents", "softcap", "alibi", "window")),
)
WARM_BYTES = 2 * 2**30  # MLX lets each process fill the GPU, so they are told their shares
ROW_SECONDS = 120  # after which a row has hung


def grouped(cases: Sequence[Any]) -> list[list[str]]:
    """By name. A row that no group takes gets its own."""
    groups: dict[tuple[int, str], list[str]] = {}
    for name in dict.fromkeys(case.name for case in cases):
        matches = ((i, "") for i, pattern in enumerate(GROUPS) if re.search(pattern, name))
        groups.setdefault(next(matches, (len(GROUPS), name)), []).append(name)
    return [groups[key] for key in sorted(groups, key=lambda key: key[0])]


def _method(case: object) -> Any:
    return models if isinstance(case, models.Case) else race


def warm(case: object) -> None:
    """`auto` checks its kernels and compiles its trials, but times nothing on a busy machine."""

    def untimed(plan: sk.Plan, session: Session) -> sk.Plan:
        if not session.dry:
            plans, arguments, _ = family_of(plan.problem).trial(plan)
            contestants = (*plans, plans[-1].as_stock("the baseline"))
            mx.eval([executor(each)(*arguments[0]) for each in contestants])
        return plan

    with sk.policy("auto"), mock.patch.object(routing, "_faster", untimed):
        _method(case).warm(case)
    forget_plans()


def work(names: list[str], path: str, parent: Connection) -> None:
    """Reports when it is ready, then whether each row met its target, and then None."""
    warnings.simplefilter("error", sk.FallbackWarning)
    known: tuple[Any, ...] = (*OPS, *held_out.CASES, *MODELS)
    cases = [case for case in known if case.name in names]
    mx.set_memory_limit(WARM_BYTES)
    for case in cases:
        race.attempt(warm, case)
    parent.send(None)
    parent.recv()
    mx.set_memory_limit(race.MEMORY_BYTES)
    for case in cases:
        if result := race.attempt(_method(case).measure, case):
            print(_method(case).line(result), flush=True)
            with open(path, "a") as file:
                print(json.dumps(asdict(result)), file=file)
        parent.send(bool(result) and not result.misses())
    parent.send(None)


class Worker:
    def __init__(self, names: list[str], path: str) -> None:
        context = multiprocessing.get_context("spawn")
        self.names, (self.pipe, theirs) = names, context.Pipe()
        self.process = context.Process(target=work, args=(names, path, theirs))
        self.process.start()
        theirs.close()

    def signal(self, number: int) -> None:
        if self.process.pid and self.process.is_alive():
            os.kill(self.process.pid, number)

    def take_turn(self) -> bool:
        """Whether every row met its target. A process that dies or hangs loses only its own."""
        met: list[bool] = []
        try:
            self.pipe.send(self.pipe.recv())
            while self.pipe.poll(ROW_SECONDS):
                if (message := self.pipe.recv()) is None:
                    return all(met)
                met.append(message)
        except (EOFError, OSError):
            pass
        finally:
            # The next turn needs its memory, and freeing that would disturb it.
            self.process.kill()
            self.process.join()
        print(f"died or hung after {len(met)} of {self.names}", flush=True)
        return False


def run(workers: list[Worker], patience: float) -> bool:
    waiting, met = workers, []
    while waiting:
        deadline, patience = time.monotonic() + patience, min(patience, 15)
        for each in waiting:
            each.pipe.poll(max(0, deadline - time.monotonic()))
        ready = [each for each in waiting if each.pipe.poll()]
        waiting = [each for each in waiting if each not in ready]
        print(f"{len(ready)} groups are ready, and {len(waiting)} are not", file=sys.stderr)
        for each in waiting:
            each.signal(signal.SIGSTOP)
        met += [each.take_turn() for each in ready]
        for each in waiting:
            each.signal(signal.SIGCONT)
    return all(met)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file")
    rows = parser.add_mutually_exclusive_group()
    rows.add_argument("--models", action="store_true", help="whole models, in place of ops")
    rows.add_argument("--held-out", action="store_true", help="ops at other models' sizes")
    parser.add_argument("--only", default="", help="rows whose name matches")
    parser.add_argument("--patience", type=float, default=70, help="before the first turns begin")
    arguments = parser.parse_args()
    cases: Sequence[Any] = held_out.CASES if arguments.held_out else OPS
    cases = MODELS if arguments.models else cases
    if not (cases := [case for case in cases if re.search(arguments.only, case.name)]):
        parser.error(f"no row's name matches {arguments.only!r}")
    print(_method(cases[0]).HEADER, flush=True)
    workers = [Worker(names, arguments.file) for names in grouped(cases)]
    try:
        return int(not run(workers, arguments.patience))
    finally:
        for each in workers:
            each.process.kill()


if __name__ == "__main__":
    sys.exit(main())
