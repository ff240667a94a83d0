"""Every row of the tile tables runs, and so do both sides of every threshold."""

import dataclasses
import itertools

import mlx.core as mx
import pytest

import mlx_steelkit as sk
from mlx_steelkit.core.chips import local_chip, parse_chip
from mlx_steelkit.core.schedule import Schedule, Tile
from mlx_steelkit.families.gemm import planner, tables, tile_rules
from mlx_steelkit.families.gemm.catalogue import dense_forms
from mlx_steelkit.families.gemm.problem import Gathering, Gemm, Masking
from mlx_steelkit.runtime.check import check
from mlx_steelkit.runtime.plan import Plan
from tests.support.harness import GPU, Target, assert_product, needs_gpu, normal, on

METAL, HOPPER = ("steel", "nax"), ("hopper",)
CHIPS = ["a17", "m1", "m2-pro", "m3-max", "m2-ultra", "m5", "unknown"]


def schedules(layers):
    split = tables.STEEL_SPLIT_K + tables.NAX_SPLIT_K
    found = {
        Schedule(layer, row.loop, row.tile, 3 if any(row is each for each in split) else 1)
        for layer in layers
        for row in tables.BY_LAYER[layer]
    }
    return sorted(found)


def rows_on_every_target():
    def case(target, schedule, marks=()):
        name = f"{target}-{schedule.loop}-{schedule.tile}-{schedule.parts}"
        return pytest.param(target, schedule, id=name, marks=marks)

    chip = local_chip()
    local = schedules(HOPPER if chip is None or chip.is_hopper else METAL)
    return [case(Target("m5-max"), each) for each in schedules(METAL)] + [
        case(GPU, each, needs_gpu) for each in local if each.layer != "nax" or not chip.why_no_nax
    ]


@pytest.mark.sweep(keep=["gemv", "whole_tile", "staged.*-3$"])
@pytest.mark.parametrize(("target", "schedule"), rows_on_every_target())
@pytest.mark.parametrize("whole", [False, True])
def test_every_row_is_exact_in_every_layout(target, schedule, whole):
    """Ragged and batched in one dtype, whole tiles in another."""
    dtype = "float16" if whole else "bfloat16" if target.chip.is_hopper else "float32"
    problem = dense_forms(schedule, dtype)[0 if whole else 1]
    assert planner.suits(problem, schedule) and tile_rules.compiles(schedule, problem)
    # A row's two forms take the two fragment layouts between them.
    layout = "m5" if whole else "m1-m4"
    run = None if target is GPU else sk.sim.Run(chip=target.name, fragment_layout=layout)
    assert check(Plan(problem, target.chip, schedule, "a table row"), run) is None


@pytest.mark.sweep
def test_every_metal_row_can_be_reached():
    sizes = (1, 2, 4, 8, 16, 32, 100, 600, 2000, 8192, 16384)
    reached = set()
    for name, m, n, k, dtype, weight in itertools.product(
        CHIPS, sizes, sizes, (64, 4096, 32769), ("float32", "float16"), (False, True)
    ):
        plain = Gemm("matmul", m, n, k, dtype, weight=weight)
        masks = (Masking(64, "bool"), Masking(64, dtype), Masking(32, "bool"))
        experts = Gathering(None, "uint32", (8 * m,), (8,), sorted=True)
        changes = [{"gated": True}, {"m": 1, "batch": (8 * m,), "wiring": experts}]
        for change in [{}, *(changes if weight else ({"wiring": mask} for mask in masks))]:
            problem = dataclasses.replace(plain, **change)
            for plan in planner.plans(problem, parse_chip(name)):
                reached.add((plan.tile, plan.reason.partition(";")[0]))
    dense = (row for layer in METAL for row in tables.BY_LAYER[layer] if 0 in (row.bits or [0]))
    rows = {(row.tile, row.reason) for row in dense}
    assert rows == reached


def sides_of_thresholds(chip, problem, axis, limit):
    """The problems just before and after each change of kernel, as one size grows."""

    def kernel(each):
        plan = planner.plans(each, chip)[0]
        return plan.kernel, plan.loop, plan.tile, plan.parts >= 16

    line = [dataclasses.replace(problem, **{axis: size}) for size in range(1, limit)]
    pairs = [pair for pair in itertools.pairwise(line) if kernel(pair[0]) != kernel(pair[1])]
    return [each for pair in pairs for each in pair]


SWEEPS = [
    ("m", (0, 70, 24), 80),
    ("n", (70, 0, 24), 80),
    ("n", (5, 0, 32), 8200),
    ("k", (33, 33, 0), 2100),
    ("k", (1, 9, 0), 33000),
    ("m", (0, 20, 300), 310),
    ("m", (0, 20, 128), 40),
]


@pytest.mark.sweep(keep=["^m-"])
@on("m3-max")
@pytest.mark.parametrize(("axis", "sizes", "limit"), SWEEPS)
def test_both_sides_of_every_threshold(target, axis, sizes, limit):
    assert_both_sides(target, axis, sizes, limit)


@pytest.mark.sweep
@on("m5-max", gpu=False)
@pytest.mark.parametrize(
    ("axis", "sizes", "limit"),
    [
        ("m", (0, 512, 24), 520),
        ("n", (70, 0, 24), 40),
        ("m", (0, 9, 1030), 20),
        ("k", (9, 9, 0), 8200),
    ],
)
def test_both_sides_of_every_nax_threshold(target, axis, sizes, limit):
    assert_both_sides(target, axis, sizes, limit)


@pytest.mark.sweep
@on("m3-max")
def test_both_sides_of_a_short_rows_threshold(target):
    assert_both_sides(target, "n", (1, 0, 24), 1100, weight=False)


def assert_both_sides(target, axis, sizes, limit, weight=True):
    problem = Gemm("linear" if weight else "matmul", *sizes, "bfloat16", weight=weight)
    sides = sides_of_thresholds(target.chip, problem, axis, limit)
    assert sides or target.chip.is_hopper
    for each in sides:
        x, w = normal((each.m, each.k), mx.bfloat16), normal((each.n, each.k), mx.bfloat16, 1)
        with target.kit() as plans:
            assert_product(sk.linear(x, w) if weight else sk.matmul(x, w.T), x, w.T)
        assert plans == planner.plans(each, target.chip)[:1]


@pytest.mark.sweep
@on("m2-ultra", gpu=False)
def test_both_sides_of_an_ultras_large_result(target):
    tiles = set()
    for m in (1023, 1024):
        a, b = normal((m, 8), mx.float16), normal((8, 1024), mx.float16)
        with target.kit() as plans:
            assert_product(sk.matmul(a, b), a, b)
        tiles.add(plans[0].tile)
    assert len(tiles) == 2


@pytest.mark.parametrize("schedule", schedules(METAL), ids=str)
def test_default_tiles_are_modest(schedule):
    """No counter sees a register spill, so defaults stay within what MLX's own kernels use."""
    assert 32 * schedule.tile.wm * schedule.tile.wn <= 256
    assert tile_rules.sums_per_thread(schedule, Gemm("matmul", 1, 1, 1, "float16")) <= 64


@pytest.mark.parametrize(("n", "k"), [(3584, 18944), (3072, 8192), (1600, 6400)])
def test_hoppers_tiles_nearly_fill_one_wave(n, k):
    chip, problem = parse_chip("h100"), Gemm("linear", 1000, n, k, "bfloat16", weight=True)
    (plan,) = planner.plans(problem, chip)
    assert 0.9 * chip.cores <= problem.tiles(plan.tile) <= chip.cores


def test_only_a_weight_takes_hoppers_finer_widths():
    weight = Gemm("linear", 1000, 3584, 4096, "bfloat16", weight=True)
    plain = dataclasses.replace(weight, op="matmul", weight=False)
    for width, takes_any in ((32, True), (112, False), (192, True), (224, False), (256, True)):
        schedule = Schedule("hopper", "tma", Tile(128, width, 64, 8, 1))
        assert planner.suits(weight, schedule)
        assert planner.suits(plain, schedule) == takes_any


def test_hopper_gives_up_a_stage_only_where_a_weights_rows_start_in_mid_sector():
    def launched(k, weight=True):
        problem = Gemm("linear", 4000, 4040, k, "bfloat16", weight=weight)
        (plan,) = planner.plans(problem, parse_chip("h100"))
        return plan.loop, plan.tile.bn, plan.kernels[0].shared_bytes // 1024

    assert {launched(k) for k in (4072, 4100, 4093)} == {("unaligned", 256, 195)}
    assert launched(4080) == launched(4072, weight=False) == ("tma", 256, 227)
