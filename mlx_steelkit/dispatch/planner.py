"""Plans for a dense product: a pure function of the problem and the chip."""

from typing import NamedTuple

from mlx_steelkit.dispatch import tables
from mlx_steelkit.dispatch.chips import Chip
from mlx_steelkit.dispatch.plan import ITEM_BYTES, Gemm, Layer, Plan, Schedule, ceil_div
from mlx_steelkit.dispatch.tables import Row, lookup

# Kernels count rows, columns, K and tiles in int32, and step a little past the last one.
MAX_EXTENT = 2**31 - 2**24
# MLX hands CUDA kernels ten axes, and split-K's partials add one to a result's.
MAX_HOPPER_BATCH_AXES = 7


class Splitting(NamedTuple):
    """When a Metal loop splits K."""

    threadgroups_per_core: int  # enough to fill the chip
    min_depth: int  # of one part
    max_parts: int


GEMV_SPLITTING = Splitting(threadgroups_per_core=2, min_depth=2048, max_parts=64)
STEEL_SPLITTING = Splitting(threadgroups_per_core=16, min_depth=128, max_parts=32)
NAX_SPLITTING = Splitting(threadgroups_per_core=8, min_depth=512, max_parts=32)

_METAL: dict[Layer, tuple[tuple[Row, ...], tuple[Row, ...], Splitting]] = {
    "steel": (tables.STEEL, tables.STEEL_SPLIT_K, STEEL_SPLITTING),
    "nax": (tables.NAX, tables.NAX_SPLIT_K, NAX_SPLITTING),
}


def why_unsupported(problem: Gemm, chip: Chip) -> str | None:
    """None if some layer of `chip` takes the problem."""
    if problem.dtype not in ITEM_BYTES:
        return f"no kit kernel takes {problem.dtype}"
    if chip.is_hopper and not problem.half:
        return f"the hopper layer takes float16 and bfloat16, not {problem.dtype}"
    if chip.is_hopper and len(problem.batch) > MAX_HOPPER_BATCH_AXES:
        return f"the hopper layer takes at most {MAX_HOPPER_BATCH_AXES} batch axes"
    most_tiles = problem.matrices * problem.m * ceil_div(problem.n, 16)
    if max(problem.n, problem.k, most_tiles) > MAX_EXTENT:
        return f"{problem} has too many rows, columns or tiles to count in 32 bits"
    return None


def plans(problem: Gemm, chip: Chip, tuned: Schedule | None = None) -> list[Plan]:
    """The plans to try, best first: a tuned schedule, then the tables' choice for each layer."""
    from_tables = _from_tables(problem, chip)
    if tuned is None or tuned.layer not in layers(problem, chip):
        return from_tables
    others = [plan for plan in from_tables if plan.schedule != tuned]
    return [scheduled(problem, chip, tuned, "tuned on this chip"), *others]


def scheduled(problem: Gemm, chip: Chip, schedule: Schedule, reason: str) -> Plan:
    """A plan whose reason also owns up to any loss of precision."""
    if schedule.layer == "nax" and not problem.half:
        reason += "; float32 is multiplied as TF32, as MLX does unless MLX_ENABLE_TF32=0"
    return Plan(problem, chip, schedule, reason)


def why_no_layer(layer: Layer, chip: Chip | None) -> str | None:
    """None if `chip` can run the layer's kernels."""
    if layer == "hopper":
        return None if chip and chip.is_hopper else "needs an H100 or H200, and MLX's CUDA back end"
    if chip is None or chip.is_hopper:
        return "needs an Apple GPU"
    return chip.why_no_nax if layer == "nax" else None


def layers(problem: Gemm, chip: Chip) -> list[Layer]:
    """Those that take the problem, best first."""
    if why_unsupported(problem, chip):
        return []
    if chip.is_hopper:
        return ["hopper"]
    takes_nax = chip.why_no_nax is None and (problem.half or chip.tf32)
    return ["nax", "steel"] if takes_nax else ["steel"]


def _from_tables(problem: Gemm, chip: Chip) -> list[Plan]:
    if chip.is_hopper:
        return [_hopper(problem, chip)]
    if row := lookup(tables.METAL_GEMV, problem, chip):
        return [_plan(problem, chip, "steel", row, _parts(problem, chip, row, GEMV_SPLITTING))]
    return [_metal(problem, chip, layer) for layer in layers(problem, chip)]


def _plan(problem: Gemm, chip: Chip, layer: Layer, row: Row, parts: int) -> Plan:
    reason = row.reason + ("; K is split to fill the chip" if parts > 1 else "")
    return scheduled(problem, chip, Schedule(layer, row.loop, row.tile, parts), reason)


def _parts(problem: Gemm, chip: Chip, row: Row, splitting: Splitting) -> int:
    # With a shorter K, the partials would outweigh the operands.
    if problem.k < max(problem.rows, problem.n):
        return 1
    to_fill = chip.cores * splitting.threadgroups_per_core // problem.tiles(row.tile)
    return max(1, min(to_fill, problem.k // splitting.min_depth, splitting.max_parts))


def _metal(problem: Gemm, chip: Chip, layer: Layer) -> Plan:
    fused, split, splitting = _METAL[layer]
    fused_row, split_row = lookup(fused, problem, chip), lookup(split, problem, chip)
    assert fused_row and split_row, "every table ends in a row without conditions"
    parts = _parts(problem, chip, split_row, splitting)
    return _plan(problem, chip, layer, split_row if parts > 1 else fused_row, parts)


def _hopper(problem: Gemm, chip: Chip) -> Plan:
    if row := lookup(tables.HOPPER_GEMV, problem, chip):
        splitting = GEMV_SPLITTING._replace(min_depth=8192)
        return _plan(problem, chip, "hopper", row, _parts(problem, chip, row, splitting))
    choices = [
        (row, parts)
        for row in tables.HOPPER
        if row.matches(problem, chip)
        for parts in (1, min(chip.cores // problem.tiles(row.tile), problem.k // row.tile.bk))
        if parts > 0
    ]
    row, parts = min(choices, key=lambda choice: _hopper_cost(problem, chip, *choice))
    return _plan(problem, chip, "hopper", row, parts)


def _hopper_cost(problem: Gemm, chip: Chip, row: Row, parts: int) -> float:
    """Time, in operand elements loaded by one multiprocessor: some 40,000 to a microsecond."""
    tile = row.tile
    depth = ceil_div(ceil_div(problem.k, tile.bk), parts) * tile.bk
    per_tile = (tile.bm + tile.bn) * depth + 3 * tile.bm * tile.bn
    waves = ceil_div(problem.tiles(tile) * parts, chip.cores)
    second_launch = 300_000 + 0.1 * parts * problem.outputs if parts > 1 else 0
    return waves * per_tile + second_launch
