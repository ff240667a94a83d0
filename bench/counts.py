"""What the kit's Metal kernels move and compute, beside MLX's own, counted in the simulator.

    python -m bench.counts [--only TEXT]

Each row runs MLX's kernel, and the kit's under the same tile and algorithm. The exit status is 1
if the kit needs more than 1.05 times the device bytes or MMA work. The last column is for the
plan that the kit's own tables choose, and is not judged. Counts are not timings.

A kernel family adds a function that returns a Row, and its entries in ROWS.
"""

import argparse
import math
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import mlx.core as mx

from bench import stock_kernels
from mlx_steelkit import sim
from mlx_steelkit.dispatch import planner
from mlx_steelkit.dispatch.chips import parse_chip
from mlx_steelkit.dispatch.plan import Plan, Schedule, Tile
from mlx_steelkit.dispatch.problem import Gemm, ceil_div
from mlx_steelkit.runtime.execute import executor, operand_shapes

LIMIT = 1.05

# Launches one or more kernels under the Run that it is given.
Work = Callable[[sim.Run], object]


class Row(NamedTuple):
    name: str
    choice: str  # MLX's algorithm and tile
    stock: Work
    kit: Work  # under MLX's choice
    planned: Work  # under the kit's own


class Counts(NamedTuple):
    device_bytes: int
    mma_flops: int
    threadgroup_bytes: int
    barriers: int


def count(work: Work) -> Counts:
    """Scales up one threadgroup of each launch if the first and last agree; else runs them all."""
    first = _launches(work, lambda grid: [(0, 0, 0)])
    last = _launches(work, lambda grid: [(grid[0] - 1, grid[1] - 1, grid[2] - 1)])
    if [launch.counters for launch in first] != [launch.counters for launch in last]:
        return count_all(work)
    return _total(first, [math.prod(map(ceil_div, x.grid, x.threadgroup)) for x in first])


def count_all(work: Work) -> Counts:
    launches = _launches(work, None)
    return _total(launches, [1] * len(launches))


def ratios(kit: Counts, stock: Counts) -> list[float]:
    return [
        ours / theirs if theirs else math.inf if ours else 1.0
        for ours, theirs in zip(kit, stock, strict=True)
    ]


def within_limit(kit: Counts, stock: Counts) -> bool:
    device_bytes, mma_flops, *_ = ratios(kit, stock)
    return max(device_bytes, mma_flops) <= LIMIT


def _launches(work: Work, threadgroups: Callable | None) -> list[sim.Launch]:
    run = sim.Run(threadgroups=threadgroups)
    work(run)
    return run.launches


def _total(launches: Sequence[sim.Launch], weights: Sequence[int]) -> Counts:
    totals = [0] * len(Counts._fields)
    for launch, weight in zip(launches, weights, strict=True):
        each = launch.counters
        assert each is not None
        device = each.device_read + each.device_written
        threadgroup = each.threadgroup_read + each.threadgroup_written
        for index, value in enumerate((device, each.mma_flops, threadgroup, each.barriers)):
            totals[index] += weight * value
    return Counts(*totals)


def dense(chip_name: str, m: int, n: int, k: int, dtype_name: str, layout: str) -> Row:
    """`x @ w.T` for layout nt, and `a @ b` for nn."""
    chip, dtype, weight = parse_chip(chip_name), getattr(mx, dtype_name), layout == "nt"
    problem = Gemm("linear" if weight else "matmul", m, n, k, dtype_name, weight=weight)
    choice = stock_kernels.choose(chip, m, n, k, dtype, layout)
    schedule = _same_schedule(choice, m, transposed=not weight)

    def operands(plan: Plan) -> list[mx.array]:
        return [mx.zeros(shape, dtype) for shape in operand_shapes(plan)]

    def stock(run: sim.Run) -> mx.array:
        a, b = operands(planned)
        return stock_kernels.matmul(run, a, b.T if weight else b, choice, layout)

    def kit(plan: Plan) -> Work:
        return lambda run: executor(plan, run=run)(*operands(plan))

    planned, forced = planner.plans(problem, chip)[0], Plan(problem, chip, schedule, "MLX's choice")
    how: str = choice.algorithm
    if schedule.loop != "gemv":
        how += f" {schedule.tile}" + (f" in {choice.parts}" if choice.parts > 1 else "")
    return Row(
        f"{m}x{n}x{k} {dtype_name} {layout} {chip_name}", how, stock, kit(forced), kit(planned)
    )


def _same_schedule(choice: stock_kernels.Choice, m: int, transposed: bool) -> Schedule:
    """A matrix-vector tile is matched by the columns that each simdgroup takes."""
    if choice.algorithm == "gemv_wide":
        return Schedule("steel", "gemv", Tile(m, 8, 256, 1, 8))
    if choice.algorithm == "gemv":
        tile = stock_kernels.GemvTile(*choice.tile)
        return Schedule(
            "steel", "gemv", Tile(1, tile.outputs(transposed), 256, 1, tile.bm * tile.bn)
        )
    if choice.algorithm.startswith("nax"):
        return Schedule("nax", "fragments", Tile(*choice.tile), choice.parts)
    return Schedule("steel", "staged", Tile(*choice.tile), choice.parts)


# Layers of SmolLM2-135M (576, 1536, 49152) and Llama 3 8B (1024, 4096, 14336).
ROWS = [
    dense("m3-max", 2048, 14336, 4096, "bfloat16", "nt"),
    dense("m2", 2048, 4096, 14336, "bfloat16", "nt"),
    dense("m2-ultra", 2048, 4096, 4096, "float16", "nt"),
    dense("m3-max", 4096, 4096, 4096, "float32", "nn"),
    dense("m2", 512, 1536, 576, "float16", "nn"),
    dense("m3-max", 16, 1536, 576, "bfloat16", "nt"),
    dense("m3-max", 67, 131, 45, "float32", "nn"),
    dense("m3-max", 16, 4096, 4096, "bfloat16", "nt"),
    dense("m3-max", 128, 1024, 4096, "bfloat16", "nt"),
    dense("m3-max", 64, 64, 262144, "float32", "nn"),
    dense("m3-max", 1, 14336, 4096, "bfloat16", "nt"),
    dense("m3-max", 1, 49152, 576, "bfloat16", "nt"),
    dense("m3-max", 1, 576, 1536, "bfloat16", "nt"),
    dense("m3-max", 1, 4096, 4096, "float16", "nn"),
    dense("m3-max", 4, 4096, 4096, "bfloat16", "nt"),
    dense("m5-max", 2048, 14336, 4096, "bfloat16", "nt"),
    dense("m5", 2048, 4096, 4096, "float16", "nt"),
    dense("m5-max", 4096, 4096, 4096, "float32", "nn"),
    dense("m5-max", 512, 512, 576, "float16", "nn"),
    dense("m5-max", 16, 1536, 576, "bfloat16", "nt"),
    dense("m5-max", 67, 131, 45, "bfloat16", "nn"),
    dense("m5-max", 128, 1024, 4096, "bfloat16", "nt"),
    dense("m5-max", 2048, 4096, 14336, "bfloat16", "nt"),
]


def _short(value: float) -> str:
    power = min(int(math.log10(value)) // 3, 4) if value else 0
    return f"{value / 1000**power:.3g}{('', 'k', 'M', 'G', 'T')[power]}"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", default="", help="the rows whose name holds this text")
    only = parser.parse_args(arguments).only
    rows = [row for row in ROWS if only in row.name]
    if not rows:
        parser.error(f"no row's name holds {only!r}")

    titles = ["Device bytes", "MMA FLOPs", "Threadgroup bytes", "Barriers"]
    print("| Problem | MLX's choice |", " | ".join(titles), "| Own plan: bytes, FLOPs |")
    print("|---" * 7 + "|")
    missed = []
    for row in rows:
        stock, kit, planned = count(row.stock), count(row.kit), count(row.planned)
        cells = [
            f"{_short(ours)} / {_short(theirs)}" + (f" ({ratio:.2f})" if theirs else "")
            for ours, theirs, ratio in zip(kit, stock, ratios(kit, stock), strict=True)
        ]
        own = "{:.2f}, {:.2f}".format(*ratios(planned, stock))
        print("|", " | ".join([row.name, row.choice, *cells, own]), "|", flush=True)
        if not within_limit(kit, stock):
            missed.append(row.name)
    print("\nEach count is kit / MLX (their ratio).")
    for name in missed:
        print(f"Over {LIMIT} times MLX's device bytes or MMA work: {name}")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
