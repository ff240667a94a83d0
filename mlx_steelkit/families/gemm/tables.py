"""The tile tables: chip class and shape to BM/BN/BK/WM/WN. The first row that matches wins,
unless its tile is too large for a mask's blocks or for a second set of sums.

No row has been timed on a Mac. The `steel` rows come from the profiler and from `bench.metal`, and
their tiles are as large as fit 128 registers, which float32 and gating make smaller.
"""

from dataclasses import dataclass, replace
from functools import partial

from mlx_steelkit.core.chips import Chip, Size
from mlx_steelkit.core.schedule import Layer, Loop, Tile
from mlx_steelkit.families.gemm.problem import Gemm, Masking

DENSE_LOOPS: dict[Layer, tuple[Loop, ...]] = {
    "steel": ("staged", "fragments", "gemv"),
    "nax": ("fragments", "thin", "whole_tile"),
    "hopper": ("tma", "unaligned", "cp_async", "fragments", "gemv"),
}
QUANTIZED_LOOPS: dict[Layer, tuple[Loop, ...]] = {
    "steel": ("staged", "fragments", "gemv"),
    "nax": ("block_scaled", "decoded"),
    "hopper": ("tma", "cp_async", "gemv", "streaming"),
}
LOOPS = {layer: {*loops, *QUANTIZED_LOOPS[layer]} for layer, loops in DENSE_LOOPS.items()}
# Hopper's loops that have producer and consumer warps.
PIPELINED_LOOPS = ("tma", "unaligned", "cp_async")


@dataclass(frozen=True)
class Row:
    """A tile, and the conditions for it. Conditions left at None always hold."""

    reason: str
    tile: Tile
    loop: Loop = "staged"
    sizes: tuple[Size, ...] | None = None
    half: bool | None = None
    weight: bool | None = None
    gated: bool | None = None
    sorted: bool | None = None
    min_rows: int = 0
    max_rows: int | None = None
    min_cols: int = 0
    max_cols: int | None = None
    max_outputs: int | None = None
    bits: tuple[int, ...] | None = None  # of a weight's codes, or 0 for a dense one
    min_group: int = 0  # of a quantized weight
    whole_cols: bool = False  # only where the tile divides N
    whole_depth: bool = False  # only where the tile divides K
    aligned: bool | None = None  # whether rows without padding would start on 32-byte sectors
    splits: bool = True  # or else it gives way to a smaller tile, where K would be split
    plain: bool = False  # only where there is no wiring and no reducing epilogue
    narrow: bool = False  # only for masks and gated products, which the other rows may not fit

    def matches(self, problem: Gemm, chip: Chip) -> bool:
        limits = (
            (problem.rows, self.max_rows),
            (problem.n, self.max_cols),
            (problem.outputs, self.max_outputs),
        )
        is_aligned = problem.k % 16 == 0 and (problem.weight or problem.n % 16 == 0)
        return (
            (self.sizes is None or chip.size in self.sizes)
            and self.half in (None, problem.half)
            and self.weight in (None, problem.weight)
            and self.gated in (None, problem.gated)
            and problem.rows >= self.min_rows
            and problem.n >= self.min_cols
            and not (self.whole_cols and problem.n % self.tile.bn)
            and not (self.whole_depth and problem.k % self.tile.bk)
            and self.aligned in (None, is_aligned)
            and (problem.format is None or problem.format.group >= self.min_group)
            and self.sorted in (None, bool(problem.sorting))
            and (self.bits is None or (problem.format.bits if problem.format else 0) in self.bits)
            and (problem.gated or isinstance(problem.wiring, Masking) or not self.narrow)
            and not (self.plain and (problem.wiring or problem.reduces))
            and all(limit is None or value <= limit for value, limit in limits)
        )


_SMALL: tuple[Size, ...] = ("phone", "base")
_ULTRA: tuple[Size, ...] = ("ultra",)
_LARGE = 2**20

# A matrix-vector tile's bk is what a simdgroup takes of a line in one step.
METAL_GEMV = (
    Row("one row of a weight", Tile(1, 8, 512, 1, 4), "gemv", weight=True, max_rows=1),
    Row("one row, short", Tile(1, 16, 256, 1, 4), "gemv", max_rows=1, max_cols=1024),
    Row("one row", Tile(1, 32, 256, 1, 8), "gemv", max_rows=1),
    Row("one column", Tile(32, 1, 256, 8, 1), "gemv", max_cols=1),
    Row("two rows of a weight", Tile(2, 8, 512, 1, 4), "gemv", weight=True, max_rows=2),
    Row("up to 4 rows of a weight", Tile(4, 8, 256, 1, 4), "gemv", weight=True, max_rows=4),
    Row("up to 4 rows", Tile(4, 32, 256, 1, 8), "gemv", max_rows=4),
    Row("up to 4 columns", Tile(32, 4, 256, 8, 1), "gemv", max_cols=4),
)

# For weights, dense or quantized. A tile is one simdgroup's sums, and wn of them share out its K.
# Where there are few columns, more of them do.
_fragments = partial(Row, loop="fragments", gated=False)
# Codes that straddle words, and nvfp4's scales, take more registers than 32 rows leave.
_tall = partial(_fragments, max_rows=32, half=True, bits=(0, 1, 2, 4, 8), min_group=32)
STEEL_FRAGMENTS = (
    _fragments("up to 8 rows, gated", Tile(8, 8, 64, 1, 4), max_rows=8, gated=True),
    _fragments("up to 16 rows, gated", Tile(16, 8, 64, 1, 4), max_rows=16, gated=True),
    _fragments("up to 8 rows, few columns", Tile(8, 16, 64, 1, 8), max_rows=8, max_cols=8192),
    _fragments("up to 8 rows of codes", Tile(8, 16, 128, 1, 4), max_rows=8, half=True, bits=(2, 4)),
    _fragments("up to 8 rows", Tile(8, 16, 64, 1, 4), max_rows=8),
    _fragments("up to 16 rows, few columns", Tile(16, 16, 64, 1, 8), max_rows=16, max_cols=8192),
    _fragments("up to 16 rows", Tile(16, 16, 64, 1, 4), max_rows=16),
    _tall("up to 32 rows, few columns", Tile(32, 16, 32, 1, 8), max_cols=8192),
    _tall("up to 32 rows", Tile(32, 16, 32, 1, 4)),
)

NAX_THIN = (
    Row("up to 16 rows of a weight", Tile(16, 32, 64, 1, 4), "thin", max_rows=16),
    Row("up to 32 rows of a weight", Tile(32, 32, 64, 1, 4), "thin", max_rows=32, gated=False),
)

STEEL = (
    Row("up to 16 rows", Tile(16, 32, 32, 1, 2), max_rows=16),
    Row("up to 16 columns", Tile(32, 16, 32, 2, 1), max_cols=16),
    Row("up to 32 rows, gated", Tile(32, 32, 16, 2, 2), gated=True, max_rows=32),
    Row("gated float32", Tile(32, 32, 16, 2, 2), gated=True, half=False),
    Row("two sums for each result", Tile(64, 32, 16, 2, 2), gated=True),
    Row("up to 32 rows", Tile(32, 64, 16, 1, 2), max_rows=32),
    Row("up to 32 columns", Tile(64, 32, 32, 2, 2), max_cols=32),
    Row("a weight on a small chip", Tile(64, 32, 32, 2, 2), sizes=_SMALL, weight=True),
    Row("small for an Ultra", Tile(64, 32, 32, 2, 2), sizes=_ULTRA, max_outputs=_LARGE - 1),
    Row("the default tile", Tile(64, 64, 16, 2, 2)),
    Row("a mask's small block", Tile(32, 32, 16, 2, 2), narrow=True),
)

STEEL_SPLIT_K = (
    Row("up to 16 rows", Tile(16, 32, 32, 1, 2), max_rows=16),
    Row("up to 16 columns", Tile(32, 16, 32, 2, 1), max_cols=16),
    Row("a small result", Tile(32, 32, 16, 2, 2)),
)

# A simdgroup has at most 32 x 32 sums. Here bk is how far simdgroups run between two barriers.
# MLX's tile for small chips has 512 threads, so the tuner is left to find it.
NAX = (
    Row("up to 16 rows", Tile(16, 128, 128, 1, 4), "fragments", max_rows=16),
    Row("up to 32 rows", Tile(32, 128, 128, 1, 4), "fragments", max_rows=32),
    Row("up to 32 columns", Tile(128, 32, 128, 4, 1), "fragments", max_cols=32),
    Row("a small result", Tile(64, 64, 128, 2, 2), "whole_tile", max_outputs=_LARGE // 4),
    Row("the default tile", Tile(64, 128, 256, 2, 4), "fragments"),
    Row("a mask's block", Tile(64, 64, 64, 2, 2), "fragments", narrow=True),
    Row("two sums for each result", Tile(64, 64, 64, 4, 2), "fragments", narrow=True),
    Row("a mask's small block", Tile(32, 32, 32, 2, 1), "fragments", narrow=True),
)

NAX_SPLIT_K = (
    Row("up to 16 rows", Tile(16, 64, 128, 1, 2), "fragments", max_rows=16),
    Row("a small result", Tile(64, 64, 256, 2, 2), "fragments"),
)

HOPPER_GEMV = (
    Row("one row", Tile(1, 8, 256, 1, 8), "gemv", weight=True, max_rows=1),
    Row("one row, in any layout", Tile(1, 16, 256, 1, 8), "gemv", max_rows=1),
    Row("one column", Tile(16, 1, 256, 8, 1), "gemv", max_cols=1),
)

# With few rows for each expert, memory sets the time, and it serves 256-byte runs faster than 128.
HOPPER_EXPERTS = (
    Row("experts that are read once", Tile(64, 128, 128, 4, 1), "tma", gated=False, max_rows=160),
    Row("gated experts that are read once", Tile(64, 64, 128, 4, 1), "tma", max_rows=160),
)

_filling = partial(Row, "a width that fills the last wave", loop="tma", plain=True, aligned=True)
_unaligned = partial(Row, loop="unaligned", weight=True, plain=True, aligned=False)
# Every row that matches is a candidate here: the one that finishes its last wave first wins,
# and a tie goes to the earlier row.
HOPPER = (
    _unaligned("rows that start in mid-sector", Tile(128, 256, 64, 8, 1)),
    Row("the widest tile", Tile(128, 256, 64, 8, 1), "tma"),
    Row("a square tile", Tile(128, 128, 64, 8, 1), "tma"),
    _filling(Tile(128, 192, 64, 8, 1)),
    *(_filling(Tile(128, bn, 64, 8, 1), weight=True) for bn in (224, 160, 112)),
    Row("a short tile", Tile(64, 128, 64, 4, 1), "tma"),
    Row("a small tile", Tile(64, 64, 128, 4, 1), "cp_async"),
    Row("a narrow tile", Tile(64, 32, 128, 4, 1), "cp_async"),
    Row("up to 16 rows, wide", Tile(16, 128, 128, 4, 1), "cp_async", max_rows=16),
    Row("up to 16 rows, deep", Tile(16, 32, 512, 4, 1), "cp_async", max_rows=16),
    Row("up to 16 rows", Tile(16, 32, 256, 4, 1), "cp_async", max_rows=16),
    Row("a mask on the rows", Tile(64, 256, 64, 4, 1), "tma", narrow=True),
    Row("a narrow pair of blocks", Tile(128, 64, 64, 8, 1), "tma", narrow=True),
    Row("a mask's block", Tile(64, 64, 64, 4, 1), "tma", narrow=True),
    Row("a mask's small block on the rows", Tile(32, 128, 64, 4, 1), "cp_async", narrow=True),
    Row("a mask's small block", Tile(32, 32, 64, 4, 1), "cp_async", narrow=True),
)

# Quantized weights. Up to 32 rows are one tile high, so that each weight is read once.
_gemv = partial(Row, loop="gemv", weight=True)
QUANTIZED_GEMV = (
    _gemv("one row, gated", Tile(1, 8, 1024, 1, 4), max_rows=1, gated=True),
    _gemv("one row, few columns", Tile(1, 8, 1024, 1, 4), max_rows=1, max_outputs=1024),
    _gemv("one row of wide codes", Tile(1, 8, 512, 1, 2), max_rows=1, bits=(8,)),
    _gemv("one row", Tile(1, 8, 1024, 1, 2), max_rows=1),
    _gemv("two rows, gated", Tile(2, 8, 512, 1, 4), max_rows=2, gated=True),
    _gemv("two rows", Tile(2, 8, 512, 1, 2), max_rows=2),
    _gemv("up to 4 rows, gated", Tile(4, 8, 256, 1, 4), max_rows=4, gated=True),
    _gemv("up to 4 rows", Tile(4, 8, 256, 1, 2), max_rows=4),
)

# Groups that run along N are up to 128 columns wide.
_experts = partial(Row, half=True, weight=True, gated=False, sorted=True)
QUANTIZED_STEEL = (
    Row("up to 8 rows", Tile(8, 64, 32, 1, 2), weight=True, max_rows=8),
    Row("up to 16 rows, gated", Tile(16, 32, 32, 1, 2), gated=True, max_rows=16),
    Row("up to 16 rows", Tile(16, 64, 32, 1, 2), weight=True, max_rows=16),
    Row("up to 32 rows, gated", Tile(32, 32, 32, 2, 2), gated=True, max_rows=32),
    Row("up to 32 rows", Tile(32, 64, 32, 2, 2), weight=True, max_rows=32),
    Row("up to 8 rows, groups along N", Tile(8, 128, 16, 1, 4), weight=False, max_rows=8),
    Row("up to 32 rows, groups along N", Tile(32, 128, 16, 2, 4), weight=False, max_rows=32),
    _experts("sorted experts", Tile(32, 64, 32, 1, 2), bits=(2, 4), whole_cols=True),
    Row("16-bit", Tile(64, 64, 32, 2, 2), half=True, gated=False, sorted=False, splits=False),
    Row("gated float32", Tile(32, 32, 32, 2, 2), half=False, gated=True),
    Row("the default tile", Tile(64, 32, 32, 2, 2)),
)

# A gated product decodes two blocks, each half as deep.
_DECODED = (
    Row("up to 32 rows, gated", Tile(32, 64, 32, 2, 2), "decoded", gated=True, max_rows=32),
    Row("two sums for each result", Tile(64, 64, 32, 4, 2), "decoded", gated=True),
    Row("up to 16 rows", Tile(16, 64, 64, 1, 2), "decoded", weight=True, max_rows=16),
    Row("up to 32 rows", Tile(32, 64, 64, 2, 2), "decoded", weight=True, max_rows=32),
    Row("few rows, groups along N", Tile(32, 128, 32, 1, 4), "decoded", weight=False, max_rows=32),
    Row("the default tile", Tile(64, 64, 64, 2, 2), "decoded", gated=False),
)
# A block-scaled kernel may have to decode after all, so it has the same tiles.
_BLOCK_SCALED = tuple(
    replace(row, reason=f"{row.reason}, with a scale plane", loop="block_scaled", weight=True)
    for row in _DECODED
    if row.weight is not False
)
QUANTIZED_NAX = _BLOCK_SCALED + _DECODED

# Here warps take turns along K, and bk is how much of it each has in flight.
_two_rows = partial(_gemv, max_rows=2, bits=(2, 3, 4, 5, 6))
_TWO_ROWS_HOPPER = (
    _two_rows("up to 2 rows, gated", Tile(2, 8, 256, 1, 2), gated=True),
    _two_rows("up to 2 rows, short", Tile(2, 16, 256, 1, 8), max_cols=4096),
    _two_rows("up to 2 rows", Tile(2, 16, 256, 1, 4)),
)
_EIGHT_ROWS_HOPPER = (
    _gemv("up to 8 rows, short", Tile(8, 16, 256, 1, 8), max_rows=8, max_cols=4096),
    _gemv("up to 8 rows", Tile(8, 16, 256, 1, 4), max_rows=8),
)


def _streaming(rows: int, min_cols: int = 0) -> tuple[Row, ...]:
    """Narrowest first. The loop is not persistent, so its tiles must cover N in one wave."""
    row = partial(Row, f"up to {rows} rows of 4 bits", loop="streaming", whole_depth=True)
    row = partial(row, weight=True, bits=(4,), max_rows=rows, min_cols=min_cols)
    sizes = (32, 1024), (32, 512), (64, 512), (112, 512), (128, 512), (160, 512)
    return tuple(row(Tile(rows, bn, bk, 1, 8), max_cols=128 * bn) for bn, bk in sizes)


QUANTIZED_HOPPER_GEMV = _TWO_ROWS_HOPPER + _streaming(8, min_cols=2049) + _EIGHT_ROWS_HOPPER

# The cheapest matching row wins, and a tie goes to the earlier one. Warps lie along N, except in
# `streaming`, where each has a slice of bk.
QUANTIZED_HOPPER = (
    *_streaming(16),
    Row("up to 16 rows", Tile(16, 128, 256, 1, 8), "cp_async", max_rows=16),
    Row("up to 32 rows", Tile(32, 128, 256, 1, 8), "cp_async", max_rows=32),
    Row("the tallest tile", Tile(256, 128, 128, 1, 8), "tma"),
    Row("the tallest gated tile", Tile(256, 64, 128, 1, 8), "tma", gated=True),
    Row("a square tile", Tile(128, 128, 128, 1, 8), "tma"),
    Row("a short tile", Tile(64, 128, 256, 1, 8), "tma"),
)

# With about 128 rows each, many experts would be decoded again for the few rows of a second tile.
_tall_experts = partial(Row, loop="tma", weight=True, gated=False, min_rows=116, max_rows=152)
QUANTIZED_HOPPER_EXPERTS = (_tall_experts("experts in one tile each", Tile(160, 128, 128, 1, 8)),)

# Up to this many rows, a norm is part of its product's launch, and so are several weights.
FEW_ROWS = 32

_normed = partial(_gemv, max_rows=1)
# Every simdgroup normalizes the row for itself, so here each has twice as many lines to do it for.
_NORMED_GEMV = (
    _normed("one row after a norm, gated", Tile(1, 8, 256, 1, 2), gated=True),
    _normed("one row after a norm", Tile(1, 8, 512, 1, 2)),
)
# With a quantized weight, four simdgroups share that work, and each has as many lines as usual.
# Codes of 1 bit are small enough for twice the lines.
_one_bit = partial(_normed, bits=(1,))
_NORMED_QUANTIZED_GEMV = (
    _one_bit("one row of 1-bit codes, gated", Tile(1, 8, 1024, 1, 2), gated=True),
    _normed("one row after a norm, gated", Tile(1, 8, 1024, 1, 4), gated=True),
    _normed("one row after a norm, few columns", Tile(1, 8, 1024, 1, 4), max_outputs=1024),
    _one_bit("one row of 1-bit codes after a norm", Tile(1, 16, 1024, 1, 2)),
    _normed("one row of wide codes after a norm", Tile(1, 16, 512, 1, 4), bits=(8,)),
    _normed("one row after a norm", Tile(1, 16, 1024, 1, 4)),
    # A longer step would spill.
    _gemv(
        "two rows of 2-bit codes, gated", Tile(2, 8, 256, 1, 4), max_rows=2, gated=True, bits=(2,)
    ),
)
# The rows' totals need registers too, so more than 16 rows take two tiles. Float32, and codes
# that straddle words, take shorter steps as well.
_in_words = partial(_fragments, half=True, bits=(0, 1, 2, 4, 8))
_ONE_LAUNCH_FRAGMENTS = (
    *(row for row in STEEL_FRAGMENTS if row.max_rows == 8),
    _in_words("16 rows at a time, gated", Tile(16, 8, 64, 1, 4), gated=True),
    _in_words("16 rows at a time, few columns", Tile(16, 16, 64, 1, 8), max_cols=8192),
    _in_words("16 rows at a time", Tile(16, 16, 64, 1, 4)),
    _fragments("16 rows in short steps, gated", Tile(16, 8, 32, 1, 4), gated=True),
    _fragments("16 rows in short steps", Tile(16, 16, 32, 1, 4)),
    _gemv("4 rows at a time, of any length", Tile(4, 8, 256, 1, 4)),
)
# A threadgroup normalizes each block of A once, so here it has twice as many columns to do it for.
# K cannot be split, so with few columns even 16 rows take the tile that has more simdgroups.
_decoded = partial(Row, loop="decoded", half=True, gated=False)
_ONE_LAUNCH_DECODED = (
    _decoded("up to 32 rows, few columns", Tile(32, 128, 64, 2, 4), max_cols=8192),
    _decoded("up to 16 rows, wide", Tile(16, 128, 64, 1, 4), max_rows=16),
    _decoded("up to 32 rows, wide", Tile(32, 128, 64, 2, 4)),
    *_DECODED,
)

# Each tile reads all of its rows of A, so a taller one is wider too, where registers allow. With
# few columns, it matters more to have many warps. The rows for few and many were timed on an H200.
_few = partial(_fragments, max_cols=8192)
_many = partial(_fragments, min_cols=8193, gated=True)
_ONE_LAUNCH_HOPPER = (
    _fragments("up to 8 rows, gated", Tile(8, 16, 128, 1, 4), max_rows=8, gated=True),
    _fragments("up to 8 rows", Tile(8, 16, 256, 1, 4), max_rows=8),
    _many("up to 16 rows, gated, many columns", Tile(16, 32, 128, 1, 4), max_rows=16),
    _few("up to 16 rows, few columns", Tile(16, 16, 128, 1, 4), max_rows=16),
    _fragments("up to 16 rows, gated", Tile(16, 16, 128, 1, 4), max_rows=16, gated=True),
    _fragments("up to 16 rows", Tile(16, 16, 128, 1, 8), max_rows=16),
    _many("up to 32 rows, gated, many columns", Tile(32, 32, 128, 1, 4)),
    _few("up to 32 rows, few columns", Tile(32, 16, 128, 1, 4)),
    _fragments("up to 32 rows, gated", Tile(32, 16, 128, 1, 4), gated=True),
    _fragments("up to 32 rows", Tile(32, 32, 128, 1, 4)),
)
# Wider codes take more registers than these tiles leave.
_four_bits = partial(_gemv, bits=(4,))
_few_codes = partial(_four_bits, max_cols=8192, gated=False)
_many_codes = partial(_four_bits, min_cols=8193, gated=True)
_ONE_LAUNCH_QUANTIZED_HOPPER = (
    *_TWO_ROWS_HOPPER,
    _many_codes("up to 8 rows, gated, many columns", Tile(8, 16, 128, 1, 2), max_rows=8),
    _four_bits("up to 8 rows, gated", Tile(8, 16, 128, 1, 4), max_rows=8, gated=True),
    _few_codes("up to 8 rows, few columns", Tile(8, 16, 128, 1, 8), max_rows=8, max_cols=4096),
    *_EIGHT_ROWS_HOPPER,
    _many_codes("16 rows at a time, gated, many columns", Tile(16, 32, 128, 1, 4)),
    _few_codes("up to 16 rows, few columns", Tile(16, 16, 128, 1, 4), max_rows=16),
    _few_codes("16 rows at a time, few columns", Tile(16, 32, 128, 1, 4)),
    _gemv("up to 16 rows, gated", Tile(16, 16, 128, 1, 4), max_rows=16, gated=True),
    _gemv("up to 16 rows", Tile(16, 32, 128, 1, 8), max_rows=16),
    _gemv("up to 32 rows, gated", Tile(32, 16, 128, 1, 4), gated=True),
    _gemv("up to 32 rows", Tile(32, 32, 128, 1, 4)),
)


def one_launch(layer: Layer, quantized: bool, normed: bool) -> tuple[Row, ...]:
    """The rows to try for up to FEW_ROWS, where the loop must take a prologue."""
    if layer == "hopper":
        return _ONE_LAUNCH_QUANTIZED_HOPPER if quantized else _ONE_LAUNCH_HOPPER
    if layer == "nax":
        taller = replace(NAX_THIN[0], reason="16 rows at a time", max_rows=None)
        return _ONE_LAUNCH_DECODED if quantized else (*NAX_THIN, taller)
    first = _NORMED_QUANTIZED_GEMV if quantized else _NORMED_GEMV
    return first * normed + (QUANTIZED_GEMV if quantized else METAL_GEMV) + _ONE_LAUNCH_FRAGMENTS


QUANTIZED_BY_LAYER: dict[Layer, tuple[Row, ...]] = {
    "steel": QUANTIZED_GEMV + STEEL_FRAGMENTS + QUANTIZED_STEEL,
    "nax": QUANTIZED_NAX,
    "hopper": QUANTIZED_HOPPER_GEMV + QUANTIZED_HOPPER + QUANTIZED_HOPPER_EXPERTS,
}

_DENSE_FRAGMENTS = tuple(row for row in STEEL_FRAGMENTS if row.bits is None or 0 in row.bits)
BY_LAYER: dict[Layer, tuple[Row, ...]] = {
    "steel": METAL_GEMV + _DENSE_FRAGMENTS + STEEL_SPLIT_K + STEEL,
    "nax": NAX_THIN + NAX_SPLIT_K + NAX,
    "hopper": HOPPER_GEMV + HOPPER_EXPERTS + HOPPER,
}
