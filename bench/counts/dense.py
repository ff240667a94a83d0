"""The dense products' rows."""

import mlx.core as mx

from bench.counts.measure import Row, Work
from bench.stock_kernels import dense
from mlx_steelkit import sim
from mlx_steelkit.dispatch import planner
from mlx_steelkit.dispatch.chips import parse_chip
from mlx_steelkit.dispatch.plan import Plan, Schedule, Tile
from mlx_steelkit.dispatch.problem import Gemm
from mlx_steelkit.runtime.execute import executor


def row(chip_name: str, m: int, n: int, k: int, dtype_name: str, layout: str) -> Row:
    """`x @ w.T` for layout nt, and `a @ b` for nn."""
    chip, dtype, weight = parse_chip(chip_name), getattr(mx, dtype_name), layout == "nt"
    problem = Gemm("linear" if weight else "matmul", m, n, k, dtype_name, weight=weight)
    choice = dense.choose(chip, m, n, k, dtype, layout)
    schedule = _same_schedule(choice, m, transposed=not weight)

    def operands(plan: Plan) -> list[mx.array]:
        return [mx.zeros(shape, dtype) for shape, _ in plan.problem.operands().values()]

    def stock(run: sim.Run) -> mx.array:
        a, b = operands(planned)
        return dense.matmul(run, a, b.T if weight else b, choice, layout)

    def kit(plan: Plan) -> Work:
        return lambda run: executor(plan, run=run)(*operands(plan))

    planned, forced = planner.plans(problem, chip)[0], Plan(problem, chip, schedule, "MLX's choice")
    how: str = choice.algorithm
    if schedule.loop != "gemv":
        how += f" {schedule.tile}" + (f" in {choice.parts}" if choice.parts > 1 else "")
    return Row(
        f"{m}x{n}x{k} {dtype_name} {layout} {chip_name}", how, stock, kit(forced), kit(planned)
    )


def _same_schedule(choice: dense.Choice, m: int, transposed: bool) -> Schedule:
    """A matrix-vector tile is matched by the columns that each simdgroup takes."""
    if choice.algorithm == "gemv_wide":
        return Schedule("steel", "gemv", Tile(m, 8, 256, 1, 8))
    if choice.algorithm == "gemv":
        tile = dense.GemvTile(*choice.tile)
        return Schedule(
            "steel", "gemv", Tile(1, tile.outputs(transposed), 256, 1, tile.bm * tile.bn)
        )
    if choice.algorithm.startswith("nax"):
        return Schedule("nax", "fragments", Tile(*choice.tile), choice.parts)
    return Schedule("steel", "staged", Tile(*choice.tile), choice.parts)


# Layers of SmolLM2-135M (576, 1536, 49152) and Llama 3 8B (1024, 4096, 14336).
ROWS = [
    row("m3-max", 2048, 14336, 4096, "bfloat16", "nt"),
    row("m2", 2048, 4096, 14336, "bfloat16", "nt"),
    row("m2-ultra", 2048, 4096, 4096, "float16", "nt"),
    row("m3-max", 4096, 4096, 4096, "float32", "nn"),
    row("m2", 512, 1536, 576, "float16", "nn"),
    row("m3-max", 16, 1536, 576, "bfloat16", "nt"),
    row("m3-max", 67, 131, 45, "float32", "nn"),
    row("m3-max", 16, 4096, 4096, "bfloat16", "nt"),
    row("m3-max", 128, 1024, 4096, "bfloat16", "nt"),
    row("m3-max", 64, 64, 262144, "float32", "nn"),
    row("m3-max", 1, 14336, 4096, "bfloat16", "nt"),
    row("m3-max", 1, 49152, 576, "bfloat16", "nt"),
    row("m3-max", 1, 576, 1536, "bfloat16", "nt"),
    row("m3-max", 1, 4096, 4096, "float16", "nn"),
    row("m3-max", 4, 4096, 4096, "bfloat16", "nt"),
    row("m5-max", 2048, 14336, 4096, "bfloat16", "nt"),
    row("m5", 2048, 4096, 4096, "float16", "nt"),
    row("m5-max", 4096, 4096, 4096, "float32", "nn"),
    row("m5-max", 512, 512, 576, "float16", "nn"),
    row("m5-max", 16, 1536, 576, "bfloat16", "nt"),
    row("m5-max", 67, 131, 45, "bfloat16", "nn"),
    row("m5-max", 128, 1024, 4096, "bfloat16", "nt"),
    row("m5-max", 2048, 4096, 14336, "bfloat16", "nt"),
]
