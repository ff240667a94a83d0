"""What the product loops' headers assert of a tile, so that the tuner spends no try on a refusal.

Tiles are taken to be powers of two, as the tables' are, but for Hopper's widths.
"""

from mlx_steelkit.core.operands import ITEM_BYTES, ceil_div
from mlx_steelkit.core.schedule import Schedule, Tile
from mlx_steelkit.families.gemm.problem import Gemm

_METAL_THREADGROUP_BYTES = 32 * 1024
_CUDA_STATIC_BYTES = 48 * 1024
_HOPPER_STAGES_BYTES = 226 * 1024
MOST_STREAMED_STAGES = 3  # as in hopper/quant/multistage.h


def compiles(schedule: Schedule, problem: Gemm) -> bool:
    """Whether the loop takes the tile. `planner.suits` says whether it takes the problem."""
    layer, loop, tile, _ = schedule
    if takes_turns(schedule, problem):
        return _turns(tile, problem)
    if loop == "streaming":
        return _streaming(tile, problem)
    if layer == "hopper" and problem.format:
        return _hopper(tile, problem)
    if loop == "gemv":
        return _gemv(tile, problem)
    if shares_out_k(schedule):
        return _ways(schedule, problem)
    if layer == "hopper":
        # The rest of a dense tile is left to the compiler.
        return tile.bn % (32 if tile.bn > 128 else 16) == 0
    return (_nax if layer == "nax" else _steel)(tile, problem)


def shares_out_k(schedule: Schedule) -> bool:
    """These loops take only weights. Each simdgroup has the whole tile's sums, for a part of K."""
    return schedule[:2] in (("steel", "fragments"), ("nax", "thin"))


def takes_turns(schedule: Schedule, problem: Gemm) -> bool:
    """Whether it is hopper/fragment_loop.h, whose warps share out K as well."""
    return schedule[:2] == ("hopper", "gemv" if problem.format else "fragments")


def sums_per_thread(schedule: Schedule, problem: Gemm) -> float:
    bm, bn, _, wm, wn = schedule.tile
    is_streaming = schedule.loop == "streaming"
    is_whole = is_streaming or shares_out_k(schedule) or takes_turns(schedule, problem)
    return len(problem.sides) * bm * bn / (32 if is_whole else 32 * wm * wn)


def _turns(tile: Tile, problem: Gemm) -> bool:
    bm, bn, bk, wm, wn = tile
    lines = len(problem.sides) * bn
    fits = 4 * max(bm, 8) * (wn * (lines + 1) + 1) <= _CUDA_STATIC_BYTES
    slices = bm == 2 and bk >= 256 and bool(problem.format and problem.format.bits > 1)
    has_rows = slices or 8 <= bm <= 32
    return fits and has_rows and lines >= 16 and 8 <= bn <= 64 and bk >= 128 and wm == 1 and wn <= 8


def _streaming(tile: Tile, problem: Gemm) -> bool:
    assert problem.format is not None
    bm, bn, bk, wm, wn = tile
    stage = bm * (2 * bk + 64) + bn * (bk // 2 + 16 + 4 * ceil_div(bk, problem.format.group))
    fits = max(2 * stage, 4 * wn * bm * (bn + 4)) <= _HOPPER_STAGES_BYTES
    has_warps = wm == 1 and wn in (4, 8)
    return fits and has_warps and 8 <= bm <= 32 and bn % 16 == 0 and 64 * wn <= bk <= 1024


def _gemv(tile: Tile, problem: Gemm) -> bool:
    vectors, lines = sorted(tile[:2])
    owned, rest = divmod(lines, tile.wm * tile.wn)
    item = ITEM_BYTES[problem.dtype]
    return not rest and 16 <= lines * item <= 512 and vectors * owned <= 32 and tile.bk * item >= 16


def _ways(schedule: Schedule, problem: Gemm) -> bool:
    bm, bn, bk, wm, wn = schedule.tile
    # A fragment's sides, and the rows whose sums meet in threadgroup memory at a time.
    down, across, rows = (16, 32, bm) if schedule.layer == "nax" else (8, 8, 8)
    return (
        not (bm % down or bn % across or bk % 32)
        and wm == 1
        and 4 * wn * len(problem.sides) * rows * bn <= _METAL_THREADGROUP_BYTES
    )


def _steel(tile: Tile, problem: Gemm) -> bool:
    bm, bn, bk, wm, wn = tile
    either_way = not (problem.weight or problem.format)
    return (
        not (bm % (8 * wm) or bn % (8 * wn) or bk % 8)
        and _copies(tile, problem, bm, either_way)
        and (_decodes(tile, problem) if problem.format else _copies(tile, problem, bn, either_way))
        and _padded_bytes(problem, bm, bk) + _b_bytes(tile, problem) <= _METAL_THREADGROUP_BYTES
    )


def _nax(tile: Tile, problem: Gemm) -> bool:
    bm, bn, bk, wm, wn = tile
    if bm % (16 * wm) or bn % (32 * wn) or bk % 32:
        return False
    if problem.format is None:
        return True
    a_bytes = _padded_bytes(problem, bm, bk) + 4 * bm if problem.norm else 0
    return _decodes(tile, problem) and a_bytes + _b_bytes(tile, problem) <= _METAL_THREADGROUP_BYTES


def _copies(tile: Tile, problem: Gemm, side: int, either_way: bool) -> bool:
    """Whether a block of side x bk has an element for each thread, and a line at most a run."""
    longest = max(side, tile.bk) if either_way else tile.bk
    return longest * ITEM_BYTES[problem.dtype] // 16 <= 32 * tile.wm * tile.wn <= side * tile.bk


def _decodes(tile: Tile, problem: Gemm) -> bool:
    length = tile.bk if problem.weight else tile.bn
    return length % 32 == 0 and length // 8 <= 32 * tile.wm * tile.wn


def _b_bytes(tile: Tile, problem: Gemm) -> int:
    lines, length = (tile.bn, tile.bk) if problem.weight else (tile.bk, tile.bn)
    return len(problem.sides) * _padded_bytes(problem, lines, length)


def _padded_bytes(problem: Gemm, lines: int, length: int) -> int:
    return lines * (length * ITEM_BYTES[problem.dtype] + 16)


def _hopper(tile: Tile, problem: Gemm) -> bool:
    assert problem.format is not None
    bm, bn, bk, wm, wn = tile
    lines, length = (bn, bk) if problem.weight else (bk, bn)
    # Each line of codes, scales and biases is padded, by at most 16 bytes.
    line = length * problem.format.bits // 8 + 4 * ceil_div(length, problem.format.group) + 48
    stage = 2 * bm * bk + len(problem.sides) * lines * line
    return (
        wm == 1
        and (bn == 16 * wn or (bn == 8 * wn and problem.gated))
        and wn in (4, 8)
        and bm in (16, 32, 64, 128, 160, 256)
        and bk >= 128
        and 2 * stage <= _HOPPER_STAGES_BYTES
    )
