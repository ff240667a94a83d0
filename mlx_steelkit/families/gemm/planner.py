"""Plans for a product: a pure function of the problem and the chip."""

import math
from typing import NamedTuple

from mlx_steelkit.core.chips import Chip
from mlx_steelkit.core.layers import MAX_EXTENT, METAL_BUFFERS, layers_by_precision, why_not_dtype
from mlx_steelkit.core.operands import ITEM_BYTES, ceil_div
from mlx_steelkit.core.quantized import Format
from mlx_steelkit.core.schedule import Layer, Loop, Schedule
from mlx_steelkit.families.gemm import reduction, tables
from mlx_steelkit.families.gemm.problem import Gemm, Masking
from mlx_steelkit.families.gemm.tables import DENSE_LOOPS, QUANTIZED_LOOPS, Row
from mlx_steelkit.runtime.plan import Plan, scheduled

# MLX hands CUDA kernels ten axes, and split-K's partials add one to a result's.
MAX_HOPPER_BATCH_AXES = 7
_MAX_TENSOR_STRIDE = 65535  # as in nax/tile_loop.h
# Float32 sums for each thread that a table's tile may hold.
_ACCUMULATORS: dict[Layer, int] = {"steel": 32, "nax": 32, "hopper": 128}


class Splitting(NamedTuple):
    """When a Metal loop splits K."""

    threadgroups_per_core: int  # enough to fill the chip
    min_depth: int  # of one part
    max_parts: int


FEW_PARTS = 15  # that one thread of the reducer adds up alone
GEMV_SPLITTING = Splitting(threadgroups_per_core=2, min_depth=2048, max_parts=64)
STEEL_SPLITTING = Splitting(threadgroups_per_core=16, min_depth=128, max_parts=32)
NAX_SPLITTING = Splitting(threadgroups_per_core=8, min_depth=512, max_parts=32)

_METAL: dict[Layer, tuple[tuple[Row, ...], tuple[Row, ...], Splitting]] = {
    "steel": (tables.STEEL, tables.STEEL_SPLIT_K, STEEL_SPLITTING),
    "nax": (tables.NAX, tables.NAX_SPLIT_K, NAX_SPLITTING),
}


def why_unsupported(problem: Gemm, chip: Chip) -> str | None:
    """None if some layer of `chip` takes the problem."""
    if obstacle := why_not_dtype(problem.dtype, chip):
        return obstacle
    if problem.result_dtype not in ITEM_BYTES:
        return f"no kit kernel writes {problem.result_dtype}"
    if chip.is_hopper and max(len(problem.batch), problem.batch_axes) > MAX_HOPPER_BATCH_AXES:
        return f"the hopper layer takes at most {MAX_HOPPER_BATCH_AXES} batch axes"
    if not chip.is_hopper and _least_buffers(problem) > METAL_BUFFERS:
        return f"its arrays need {_least_buffers(problem)} buffers, and Metal binds {METAL_BUFFERS}"
    most_tiles = problem.matrices * problem.m * ceil_div(problem.n, 16)
    choices = (math.prod(shape[:-2]) for shape, _ in problem.operands().values())
    if max(problem.n, problem.k, most_tiles, *choices) > MAX_EXTENT:
        return f"{problem} has too many rows, columns or tiles to count in 32 bits"
    return None


def _least_buffers(problem: Gemm) -> int:
    """A and B bring a shape, strides and a rank. A program's inputs can do without strides."""
    roles = problem.operands()
    strided = [
        role
        for role in roles
        if role not in (*problem.input_roles, "norm") and not role.endswith("_left")
    ]
    shapes = 4 + len(roles.keys() & {"lhs", "segments"})
    outputs = 1 + problem.reduces
    # Sorted indices arrive as a table, with no strides.
    return len(roles) + len(strided) + shapes + problem.scaled - bool(problem.sorting) + outputs


def takes(problem: Gemm, chip: Chip, schedule: Schedule) -> bool:
    has_layer = schedule.layer in layers(problem, chip)
    return has_layer and has_loop(chip, schedule.loop) and suits(problem, schedule)


def has_loop(chip: Chip, loop: Loop) -> bool:
    """Given its layer. Scale planes came with Metal 4.1."""
    return loop != "block_scaled" or chip.macos >= (27, 0)


def line_step(format: Format, schedule: Schedule) -> int:
    """What a stored line's length must be a multiple of. A packed tensor's fill 128 bytes."""
    if schedule.loop == "block_scaled":
        return math.lcm(format.group, 8 * 128 // format.bits, schedule.tile.bk)
    return format.group


def layers(problem: Gemm, chip: Chip) -> list[Layer]:
    """Those that take the problem, best first."""
    return [] if why_unsupported(problem, chip) else layers_by_precision(problem.dtype, chip)


def suits(problem: Gemm, schedule: Schedule) -> bool:
    """Whether the problem's wiring can run on this schedule at all."""
    tile, wiring = schedule.tile, problem.wiring
    if schedule.parts > 1 and (wiring or problem.gated):
        return False
    if problem.reduces and (schedule.parts > 1 or schedule[:2] not in reduction.LOOPS):
        return False
    if problem.norm and not takes_prologue(problem, schedule):
        return False
    if schedule[:2] == ("steel", "fragments"):
        # A lane's run of bk / 4 codes has one scale.
        in_group = problem.format is None or tile.bk <= 4 * problem.format.group
        return problem.weight and in_group and problem.k % tile.bk == 0
    if schedule[:2] in (("nax", "thin"), ("hopper", "fragments")):
        return problem.weight and problem.format is None
    if schedule.loop == "streaming":
        # Other groups would spill.
        is_bare = problem.weight and not (wiring or problem.gated)
        return schedule.layer == "hopper" and problem.format == ("affine", 4, 64) and is_bare
    if schedule.loop == "block_scaled":
        return (
            problem.format is not None
            and problem.format.mode in ("mxfp4", "mxfp8")
            and (problem.dtype, problem.weight) == ("float16", True)
            and problem.k % line_step(problem.format, schedule) == 0
            and problem.k <= _MAX_TENSOR_STRIDE
        )
    if problem.format:
        is_wide = tile.bm <= tile.bn or schedule.layer == "hopper"
        return schedule.loop in QUANTIZED_LOOPS[schedule.layer] and (
            schedule.loop != "gemv" or (problem.weight and is_wide)
        )
    if schedule.loop not in DENSE_LOOPS[schedule.layer]:
        return False
    if problem.gated and schedule.loop == "gemv" and tile.bm > tile.bn:
        return False
    if schedule.layer == "hopper" and schedule.loop != "gemv" and not _has_width(problem, tile.bn):
        return False
    if isinstance(wiring, Masking):
        rows, cols = wiring.out or wiring.lhs, wiring.out or wiring.rhs
        return not (rows and wiring.block % tile.bm) and not (cols and wiring.block % tile.bn)
    return True


def _has_width(problem: Gemm, bn: int) -> bool:
    """In Hopper's dense pipeline. A B that lies along N, and a reduction, go by 64 columns."""
    goes_by_64 = problem.reduces or not problem.weight
    return len(problem.sides) * bn <= 256 and not (goes_by_64 and bn > 32 and bn % 64)


def takes_prologue(problem: Gemm, schedule: Schedule) -> bool:
    """A row's total needs all of K in one threadgroup."""
    layer, loop, tile, parts = schedule
    if parts > 1 or problem.wiring or not problem.weight:
        return False
    if loop == "gemv":
        return tile.bm <= tile.bn or (layer == "hopper" and bool(problem.format))
    return loop in ("thin", "decoded") or (loop == "fragments" and layer != "nax")


def one_launch(problem: Gemm, chip: Chip) -> list[Plan]:
    """The plans for a norm, or for one of several weights: none unless there are few rows."""
    found = []
    for layer in layers(problem, chip) if problem.rows <= tables.FEW_ROWS else ():
        if layer == "nax" and problem.rows <= (4 if problem.format else 1):
            continue  # as in plans(), these stay on the ALUs
        table = tables.one_launch(layer, bool(problem.format), bool(problem.norm))
        found += [
            _plan(problem, chip, layer, row, 1)
            for row in _rows(table, layer, problem, chip)
            if takes_prologue(problem, Schedule(layer, row.loop, row.tile))
        ][:1]
    return found


def _rows(table: tuple[Row, ...], layer: Layer, problem: Gemm, chip: Chip) -> list[Row]:
    """Those that match, and whose sums fit in registers."""
    # Only steel scales a block as it loads it. The others sum each block apart.
    scales = isinstance(problem.wiring, Masking) and problem.wiring.scales and layer != "steel"
    found = []
    for row in table:
        bm, bn, _, wm, wn = row.tile
        is_wgmma = row.loop in tables.PIPELINED_LOOPS and not problem.format
        height = max(bm, 64) if is_wgmma else bm
        sums = height * bn * (1 + (problem.gated or scales))
        fits = sums <= _ACCUMULATORS[layer] * 32 * wm * wn
        if (
            fits
            and has_loop(chip, row.loop)
            and row.matches(problem, chip)
            and suits(problem, Schedule(layer, row.loop, row.tile))
        ):
            found.append(row)
    return found


def plans(problem: Gemm, chip: Chip) -> list[Plan]:
    """The tables' choice for each layer, best first."""
    if problem.norm:
        return one_launch(problem, chip)
    if chip.is_hopper:
        return [_hopper(problem, chip)]
    gemv = tables.QUANTIZED_GEMV if problem.format else tables.METAL_GEMV
    for row in _rows(gemv, "steel", problem, chip):
        plans = [_plan(problem, chip, "steel", row, _parts(problem, chip, row, GEMV_SPLITTING))]
        # From two rows on, the accelerators take the products off the ALUs.
        is_thin = problem.rows > 1 and problem.n > 4 and "nax" in layers(problem, chip)
        is_thin = is_thin and bool(_rows(tables.NAX_THIN, "nax", problem, chip))
        return _metal(problem, chip, "nax") + plans if is_thin else plans
    return [plan for layer in layers(problem, chip) for plan in _metal(problem, chip, layer)]


def _plan(problem: Gemm, chip: Chip, layer: Layer, row: Row, parts: int) -> Plan:
    reason = row.reason + ("; K is split to fill the chip" if parts > 1 else "")
    return scheduled(problem, chip, Schedule(layer, row.loop, row.tile, parts), reason)


def _parts(problem: Gemm, chip: Chip, row: Row, splitting: Splitting) -> int:
    # With a shorter K, the partials would outweigh the operands.
    if problem.k < max(problem.rows, problem.n) or problem.wiring or problem.gated:
        return 1
    if problem.reduces:
        return 1
    to_fill = chip.cores * splitting.threadgroups_per_core // problem.tiles(row.tile)
    # More parts take a reducer of their own, whose first use a prompt would not repay.
    if problem.rows > 32 and not chip.is_hopper and to_fill <= 2 * FEW_PARTS:
        to_fill = min(to_fill, FEW_PARTS)
    return max(1, min(to_fill, problem.k // splitting.min_depth, splitting.max_parts))


def _metal(problem: Gemm, chip: Chip, layer: Layer) -> list[Plan]:
    fused, split, splitting = _METAL[layer]
    few_rows = tables.NAX_THIN if layer == "nax" else tables.STEEL_FRAGMENTS
    for row in _rows(few_rows, layer, problem, chip):
        return [_plan(problem, chip, layer, row, _parts(problem, chip, row, GEMV_SPLITTING))]
    if problem.format:
        table = tables.QUANTIZED_NAX if layer == "nax" else tables.QUANTIZED_STEEL
        firsts: dict[Loop, Row] = {}
        for row in _rows(table, layer, problem, chip):
            if row.splits or _parts(problem, chip, row, splitting) == 1:
                firsts.setdefault(row.loop, row)
        return [
            _plan(problem, chip, layer, row, _parts(problem, chip, row, splitting))
            for row in firsts.values()
        ]
    fused_row = _rows(fused, layer, problem, chip)[0]
    if problem.wiring or problem.gated:
        return [_plan(problem, chip, layer, fused_row, 1)]
    split_row = _rows(split, layer, problem, chip)[0]
    parts = _parts(problem, chip, split_row, splitting)
    return [_plan(problem, chip, layer, split_row if parts > 1 else fused_row, parts)]


def _hopper(problem: Gemm, chip: Chip) -> Plan:
    gemv = tables.QUANTIZED_HOPPER_GEMV if problem.format else tables.HOPPER_GEMV
    for row in _rows(gemv, "hopper", problem, chip):
        per_core = 1 if row.loop == "streaming" else GEMV_SPLITTING.threadgroups_per_core
        splitting = GEMV_SPLITTING._replace(threadgroups_per_core=per_core, min_depth=8192)
        return _plan(problem, chip, "hopper", row, _parts(problem, chip, row, splitting))
    experts = tables.QUANTIZED_HOPPER_EXPERTS if problem.format else tables.HOPPER_EXPERTS
    if problem.sorting and problem.rows > 16:
        for row in _rows(experts, "hopper", problem, chip):
            return _plan(problem, chip, "hopper", row, 1)
    table = tables.QUANTIZED_HOPPER if problem.format else tables.HOPPER
    choices = [
        (row, parts)
        for row in _rows(table, "hopper", problem, chip)
        for parts in (1, min(chip.cores // problem.tiles(row.tile), problem.k // row.tile.bk))
        if parts > 0 and suits(problem, Schedule("hopper", row.loop, row.tile, parts))
    ]
    row, parts = min(choices, key=lambda choice: _hopper_cost(problem, chip, *choice))
    return _plan(problem, chip, "hopper", row, parts)


def _hopper_cost(problem: Gemm, chip: Chip, row: Row, parts: int) -> float:
    """Time, in operand elements loaded by one multiprocessor: some 40,000 to a microsecond."""
    tile, tiles = row.tile, problem.tiles(row.tile)
    depth = ceil_div(ceil_div(problem.depth, tile.bk), parts) * tile.bk
    if isinstance(problem.wiring, Masking) and problem.wiring.block < tile.bk:
        # A lone block fills a whole stage, and cannot end where TMA would.
        depth *= tile.bk // problem.wiring.block * (4 if row.loop == "tma" else 1)
    if problem.sorting:
        # The bound is seldom reached: half of an expert's last tile is empty, on average.
        per_expert = max(1, problem.rows / tile.bm + 0.5)
        tiles = round(per_expert * problem.products) * ceil_div(problem.n, tile.bn)
    per_step: float = tile.bm + (1 + problem.gated) * tile.bn
    if problem.format:
        # Decoding a step takes as long as loading this many, and overlaps the MMAs only in part.
        per_step = (1 + problem.gated) * tile.bn / (16 * tile.wn) * (70 + 5 * tile.bm // 4)
    per_tile = per_step * depth + 3 * tile.bm * tile.bn
    waves = ceil_div(tiles * parts, chip.cores)
    second_launch = 300_000 + 0.1 * parts * problem.outputs if parts > 1 else 0
    return waves * per_tile + second_launch
