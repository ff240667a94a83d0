"""Dense products on this machine's GPU: kit, stock MLX and `auto`, beside PyTorch if it has CUDA.

    python -m bench.gemm [--only TEXT] [--json FILE]

Every row is verified before it is timed. The exit status is 1 if a row misses its target.
"""

import argparse
import itertools
import json
import math
import sys
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import mlx.core as mx

import mlx_steelkit as sk
from bench import cuda_peer
from mlx_steelkit.dispatch.chips import MLX_VERSION, local_chip
from mlx_steelkit.runtime.compare import count_wrong
from mlx_steelkit.runtime.timing import in_turns

ROUNDS = 18
SHORT_ROUNDS = 150  # where the noisy host sets the time
# Below this MLX's own overhead hides the kernel, so a row is judged by kernel time as well.
SHORT_US = 100
ROTATION_BYTES = 160 * 2**20  # well past any L2
AUTO_SLACK = 1.05


@dataclass(frozen=True)
class Row:
    m: int
    n: int
    k: int
    layout: str  # "linear" is sk.linear(x, w); the others are sk.matmul, t for a transposed view
    target: float | None  # the least speed-up over stock, on Hopper

    @property
    def name(self) -> str:
        return f"{self.m}x{self.n}x{self.k} {self.layout}"


ROWS = (
    Row(4096, 4096, 4096, "linear", 1.0),
    Row(8192, 8192, 8192, "linear", 1.0),
    Row(2048, 14336, 4096, "linear", 1.0),
    Row(16384, 3072, 768, "linear", 1.0),
    Row(16, 4096, 4096, "linear", 1.0),
    Row(64, 64, 262144, "linear", 1.0),
    Row(4096, 4096, 4096, "nt", 1.0),
    *(Row(4096, 4096, 4096, layout, 0.95) for layout in ("nn", "tn", "tt")),
    Row(4000, 4040, 4072, "linear", 0.95),
    Row(4000, 4040, 4072, "nn", 0.95),
    Row(4100, 4100, 4100, "linear", 0.95),
    Row(4094, 4094, 4094, "linear", 0.95),
    Row(4095, 4097, 4093, "linear", 0.95),
    Row(4095, 4097, 4093, "nn", 0.95),
    Row(1000, 50257, 768, "linear", 0.95),
    Row(1, 14336, 4096, "linear", None),
    Row(512, 4096, 4096, "linear", None),
)


@dataclass
class Result:
    row: Row
    plan: str
    auto_layer: str
    wall_us: dict[str, float]
    kernel_us: dict[str, float]
    extra_bytes: int

    def speedup(self, times: dict[str, float]) -> float:
        return times["stock"] / times["kit"] if times else math.nan

    def misses(self) -> list[str]:
        found = []
        target = self.row.target or 0
        if self.speedup(self.wall_us) < target:
            found.append("wall clock")
        if self.wall_us["stock"] < SHORT_US and self.speedup(self.kernel_us) < target:
            found.append("kernel time")
        if self.wall_us["auto"] > AUTO_SLACK * min(self.wall_us["kit"], self.wall_us["stock"]):
            found.append("auto")
        return found


def operands(row: Row) -> list[tuple[mx.array, mx.array]]:
    """A (m, k) and B (k, n) in the row's layout, in enough copies that none stays in cache."""
    layout = "nt" if row.layout == "linear" else row.layout

    def matrix(rows: int, cols: int, letter: str) -> mx.array:
        if letter == "t":
            return matrix(cols, rows, "n").T
        return (0.3 * mx.random.normal((rows, cols))).astype(mx.bfloat16)

    copies = math.ceil(ROTATION_BYTES / (2 * row.k * (row.m + row.n)))
    pairs = [
        (matrix(row.m, row.k, layout[0]), matrix(row.k, row.n, layout[1])) for _ in range(copies)
    ]
    if row.layout == "linear":
        pairs = [(x, b.T) for x, b in pairs]
    mx.eval(pairs)
    return pairs


def extra_bytes(function: Callable[[], mx.array]) -> int:
    """Peak memory beyond the operands and the result."""
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    result = function()
    mx.eval(result)
    return mx.get_peak_memory() - before - result.nbytes


def measure(row: Row) -> Result:
    pairs = operands(row)
    is_linear = row.layout == "linear"
    op: Callable[..., mx.array] = sk.linear if is_linear else sk.matmul

    def stock(a: mx.array, b: mx.array) -> mx.array:
        return a @ b.T if is_linear else a @ b

    a, b = pairs[0]
    with sk.policy("kit"):
        (plan,) = sk.explain(op, a, b)
        if wrong := count_wrong(plan.problem, op(a, b), (a, b)):
            raise AssertionError(f"{row.name}: {wrong} results are wrong")
        extra = extra_bytes(lambda: op(a, b))

    wall = in_turns(
        {"kit": op, "stock": stock, "auto": op},
        pairs,
        SHORT_ROUNDS if row.m * row.n * row.k < 2**34 else ROUNDS,
        around=lambda name: sk.policy("auto" if name == "auto" else "kit"),
    )
    with sk.policy("auto"):
        auto_layer = sk.explain(op, a, b)[0].layer

    kernel = {}
    if cuda_peer.available():
        feed = itertools.cycle(pairs)
        peer = cuda_peer.product(row.m, row.n, row.k, row.layout, len(pairs))
        with sk.policy("kit"):
            kernel = cuda_peer.kernel_times(
                {
                    "kit": lambda: mx.eval(op(*next(feed))),
                    "stock": lambda: mx.eval(stock(*next(feed))),
                    "torch": peer,
                }
            )
    wall_us = {name: 1e6 * seconds for name, seconds in wall.items()}
    return Result(row, str(plan), auto_layer, wall_us, kernel, extra)


def line(result: Result) -> str:
    row, wall, kernel = result.row, result.wall_us, result.kernel_us
    cells: list[Any] = [row.name, *(f"{wall[name]:.1f}" for name in ("kit", "stock", "auto"))]
    cells.append(f"{result.speedup(wall):.2f}")
    cells += [f"{kernel.get(name, math.nan):.1f}" for name in ("kit", "stock", "torch")]
    cells += [f"{result.speedup(kernel):.2f}", row.target or "", round(result.extra_bytes / 1024)]
    cells.append(", ".join(result.misses()))
    return "| " + " | ".join(map(str, cells)) + " |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="rows whose name contains this text")
    parser.add_argument("--json", help="also write the results to this file")
    arguments = parser.parse_args()
    warnings.simplefilter("error", sk.FallbackWarning)
    chip = local_chip()
    if chip is None:
        parser.error("this benchmark needs an Apple or Hopper GPU")

    print(f"{mx.device_info()['device_name']}, MLX {MLX_VERSION}, bfloat16, microseconds\n")
    print(
        "| MxNxK | Wall: kit | stock | auto | speed-up | Kernel: kit | stock | PyTorch | speed-up "
        "| Target | Extra KB | Misses |\n" + "|---" * 12 + "|"
    )
    results = []
    for row in ROWS:
        if arguments.only in row.name:
            results.append(measure(row))
            print(line(results[-1]), flush=True)
            mx.clear_cache()
    if arguments.json:
        with open(arguments.json, "w") as file:
            json.dump([asdict(result) for result in results], file, indent=1)
    return int(chip.is_hopper and any(result.misses() for result in results))


if __name__ == "__main__":
    sys.exit(main())
