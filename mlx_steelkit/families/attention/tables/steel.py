"""The `steel` layer's schedules for attention.

A row group of 8 rows is shared by `wn` simdgroups, each with a slice of the head dim, and `wn` is
as small as a lane's registers allow. They take `bk` columns in a step. Tiles of up to four rows use
no matrices: there, a group of `bk` lanes shares a key.
"""

from dataclasses import replace

from mlx_steelkit.core.chips import Chip
from mlx_steelkit.core.operands import ITEM_BYTES, ceil_div, power_of_two_from
from mlx_steelkit.core.quantized import Format
from mlx_steelkit.core.schedule import Schedule, Tile
from mlx_steelkit.families.attention.problem import Attention, Goal

_ROW_GROUP = 8  # as in attn/partition.h
_DIM_SLICES = (1, 2, 4, 8)
_SIMDGROUPS, _MAX_SIMDGROUPS = 4, 8
_MAX_BYTES = 32 * 1024
# The words that a lane holds from block to block, so that 128 registers leave room to work.
_MAX_SUMS = 32
_MAX_DECODING_WORDS = 32

_MAX_DECODED_QUERIES = 8
_MAX_FLASH_DIM = 256
# Up to here K and V stay in the cache, and reading them for each row buys more threadgroups.
_SHORT_KEYS = 1024
# Rows that would fill a matrix gain from it sooner: once a head's K has this many elements.
_SHORT_ELEMENTS = 2**16
# On a short cache, more parts would cost more to start and to merge than they save.
_MAX_SHORT_PARTS = 4

_SIMDGROUPS_PER_CORE = 64


def choose(problem: Attention, chip: Chip) -> tuple[Schedule, str] | None:
    """A schedule and the reason for it. None if no loop of this layer takes the problem."""
    forward = problem.goal == "result"
    is_wide = max(problem.dim, problem.value_dim) > _MAX_FLASH_DIM
    grouped = forward and (problem.queries <= _MAX_DECODED_QUERIES or is_wide)
    tile = _vector_tile(problem, chip) if grouped else None
    tile = tile or (_decode_tile if grouped else _flash_tile)(problem)
    if tile is None:
        return None

    parts = _parts(problem, chip, tile, grouped) if forward else 1
    reasons = {
        "the longest block that fits": not grouped,
        "a group's heads share a tile": grouped and tile.bm > 1,
        "too little work for matrices": tile.bm < _ROW_GROUP,
        f"{tile.wn} simdgroups share a head's columns": tile.wn > 1,
        "keys are split to fill the chip": parts > 1,
    }
    reason = "; ".join(text for text, applies in reasons.items() if applies)
    return Schedule("steel", "decode" if grouped else "flash", tile, parts), reason


def _vector_tile(problem: Attention, chip: Chip) -> Tile | None:
    """A lane takes a run of 8 columns from each of a few keys, or of 16 from a very wide head."""
    dims = (problem.dim, problem.extra_dim, problem.value_dim)
    lanes = min(32, max(8, power_of_two_from(ceil_div(max(dims), 8))))
    if any(dim > 8 * lanes and (dim % 16 or dim > 16 * lanes) for dim in dims):
        return None
    rows = power_of_two_from(max(1, problem.queries * problem.group))
    short = _SHORT_KEYS if rows < _ROW_GROUP else _SHORT_ELEMENTS // (8 * lanes) - 1
    if problem.tiles(1, True) <= 2 * chip.cores and _keys_of_a_tile(problem, 1) <= short:
        rows = 1
    # Short runs of 16-bit numbers leave registers for four keys, or four rows with no key range.
    is_light = problem.half and max(dims) <= 8 * lanes and not problem.extra_dim
    if rows > (4 if is_light and not problem.ranged else 2):
        return None
    keys = 4 if is_light and rows <= 2 else 2
    simdgroups = _MAX_SIMDGROUPS if rows <= 2 else _SIMDGROUPS
    return Tile(rows, 32 * simdgroups // lanes * keys, lanes, simdgroups, 1)


def _decode_tile(problem: Attention) -> Tile:
    """A key slice has 8 keys of a block. Its lanes hold those, their values and the sums."""
    fetched = problem.dim + problem.extra_dim + problem.value_dim
    words = (fetched * ITEM_BYTES[problem.dtype] // 4 + problem.value_dim) // 4
    wn = next((wn for wn in _DIM_SLICES if words <= _MAX_DECODING_WORDS * wn), _DIM_SLICES[-1])
    wanted = ceil_div(problem.queries * problem.group, _ROW_GROUP)
    row_groups = min(power_of_two_from(wanted), _MAX_SIMDGROUPS // wn)
    wm = max(row_groups, _SIMDGROUPS // wn)
    return Tile(
        _ROW_GROUP * row_groups,
        _ROW_GROUP * wm // row_groups,
        64 if row_groups == 1 else 32,
        wm,
        wn,
    )


def _flash_tile(problem: Attention) -> Tile | None:
    summed = {
        "result": problem.value_dim,
        "queries": problem.dim,
        "keys": problem.dim + problem.value_dim,
    }[problem.goal]
    sums = ceil_div(max(summed, problem.dim), 4)
    # dK and dV need more probabilities and row stats. Float32 operands take twice the room.
    budget = _MAX_SUMS // (2 if problem.goal == "keys" else 1)
    if not problem.half:
        budget = _MAX_SUMS // (2 if problem.goal == "result" else 4)
    wn = next((wn for wn in _DIM_SLICES if sums <= budget * wn), _DIM_SLICES[-1])
    most = _MAX_SIMDGROUPS // wn
    if problem.is_quantized and problem.queries > _ROW_GROUP * _SIMDGROUPS:
        row_groups = most  # more rows share each decoded block
    else:
        row_groups = min(_SIMDGROUPS, most)

    # The registers that the sums leave go to scores.
    longest = 32 if 2 * sums <= budget * wn else 16
    longest = longest if problem.half or problem.goal == "result" else 8
    # Shorter steps leave registers for a ragged batch's tables.
    step = (
        32 if problem.goal == "result" and not (problem.is_ragged and sums == budget * wn) else 16
    )
    tiles = (
        Tile(_ROW_GROUP * row_groups, bn, step, row_groups, wn)
        for bn in (32, 16, 8)
        if bn <= longest
    )
    return next((tile for tile in tiles if _bytes(problem, tile) <= _MAX_BYTES), None)


def _bytes(problem: Attention, tile: Tile) -> int:
    """Of the staged blocks, and of the scores that the dim slices exchange."""

    def block(dim: int) -> int:
        return tile.bn * (dim * ITEM_BYTES[problem.dtype] + 16) if dim else 0

    scores = 4 * tile.bm * tile.bn * tile.wn if tile.wn > 1 else 0
    if problem.goal != "result":
        row_stats = 16 * tile.bn
        return block(problem.dim) + block(problem.value_dim) + row_stats + scores
    return max(block(problem.dim) + block(problem.extra_dim), block(problem.value_dim), scores)


def _keys_of_a_tile(problem: Attention, rows: int) -> int:
    return min(problem.visible_keys, rows + sum(problem.reach))


def least_keys(tile: Tile, grouped: bool) -> int:
    """Shorter parts would spend more on starting and merging than on their keys."""
    if not grouped:
        return 16 * tile.bm
    return max(2 * tile.bn, 64 if tile.bm < _ROW_GROUP else 4 * tile.bm)


def _parts(problem: Attention, chip: Chip, tile: Tile, grouped: bool) -> int:
    simdgroups = max(1, problem.tiles(tile.bm, grouped)) * tile.wm * tile.wn
    to_fill = _SIMDGROUPS_PER_CORE * chip.cores // simdgroups
    to_fill = max(to_fill, 2 * problem.is_uneven) if grouped else to_fill // 2
    keys = _keys_of_a_tile(problem, tile.bm)
    worthwhile = keys // least_keys(tile, grouped)
    if tile.bm == 1 and keys <= _SHORT_KEYS:
        worthwhile = min(worthwhile, _MAX_SHORT_PARTS)
    # A power of two shares the usual lengths out evenly.
    return 1 << max(1, min(to_fill, worthwhile)).bit_length() - 1


def examples(chip: Chip) -> list[tuple[Attention, Schedule]]:
    """A small ragged problem for each way to share out the dim, the rows and the keys."""
    base = Attention("scaled_dot_product_attention", 1, 2, 1, 43, 75, 64, 64, "bfloat16", 0.125)
    base = replace(base, causal=True)
    four, eight = Format("affine", 4, 64), Format("affine", 8, 32)

    def sized(dim: int, dtype: str = "bfloat16", goal: Goal = "result") -> Attention:
        return replace(base, dim=dim, value_dim=dim, dtype=dtype, goal=goal)

    problems = [
        base,
        replace(sized(192, "float16"), value_dim=128, mask="bool", sinks=True),
        replace(sized(256, "float32"), softcap=30.0, has_lse=True),
        replace(base, key_format=four, value_format=four),
        replace(sized(128), heads=1, queries=1, keys=265),
        replace(sized(256), queries=1, key_format=four, value_format=eight),
        replace(sized(128), heads=16, queries=6, key_format=four, value_format=four),
        replace(sized(128), heads=3, queries=1, keys=_SHORT_KEYS + 9),
        replace(sized(128), heads=7, queries=1, keys=_SHORT_KEYS + 9),
        replace(base, heads=16, queries=7),
        replace(sized(512), heads=96, queries=1, extra_dim=64),
        replace(sized(512, "float32"), heads=4, queries=1, extra_dim=64),
        sized(128, goal="queries"),
        sized(256, goal="queries"),
        sized(256, "float32", "queries"),
        sized(64, goal="keys"),
        sized(128, goal="keys"),
        sized(256, goal="keys"),
        replace(sized(320, "float32", "keys"), value_dim=256),
    ]
    return [(problem, choice[0]) for problem in problems if (choice := choose(problem, chip))]
