"""The `steel` layer's schedules for attention.

A team of `wn` simdgroups owns 8 rows, and is as narrow as a lane's registers allow. A block is as
long as fits a modest share of threadgroup memory, and `bk` columns make a step. Tiles of one or two
rows use no matrices: there, `bk` is how many lanes share a key.
"""

from dataclasses import replace

from mlx_steelkit.attention.problem import Attention, Goal
from mlx_steelkit.dispatch.chips import Chip
from mlx_steelkit.dispatch.plan import Schedule, Tile
from mlx_steelkit.dispatch.problem import ITEM_BYTES, Format, ceil_div, power_of_two_from

_STRIP = 8  # rows, as in attn/team.h
_STEP = 32
_SIMDGROUPS, _MAX_SIMDGROUPS = 4, 8
# For a lane's kept rows and sums. MLX's kernel holds as many, in float32 at a head dim of 256.
_REGISTERS = 64
# Of threadgroup memory, so that several threadgroups share a core and hide each other's loads.
_BYTES_PER_SIMDGROUP = 2304
_MAX_BYTES = 32 * 1024

_MAX_DECODED_QUERIES = 8
_MAX_FLASH_DIM = 256
# From three rows on, summing each score across lanes costs about as much as a fragment's idle rows.
_MAX_VECTOR_ROWS = 2

_SIMDGROUPS_PER_CORE = 32
_MIN_KEYS_PER_PART = 256
_KEYS_PER_ROW_OF_A_PART = 16  # keeps the partial results small beside K and V


def choose(problem: Attention, chip: Chip) -> tuple[Schedule, str] | None:
    """A schedule and the reason for it. None if no loop of this layer takes the problem."""
    forward = problem.goal == "result"
    is_wide = max(problem.dim, problem.value_dim) > _MAX_FLASH_DIM
    grouped = forward and (problem.queries <= _MAX_DECODED_QUERIES or is_wide)
    tile = (_vector_tile(problem) or _decode_tile(problem)) if grouped else _flash_tile(problem)
    if tile is None:
        return None

    parts = _parts(problem, chip, tile, grouped) if forward else 1
    reasons = {
        "the longest block that fits": not grouped,
        "a group's heads share a tile": grouped,
        "too few rows for matrices": tile.bm < _STRIP,
        f"{tile.wn} simdgroups share a head's columns": tile.wn > 1,
        "keys are split to fill the chip": parts > 1,
    }
    reason = "; ".join(text for text, applies in reasons.items() if applies)
    return Schedule("steel", "decode" if grouped else "flash", tile, parts), reason


def _vector_tile(problem: Attention) -> Tile | None:
    """A lane takes one run of 8 or 16 columns from each of a few keys, as in attn/burst.h."""
    rows = max(1, problem.queries * problem.group)
    if rows > _MAX_VECTOR_ROWS:
        return None
    dims = (problem.dim, problem.extra_dim, problem.value_dim)
    runs = max(dim // 8 if dim % 16 else dim // 16 for dim in dims)
    crew = next((lanes for lanes in (8, 16, 32) if lanes >= runs), None)
    if crew is None:
        return None
    keys = (4 if problem.half else 2) // rows
    return Tile(rows, 32 * _SIMDGROUPS // crew * keys, crew, _SIMDGROUPS, 1)


def _decode_tile(problem: Attention) -> Tile | None:
    wn = next((wn for wn in (1, 2, 4, 8) if _registers(problem, wn) <= _REGISTERS), None)
    if wn is None:
        return None
    wanted = ceil_div(problem.queries * problem.group, _STRIP)
    strips = min(power_of_two_from(wanted), _MAX_SIMDGROUPS // wn)
    teams = max(strips, _SIMDGROUPS // wn)
    return Tile(_STRIP * strips, 8 * teams // strips, 64, teams, wn)


def _flash_tile(problem: Attention) -> Tile | None:
    wn = next((wn for wn in (1, 2, 4, 8) if _registers(problem, wn) <= _REGISTERS), None)
    if wn is None:
        return None
    most = _MAX_SIMDGROUPS // wn
    if problem.is_quantized and problem.queries > _STRIP * _SIMDGROUPS:
        strips = most  # more rows share each decoded block
    else:
        strips = min(_SIMDGROUPS, most)
    teams, ways = strips, 1

    # A team takes up to 32 lines of a block, or 16 where it holds two matrices of scores.
    longest = 32 if problem.goal == "result" else 16
    fitting = [
        tile
        for bn in (64, 32, 16, 8)
        if 8 * ways <= bn <= longest
        and _bytes(problem, tile := Tile(_STRIP * strips, bn, _STEP, teams, wn)) <= _MAX_BYTES
    ]
    modest = (
        tile
        for tile in fitting
        if tile.bn <= 16 or _bytes(problem, tile) <= _BYTES_PER_SIMDGROUP * teams * wn
    )
    return next(modest, fitting[-1] if fitting else None)


def _registers(problem: Attention, wn: int) -> int:
    """The 32-bit words of a lane's kept rows and sums."""
    dim, value_dim = problem.dim, problem.value_dim
    kept, summed = {
        "result": ((dim, problem.extra_dim), (value_dim,)),
        "queries": ((dim, value_dim), (dim,)),
        "keys": ((dim, value_dim), (dim, value_dim)),
    }[problem.goal]

    def elements(dims: tuple[int, ...]) -> int:
        return sum(2 * ceil_div(each, 8 * wn) for each in dims)

    return elements(kept) * ITEM_BYTES[problem.dtype] // 4 + elements(summed)


def _bytes(problem: Attention, tile: Tile) -> int:
    """Of the staged blocks, and of the scores that a team's members exchange."""

    def panel(dim: int) -> int:
        return tile.bn * (dim * ITEM_BYTES[problem.dtype] + 16) if dim else 0

    scores = 4 * tile.bm * tile.bn * tile.wn if tile.wn > 1 else 0
    if problem.goal != "result":
        statistics = 16 * tile.bn
        return panel(problem.dim) + panel(problem.value_dim) + statistics + 2 * scores
    return max(panel(problem.dim) + panel(problem.extra_dim), panel(problem.value_dim), scores)


def _parts(problem: Attention, chip: Chip, tile: Tile, grouped: bool) -> int:
    simdgroups = max(1, problem.tiles(tile.bm, grouped)) * tile.wm * tile.wn
    keys_of_a_tile = min(problem.visible_keys, tile.bm + sum(problem.reach))
    shortest = max(_MIN_KEYS_PER_PART, _KEYS_PER_ROW_OF_A_PART * tile.bm)
    return max(1, min(_SIMDGROUPS_PER_CORE * chip.cores // simdgroups, keys_of_a_tile // shortest))


def examples(chip: Chip) -> list[tuple[Attention, Schedule]]:
    """A small ragged problem for each width of team, and each way to share out rows and keys."""
    base = Attention("scaled_dot_product_attention", 1, 2, 1, 43, 75, 64, 64, "bfloat16", 0.125)
    base = replace(base, causal=True)
    four, eight = Format("affine", 4, 64), Format("affine", 8, 32)

    def sized(dim: int, dtype: str = "bfloat16", goal: Goal = "result") -> Attention:
        return replace(base, dim=dim, value_dim=dim, dtype=dtype, goal=goal)

    problems = [
        base,
        replace(sized(192, "float16"), value_dim=128, mask="bool", sinks=True),
        replace(sized(256, "float32"), softcap=30.0, statistics=True),
        replace(base, key_format=four, value_format=four),
        replace(sized(128), heads=1, queries=1, keys=2 * _MIN_KEYS_PER_PART + 9),
        replace(sized(256), queries=1, key_format=four, value_format=eight),
        replace(sized(128), heads=4, queries=1, key_format=four, value_format=four),
        replace(base, queries=7),
        replace(sized(512), heads=16, queries=1, extra_dim=64),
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
