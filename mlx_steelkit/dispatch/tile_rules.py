"""What the quantized loops' headers assert of a tile, so that the tuner spends no try on a refusal.

Tiles are taken to be powers of two, as the tables' are.
"""

from mlx_steelkit.dispatch.plan import Schedule, Tile
from mlx_steelkit.dispatch.problem import ITEM_BYTES, Gemm, ceil_div

_METAL_THREADGROUP_BYTES = 32 * 1024
_HOPPER_STAGES_BYTES = 226 * 1024


def can_decode(schedule: Schedule, problem: Gemm) -> bool:
    """Whether the schedule compiles for the problem's quantized weights."""
    by_layer = {"steel": _steel, "nax": _nax, "hopper": _hopper}
    by_loop = {("steel", "gemv"): _gemv, ("hopper", "gemv"): _hopper_gemv}
    return by_loop.get(schedule[:2], by_layer[schedule.layer])(schedule.tile, problem)


def _hopper_gemv(tile: Tile, problem: Gemm) -> bool:
    return (tile.bm, tile.wm) == (8, 1) and 16 <= tile.bn <= 64 and tile.bk >= 128 and tile.wn <= 8


def _gemv(tile: Tile, problem: Gemm) -> bool:
    owned, rest = divmod(tile.bn, tile.wm * tile.wn)
    item = ITEM_BYTES[problem.dtype]
    return not rest and 16 <= tile.bn * item <= 512 and tile.bm * owned <= 32 and tile.bk >= 8


def _steel(tile: Tile, problem: Gemm) -> bool:
    bm, bn, bk, wm, wn = tile
    item = ITEM_BYTES[problem.dtype]
    return (
        not (bm % (8 * wm) or bn % (8 * wn) or bk % 8)
        and bk * item // 16 <= 32 * wm * wn <= bm * bk
        and _loader(tile, problem, other_bytes=bm * (bk * item + 16))
    )


def _nax(tile: Tile, problem: Gemm) -> bool:
    bm, bn, bk, wm, wn = tile
    return not (bm % (16 * wm) or bn % (32 * wn) or bk % 32) and _loader(tile, problem)


def _loader(tile: Tile, problem: Gemm, other_bytes: int = 0) -> bool:
    """Whether a Metal threadgroup can decode a block of each B, and hold them."""
    lines, length = (tile.bn, tile.bk) if problem.weight else (tile.bk, tile.bn)
    decoded = len(problem.sides) * lines * (length * ITEM_BYTES[problem.dtype] + 16)
    return (
        length % 32 == 0
        and length // 8 <= 32 * tile.wm * tile.wn
        and decoded + other_bytes <= _METAL_THREADGROUP_BYTES
    )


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
        and 16 <= bm <= 256
        and bk >= 128
        and 2 * stage <= _HOPPER_STAGES_BYTES
    )
