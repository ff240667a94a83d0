"""The `nax` layer's schedules for attention.

A row group of 16 rows is shared by `wn` simdgroups. Each table raises `wn` until a lane has at most
64 sums, as in MLX's kernels. `bk` is how many columns of the resident tile a lane holds at a time.
"""

from dataclasses import replace
from typing import NamedTuple

from mlx_steelkit.core.chips import Chip
from mlx_steelkit.core.quantized import Format
from mlx_steelkit.core.schedule import Schedule, Tile
from mlx_steelkit.families.attention.problem import Attention, Goal


class Row(NamedTuple):
    """The tile for dims up to these."""

    dim: int
    value_dim: int
    tile: Tile


TABLES: dict[Goal, tuple[Row, ...]] = {
    "result": (
        Row(64, 64, Tile(64, 32, 64, 4, 1)),
        Row(256, 128, Tile(64, 32, 32, 4, 1)),
        Row(256, 256, Tile(64, 32, 128, 4, 2)),
    ),
    "queries": (
        Row(64, 64, Tile(64, 32, 64, 4, 1)),
        Row(128, 256, Tile(64, 32, 32, 4, 1)),
        Row(256, 256, Tile(64, 64, 32, 4, 2)),
        Row(320, 256, Tile(32, 128, 32, 2, 4)),
    ),
    "keys": (
        Row(64, 64, Tile(64, 32, 32, 4, 1)),
        Row(128, 128, Tile(64, 64, 32, 4, 2)),
        Row(256, 256, Tile(32, 128, 32, 2, 4)),
        Row(320, 256, Tile(16, 256, 32, 1, 8)),
    ),
}

# So few would leave most of a simdgroup's 16 rows empty, and read K and V again for each head.
_MAX_DECODED_QUERIES = 8
_FLOAT32_BK = 32
_THREADGROUPS_PER_CORE = 4
_MIN_KEYS_PER_PART = 512


def choose(problem: Attention, chip: Chip) -> tuple[Schedule, str] | None:
    """A schedule and the reason for it. None if no loop of this layer takes the problem."""
    forward = problem.goal == "result"
    fitting = (
        row
        for row in TABLES[problem.goal]
        if problem.dim <= row.dim and problem.value_dim <= row.value_dim
    )
    row = next(fitting, None)
    if row is None or (forward and problem.queries <= _MAX_DECODED_QUERIES):
        return None

    tile, reason = row.tile, f"head dims up to {row.dim}/{row.value_dim}"
    if not problem.half:
        tile = tile._replace(bk=_FLOAT32_BK)
    if problem.is_quantized and tile.wn == 1 and problem.queries > tile.bm:
        tile = tile._replace(bm=2 * tile.bm, wm=2 * tile.wm)
        reason += f"; {tile.bm} queries share each decoded block"
    parts = _parts(problem, chip, tile) if forward else 1
    if parts > 1:
        reason += "; too few tiles to fill the chip, so the keys are split"
    return Schedule("nax", "flash", tile, parts), reason


def _parts(problem: Attention, chip: Chip, tile: Tile) -> int:
    room = _THREADGROUPS_PER_CORE * chip.cores // max(1, problem.tiles(tile.bm))
    keys_of_a_tile = min(problem.visible_keys, tile.bm + sum(problem.reach))
    return max(1, min(room, keys_of_a_tile // _MIN_KEYS_PER_PART))


def least_keys(tile: Tile, grouped: bool) -> int:
    return _MIN_KEYS_PER_PART


def examples(chip: Chip) -> list[tuple[Attention, Schedule]]:
    """A small problem for each row of the tables, and for each way that `choose` alters one."""
    base = Attention("scaled_dot_product_attention", 1, 2, 1, 75, 150, 64, 64, "bfloat16", 0.125)
    base = replace(base, causal=True)
    problems = [
        replace(base, goal=goal, dim=row.dim, value_dim=row.value_dim)
        for goal, rows in TABLES.items()
        for row in rows
    ]
    four_bits = Format("affine", 4, 64)
    problems += [
        replace(base, key_format=four_bits, value_format=four_bits),
        replace(base, queries=16, keys=2 * _MIN_KEYS_PER_PART),
    ]
    if chip.tf32:
        problems.append(replace(base, dtype="float32"))
    return [(problem, choice[0]) for problem in problems if (choice := choose(problem, chip))]
