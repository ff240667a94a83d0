"""The `steel` layer's schedules for attention.

A team of `wn` simdgroups owns 8 rows, and is as narrow as a lane's registers allow. A block has as
many lines as fit a modest share of threadgroup memory. `bk` is how many columns a step takes.
"""

from dataclasses import replace

from mlx_steelkit.attention.problem import Attention
from mlx_steelkit.dispatch.chips import Chip
from mlx_steelkit.dispatch.plan import Schedule, Tile
from mlx_steelkit.dispatch.problem import ITEM_BYTES, Format, ceil_div

_STRIP = 8  # rows, as in attn/team.h
_STEP = 32
_MAX_SIMDGROUPS = 8
# For a lane's kept rows and sums. MLX's kernel holds as many, in float32 at a head dim of 256.
_REGISTERS = 64
# So that several threadgroups share a core, and one's loads overlap another's products.
_PREFERRED_BYTES = 18 * 1024
_MAX_BYTES = 32 * 1024

_MAX_DECODED_QUERIES = 8
_SIMDGROUPS_PER_CORE = 32
_MIN_KEYS_PER_PART = 128
_KEYS_PER_ROW_OF_A_PART = 16  # keeps the partial results small beside K and V


def choose(problem: Attention, chip: Chip) -> tuple[Schedule, str] | None:
    """A schedule and the reason for it. None if no loop of this layer takes the problem."""
    wn = next((wn for wn in (1, 2, 4, 8) if registers(problem, wn) <= _REGISTERS), None)
    if wn is None:
        return None
    forward = problem.goal == "result"
    decodes = forward and _groups_heads(problem)
    teams = min(4, _MAX_SIMDGROUPS // wn)
    strips = teams
    if decodes:
        wanted = ceil_div(problem.queries * problem.group, _STRIP)
        strips = min(1 << (wanted - 1).bit_length(), _MAX_SIMDGROUPS // wn)
        teams = max(strips, 4 // wn)
    elif problem.is_quantized and problem.queries > _STRIP * teams:
        strips = teams = _MAX_SIMDGROUPS // wn  # more rows share each decoded block

    tile = _with_block(problem, Tile(_STRIP * strips, 0, _STEP, teams, wn))
    if tile is None:
        return None
    reason = "a group's heads share a tile" if decodes else "the longest block that fits"
    if wn > 1:
        reason += f"; {wn} simdgroups share a head's columns"
    parts = _parts(problem, chip, tile, decodes) if forward else 1
    if parts > 1:
        reason += "; keys are split to fill the chip"
    return Schedule("steel", "decode" if decodes else "flash", tile, parts), reason


def _groups_heads(problem: Attention) -> bool:
    return problem.queries <= _MAX_DECODED_QUERIES or max(problem.dim, problem.value_dim) > 256


def registers(problem: Attention, wn: int) -> int:
    """The 32-bit words of a lane's kept rows and sums."""
    dim, value_dim = problem.dim, problem.value_dim
    kept, summed = {
        "result": ((dim, problem.extra_dim), (value_dim,)),
        "queries": ((dim, value_dim), (dim,)),
        "keys": ((dim, value_dim), (dim, value_dim)),
    }[problem.goal]

    def fragments(dims: tuple[int, ...]) -> int:
        return sum(ceil_div(each, 8 * wn) for each in dims)

    return fragments(kept) * ITEM_BYTES[problem.dtype] // 2 + fragments(summed) * 2


def threadgroup_bytes(problem: Attention, tile: Tile) -> int:
    """Of the staged blocks, and of the scores that a team's members exchange."""

    def panel(dim: int) -> int:
        return tile.bn * (dim * ITEM_BYTES[problem.dtype] + 16) if dim else 0

    scores = 4 * tile.bm * tile.bn * tile.wn if tile.wn > 1 else 0
    if problem.goal != "result":
        return panel(problem.dim) + panel(problem.value_dim) + 2 * scores
    return max(panel(problem.dim) + panel(problem.extra_dim), panel(problem.value_dim), scores)


def _with_block(problem: Attention, tile: Tile) -> Tile | None:
    """Each team gets up to 32 lines of a block, or 16 where it holds two matrices of scores."""
    ways = _STRIP * tile.wm // tile.bm
    longest = min(64, ways * (32 if problem.goal == "result" else 16))
    tiles = [tile._replace(bn=bn) for bn in (64, 32, 16, 8) if 8 * ways <= bn <= longest]
    for limit in (_PREFERRED_BYTES, _MAX_BYTES):
        for each in tiles:
            if threadgroup_bytes(problem, each) <= limit:
                return each
    return None


def _parts(problem: Attention, chip: Chip, tile: Tile, grouped: bool) -> int:
    simdgroups = max(1, problem.tiles(tile.bm, grouped)) * tile.wm * tile.wn
    rows = min(tile.bm, problem.queries * (problem.group if grouped else 1))
    keys_of_a_tile = min(problem.visible_keys, tile.bm + sum(problem.reach))
    shortest = max(_MIN_KEYS_PER_PART, _KEYS_PER_ROW_OF_A_PART * rows)
    return max(1, min(_SIMDGROUPS_PER_CORE * chip.cores // simdgroups, keys_of_a_tile // shortest))


def examples(chip: Chip) -> list[tuple[Attention, Schedule]]:
    """Small ragged problems that reach each kind of tile."""
    base = Attention("scaled_dot_product_attention", 1, 2, 1, 43, 75, 64, 64, "bfloat16", 0.125)
    base = replace(base, causal=True)
    four_bits = Format("affine", 4, 64)
    problems = [
        base,
        replace(base, key_format=four_bits, value_format=four_bits),
        replace(base, queries=1, keys=300),
    ]
    return [(problem, choice[0]) for problem in problems if (choice := choose(problem, chip))]
