"""Every timed row in one run, on a machine with many cores.

    python -m bench.all FILE [--only REGEX] [--workers N]

Compiling takes longer than timing, and MLX keeps no custom kernel on disk. So several processes
compile their shares at once, and then time them one after another while the rest sleep.
FILE gets a line of JSON for each row.
"""

import argparse
import contextlib
import fcntl
import json
import multiprocessing
import os
import re
import sys
import traceback
import warnings
from dataclasses import asdict
from multiprocessing.connection import wait
from threading import BrokenBarrierError
from typing import Any
from unittest import mock

import mlx.core as mx

import mlx_steelkit as sk
from bench import attention, fusions, gemm, models, quantized, race
from mlx_steelkit.families import family_of
from mlx_steelkit.ops.product import forget_plans
from mlx_steelkit.runtime import routing

CASES: tuple[Any, ...] = (
    *(*models.CASES, *attention.CASES),
    *(*fusions.CASES, *quantized.CASES, *gemm.CASES),
)


def _method(case: object) -> Any:
    return models if isinstance(case, models.Case) else race


def warm(case: object) -> None:
    """`auto` checks its kernels and compiles its trials, but times nothing on a busy machine."""

    def untimed(plan: sk.Plan, build: routing.Builder | None) -> sk.Plan:
        if build:
            kit, arguments = family_of(plan.problem).trial(plan)
            mx.eval([build(kit)(*each) for each in arguments])
        return plan

    with sk.policy("auto"), mock.patch.object(routing, "_faster", untimed):
        _method(case).warm(case)
    forget_plans()


def work(rows: list[int], path: str, everyone: Any) -> None:
    warnings.simplefilter("error", sk.FallbackWarning)
    cases, limit = [CASES[row] for row in rows], mx.set_cache_limit(2**29)  # all share one GPU
    for case in cases:
        _attempt(warm, case)
    mx.set_cache_limit(limit)
    _meet(everyone)
    results = []
    with open(path, "a", buffering=1) as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # which a crash releases
        for case in cases:
            worked, result = _attempt(_method(case).measure, case)
            if worked:
                results.append(result)
                print(_method(case).line(result), flush=True)
                print(json.dumps(asdict(result)), file=file)
    # Leaving frees the GPU's memory, which would disturb another's turn.
    _meet(everyone)
    sys.exit(len(results) < len(rows) or any(result.misses() for result in results))


def _meet(everyone: Any) -> None:
    with contextlib.suppress(BrokenBarrierError):
        everyone.wait()


def _attempt(function: Any, case: Any) -> tuple[bool, Any]:
    try:
        return True, function(case)
    except Exception:
        print(f"{case.name} failed: {traceback.format_exc()}", flush=True)
        return False, None
    finally:
        mx.clear_cache()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file")
    parser.add_argument("--only", default="", help="rows whose name matches")
    parser.add_argument("--workers", type=int, default=min(os.cpu_count() or 1, 14))
    arguments = parser.parse_args()
    rows = [i for i, case in enumerate(CASES) if re.search(arguments.only, case.name)]
    count, context = min(arguments.workers, len(rows)), multiprocessing.get_context("spawn")
    shared = (arguments.file, context.Barrier(count))
    workers = [context.Process(target=work, args=(rows[i::count], *shared)) for i in range(count)]
    print(race.HEADER, models.HEADER, sep="\n", flush=True)
    for worker in workers:
        worker.start()
    # The others would wait for ever for one that crashed.
    wait([worker.sentinel for worker in workers])
    shared[1].abort()
    for worker in workers:
        worker.join()
    return int(any(worker.exitcode for worker in workers))


if __name__ == "__main__":
    sys.exit(main())
