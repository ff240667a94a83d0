"""The simulator's own speed, on the kit's GEMM and on MLX's.

    python -m bench.simulator

Times are the process's CPU time over all its threads, so they are for one core however many run,
and hold on a busy machine. Each is the best of several launches, after one that compiles and is
verified. The exit status is 1 if a target is missed.
"""

import functools
import platform
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path

import mlx.core as mx

import mlx_steelkit as sk
from mlx_steelkit.core.chips import parse_chip
from mlx_steelkit.core.schedule import Schedule
from mlx_steelkit.families.gemm.baselines import dense
from mlx_steelkit.runtime.context import Route, Session, routed

ROUNDS = 15
TILE = sk.Tile(64, 64, 16, 2, 2)
MIN_GFLOPS = 3.0
MAX_CHECKED_MS = 50.0

Product = Callable[[sk.sim.Run, mx.array, mx.array], mx.array]


def kit(run: sk.sim.Run, a: mx.array, b: mx.array) -> mx.array:
    session = Session(parse_chip(run.chip), run, schedule=Schedule("steel", "staged", TILE))
    with routed(Route("kit", session)):
        return sk.matmul(a, b)


def seconds(product: Product, m: int, n: int, k: int, checked: bool) -> float:
    a, b = (mx.random.randint(-3, 4, shape).astype(mx.float32) for shape in ((m, k), (k, n)))
    run = sk.sim.Run(checked=checked)
    if not mx.array_equal(product(run, a, b), a @ b):
        raise SystemExit(f"the simulated {m}x{n}x{k} product is wrong")
    times = []
    for _ in range(ROUNDS):
        start = time.process_time()
        mx.eval(product(run, a, b))
        times.append(time.process_time() - start)
    return min(times)


def processor() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return name[1] if name else platform.machine()


def main() -> int:
    print(f"{processor()}; float32, tile {TILE}; CPU time, best of {ROUNDS}\n")
    print("| Kernel | 256x256x256 unchecked | 256x256x256 checked | 67x131x45 checked |")
    print("|---" * 4 + "|")
    met = True
    for name, product in (("kit", kit), ("MLX", functools.partial(dense.gemm, tile=TILE))):
        fast, slow = (2e-9 * 256**3 / seconds(product, 256, 256, 256, c) for c in (False, True))
        ragged = 1e3 * seconds(product, 67, 131, 45, checked=True)
        print(f"| {name} | {fast:.1f} GFLOP/s | {slow:.2f} GFLOP/s | {ragged:.0f} ms |", flush=True)
        met &= fast >= MIN_GFLOPS and ragged < MAX_CHECKED_MS
    verdict = "met" if met else "MISSED"
    print(f"\nTargets {verdict}: {MIN_GFLOPS:g} GFLOP/s unchecked, {MAX_CHECKED_MS:g} ms checked.")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
