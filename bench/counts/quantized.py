"""The quantized products' rows: `x @ w.T`, with bfloat16 activations."""

import functools

import mlx.core as mx

import mlx_steelkit as sk
from bench.counts.measure import Row, on_kit
from bench.stock_kernels import quantized
from mlx_steelkit.dispatch.chips import parse_chip
from mlx_steelkit.dispatch.plan import Schedule, Tile
from mlx_steelkit.dispatch.problem import Format, Gemm
from mlx_steelkit.runtime.samples import random_operands

Q4, Q8 = Format("affine", 4, 64), Format("affine", 8, 64)
MXFP4, NVFP4 = Format("mxfp4", 4, 32), Format("nvfp4", 4, 16)


@functools.lru_cache(maxsize=1)
def operands(m: int, n: int, k: int, format: Format) -> tuple[mx.array, sk.Quantized]:
    problem = Gemm("linear", m, n, k, "bfloat16", weight=True, format=format)
    x, packed, scales, *biases = random_operands(problem)
    fields = (biases[0] if biases else None, format.group, format.bits, format.mode)
    return x, sk.Quantized(packed, scales, *fields)


def row(chip: str, m: int, n: int, k: int, format: Format) -> Row:
    algorithm, tile, parts = chosen = quantized.choose(parse_chip(chip), m, n, k, format)
    schedule = _same_schedule(chosen)
    how = algorithm if schedule.loop == "gemv" else f"{algorithm} {Tile(*tile)}"

    def call() -> mx.array:
        return sk.linear(*operands(m, n, k, format))

    return Row(
        f"{m}x{n}x{k} {format} {chip}",
        how + (f" in {parts}" if parts > 1 else ""),
        lambda run: quantized.matmul(run, *operands(m, n, k, format), chosen),
        on_kit(chip, call, schedule),
        on_kit(chip, call),
    )


def _same_schedule(choice: quantized.Choice) -> Schedule:
    """A matrix-vector tile is matched by the columns that each simdgroup takes."""
    tile = Tile(*choice.tile)
    match choice.algorithm:
        case "qmv" | "qmv_fast" | "qmv_wide":
            return Schedule("steel", "gemv", tile._replace(bn=8, wn=tile.wn * 8 // tile.bn))
        case "nax_qmm":
            return Schedule("nax", "decoded", tile)
    return Schedule("steel", "staged", tile, choice.parts)


# Layers of SmolLM2-135M (576, 1536) and Llama 3 8B (1024, 4096, 14336).
ROWS = [
    row("m3-max", 1, 14336, 4096, Q4),
    row("m3-max", 1, 1536, 576, Q4),
    row("m3-max", 1, 4096, 14336, Q8),
    row("m3-max", 1, 14336, 4096, MXFP4),
    row("m3-max", 4, 14336, 4096, Q4),
    row("m3-max", 4, 14336, 4096, MXFP4),
    row("m3-max", 16, 14336, 4096, MXFP4),
    row("m3-max", 32, 14336, 4096, Q4),
    row("m3-max", 16, 1024, 4096, Q4),
    row("m3-max", 2048, 14336, 4096, Q4),
    row("m3-max", 2048, 14336, 4096, MXFP4),
    row("m3-max", 512, 1536, 576, NVFP4),
    row("m5-max", 32, 14336, 4096, Q4),
    row("m5-max", 2048, 14336, 4096, Q4),
    row("m5-max", 2048, 14336, 4096, MXFP4),
]
