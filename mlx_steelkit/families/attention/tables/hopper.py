"""The `hopper` layer's schedules for attention. Shared memory and registers set the tiles."""

from dataclasses import replace

from mlx_steelkit.core.chips import Chip
from mlx_steelkit.core.operands import ceil_div
from mlx_steelkit.core.quantized import Format
from mlx_steelkit.core.schedule import Schedule, Tile
from mlx_steelkit.families.attention.problem import Attention

_SWIZZLE_WIDTH = 64  # columns, as in hopper/attn/shared_tile.h
_BLOCK_BYTES = 226 * 1024
# Float32 values that a consumer thread can hold, beside its addresses and its softmax.
_REGISTERS = 192
# Tiles are dealt out in advance, so a core needs several if their lengths are to even out.
_UNEVEN_ROUNDS = 4
_WIDEST = "the widest block that fits"
_PACKED = Tile(8, 256, _SWIZZLE_WIDTH, 1, 8)


def choose(problem: Attention, chip: Chip) -> tuple[Schedule, str] | None:
    """A schedule and the reason for it. None if no loop of this layer takes the problem."""
    if not problem.half:
        return None
    if problem.goal != "result":
        found = _backward_tile(problem)
        return found and (Schedule("hopper", "flash", found), _WIDEST)
    is_wide = max(problem.dim, problem.value_dim) > 256
    if problem.queries > 64 and not is_wide:
        return Schedule("hopper", "flash", _forward_tile(problem, 128)), _WIDEST
    tile = _PACKED if _can_keep_packed(problem) else _forward_tile(problem, 64)
    to_fill = chip.cores // max(1, problem.tiles(tile.bm, grouped=True))
    if problem.is_uneven:
        to_fill = max(
            2, _UNEVEN_ROUNDS * chip.cores // max(1, problem.tiles(tile.bm, grouped=True))
        )
    parts = max(1, min(to_fill, problem.visible_keys // least_keys(tile, True)))
    reason = "a group's heads share a tile" + "; keys are split to fill the chip" * (parts > 1)
    return Schedule("hopper", "decode", tile, parts), reason


def least_keys(tile: Tile, grouped: bool) -> int:
    """Shorter parts would spend more on starting and merging than on their keys."""
    return tile.bn if keeps_packed(tile) else 4 * tile.bn


def keeps_packed(tile: Tile) -> bool:
    """Whether the tile is for hopper/attn/decode.h."""
    return tile.bm == _PACKED.bm


def _can_keep_packed(problem: Attention) -> bool:
    formats = (problem.key_format, problem.value_format)
    return (
        all(each and each.is_affine and each.bits == 4 for each in formats)
        and problem.queries * problem.group <= _PACKED.bm
        and {problem.dim, problem.value_dim} <= {64, 128}
        and not (problem.is_ragged or problem.blocks or problem.extra_dim)
    )


def producer_warps(problem: Attention, tile: Tile) -> int:
    """In each of the two producers. A lone consumer leaves registers for more to decode."""
    if not problem.is_quantized or tile.wm * tile.wn > 4:
        return 2
    # One wgmma's sums must fit in the registers that a thread starts with.
    return 8 if problem.value_dim <= 128 else 4


def _padded(dim: int, shares: int = 1) -> int:
    return ceil_div(dim, _SWIZZLE_WIDTH * shares) * _SWIZZLE_WIDTH * shares


def _forward_tile(problem: Attention, bm: int) -> Tile:
    wn = ceil_div(problem.value_dim, 256)
    width, value_width = (
        _padded(problem.dim) + _padded(problem.extra_dim),
        _padded(problem.value_dim, wn),
    )
    bn = next(
        bn
        for bn in (128, 64, 32)
        if 2 * bm * width + 4 * bn * (width + value_width) <= _BLOCK_BYTES
        and value_width // wn // 2 + 3 * bn // 4 <= _REGISTERS
    )
    return Tile(bm, bn, _SWIZZLE_WIDTH, bm // 16, wn)


def _backward_tile(problem: Attention) -> Tile | None:
    """Two warpgroups have 64 rows each, or else share the columns of the same 64."""
    dims = (problem.dim, problem.value_dim)
    summed = dims if problem.goal == "keys" else dims[:1]
    resident = sum(map(_padded, dims))
    # Wider blocks pay only with a softcap, and would spill beside dK and dV or a mask's addresses.
    is_wider = problem.softcap and problem.goal == "queries" and not problem.mask
    widths = (128, 64, 32) if is_wider else (64, 32)
    fitting = (
        Tile(128 // wn, bn, _SWIZZLE_WIDTH, 8 // wn, wn)
        for wn in (1, 2)
        for bn in widths
        if 256 // wn * resident + 4 * bn * (sum(_padded(dim, wn) for dim in dims) + 8)
        <= _BLOCK_BYTES
        and sum(_padded(dim, wn) for dim in summed) // wn // 2 + bn <= _REGISTERS
        and _padded(problem.dim) <= 256 * wn
    )
    return next(fitting, None)


def examples(chip: Chip) -> list[tuple[Attention, Schedule]]:
    """Ragged problems that reach each kind of tile."""
    base = Attention("scaled_dot_product_attention", 2, 4, 2, 131, 1100, 128, 128, "bfloat16")
    four, eight = Format("affine", 4, 64), Format("affine", 8, 64)
    wide = replace(base, dim=256, value_dim=256)
    problems = [
        replace(base, causal=True),
        replace(base, dim=72, value_dim=40, dtype="float16", mask="bool", sinks=True),
        replace(base, dim=64, value_dim=64, mask="bfloat16"),
        replace(wide, softcap=30.0, has_lse=True),
        replace(base, key_format=eight, value_format=eight),
        replace(base, queries=1, key_format=four, value_format=four),
        replace(base, queries=3, dim=64, value_dim=64, key_format=four, value_format=four),
        replace(base, queries=1, key_format=eight, value_format=eight),
        replace(base, queries=3, dim=512, value_dim=512, extra_dim=64),
        *(replace(each, goal=goal) for each in (base, wide) for goal in ("queries", "keys")),
        replace(base, softcap=30.0, goal="queries"),
    ]
    return [(each, choice[0]) for each in problems if (choice := choose(each, chip))]
