"""The nax layer: when it is chosen, and the strides and spans that its two loops must survive."""

import re

import mlx.core as mx
import numpy as np
import pytest

import mlx_steelkit as sk
from mlx_steelkit.codegen.includes import flatten
from mlx_steelkit.core.chips import parse_chip
from mlx_steelkit.core.schedule import Schedule
from mlx_steelkit.families.gemm import catalogue, planner, schedules
from mlx_steelkit.families.gemm.problem import Gemm
from mlx_steelkit.runtime.binder import executor
from mlx_steelkit.runtime.plan import scheduled
from tests.support.harness import M5, assert_product, f64, normal, on, sparse_ones, tf32_variable

TILE = sk.Tile(32, 64, 64, 2, 2)
both_loops = pytest.mark.parametrize(
    "schedule",
    [Schedule("nax", loop, TILE) for loop in ("fragments", "whole_tile")],
    ids=lambda schedule: schedule.loop,
)


def explained(rows=64, dtype=mx.bfloat16, **machine):
    (plan,) = sk.explain(
        sk.matmul, mx.zeros((rows, 64), dtype), mx.zeros((64, 64), dtype), **machine
    )
    return plan


@pytest.mark.parametrize(
    ("chip", "macos", "layer"),
    [
        ("m5-max", None, "nax"),
        ("m5", "27", "nax"),
        ("a19-pro", None, "nax"),
        ("m4-max", None, "steel"),
        ("a18", None, "steel"),
        ("unknown", None, "steel"),
        ("m5-max", "26.0", "steel"),
        ("m5-max", "26.1", "steel"),
    ],
)
def test_nax_needs_the_chip_and_the_os(chip, macos, layer):
    assert explained(chip=chip, macos=macos).layer == layer


def test_a_matrix_vector_product_stays_on_steel():
    plan = explained(4, mx.float32, chip="m5-max")
    assert (plan.layer, plan.kernel) == ("steel", "gemv") and "TF32" not in plan.reason


@pytest.mark.parametrize(
    ("value", "layer"),
    [(None, "nax"), ("1", "nax"), (" 2x", "nax"), ("0", "steel"), ("", "steel"), ("true", "steel")],
)
def test_float32_takes_nax_where_mlx_does(value, layer):
    problem, tuned = Gemm("matmul", 64, 64, 64, "float32"), Schedule("nax", "fragments", TILE)
    with tf32_variable(value):
        half = explained(chip="m5-max")
        plan, chip = explained(dtype=mx.float32, chip="m5-max"), parse_chip("m5-max")
    assert half.layer == "nax" and "TF32" not in half.reason
    assert (plan.layer, "TF32" in plan.reason) == (layer, layer == "nax")
    assert planner.takes(problem, chip, tuned) == (layer == "nax")
    assert "TF32" in scheduled(problem, chip, tuned, "tuned").reason


def test_steel_sources_never_mention_metal_4():
    names = re.compile(r"mpp::|MetalPerformance|metal_tensor|tensor_inline|cooperative|execution_")
    for plan in catalogue.every_row(parse_chip("m5-max")):
        assert bool(names.search(plan.source)) == (plan.layer == "nax"), plan


def strided(shape, strides):
    """Negative strides are reversed views."""
    span = 1 + sum((n - 1) * abs(stride) for n, stride in zip(shape, strides, strict=True))
    view = mx.as_strided(normal((span,), mx.bfloat16), shape, tuple(map(abs, strides)))
    return view[tuple(slice(None, None, -1 if stride < 0 else 1) for stride in strides)]


@pytest.mark.sweep(keep=["linear-fragments", "linear-whole_tile"])
@on(*M5, gpu=False)
@both_loops
@pytest.mark.parametrize("weight", [False, True], ids=["matmul", "linear"])
def test_any_strides(target, schedule, weight):
    awkward = [(65535, 1), (65536, 1), (1, 65536), (1, 40), (0, 1), (1, 0), (3, 1), (140, 2)]
    for strides in [*awkward, (-70, 1), (70, -1)]:
        odd, plain = strided((35, 70), strides), normal((37, 70), mx.bfloat16)
        for x, w in ((odd, plain), (plain, odd)):
            with target.kit(schedule):
                assert_product(sk.linear(x, w) if weight else sk.matmul(x, w.T), x, w.T)


@pytest.mark.sweep(keep=["65535"])
@pytest.mark.parametrize(("stride", "reads"), [(65535, 1), (65536, 2)])
def test_the_whole_tile_loop_reads_each_element_once_unless_it_falls_back(stride, reads):
    x, w = strided((32, 64), (stride, 1)), normal((64, 64), mx.bfloat16)
    run = sk.sim.Run()
    plan = sk.Plan(
        Gemm("linear", 32, 64, 64, "bfloat16", weight=True),
        parse_chip("m5"),
        Schedule("nax", "whole_tile", TILE),
        "under test",
    )
    assert_product(executor(plan, run=run)(x, w), x, w.T)
    counters = run.launches[0].counters
    assert counters.device_read == reads * (x.nbytes + w.nbytes)
    assert counters.threadgroup_written == 0


@pytest.mark.sweep
@on("m5-max", gpu=False)
@both_loops
def test_offsets_past_2_gib_with_strides_that_a_tensor_takes(target, schedule):
    x = sparse_ones((40_003, 32_768), last_rows=3)[:, :70]
    w = normal((37, 70), mx.bfloat16)
    with target.kit(schedule, threadgroups=lambda grid: [(grid[0] - 1, 0, 0)]):
        result = sk.linear(x, w)
    assert_product(result[-3:], x[-3:], w.T)


# Each row of tiles adds up its own spans of K = 200, by the table `spans`.
SPANS = [[(3, 70), (71, 72), (130, 200)], [], [(199, 200)], [(0, 64), (64, 192)]]
SPANS_WIRING = """
namespace steelkit {
using Shape = TileShape<32, 64, 64, 2, 2>;
struct Listed {
  using Whole = Fused<Product<float, 0>, float, Shape, 4>;
  using Work = Whole::Work;
  STEELKIT_CONST bool kScaled = false;
  Whole all;
  const device int* spans;

  int count() const thread { return all.count(); }
  Work tile(int i) const thread { return all.tile(i); }
  Span span(const thread Work& tile, Span last) const thread {
    const device int* own = spans + tile.origin.row / Shape::BM * 6;
    for (int i = 0; i < 6; i += 2) {
      if (own[i + 1] > last.end) return {own[i], own[i + 1]};
    }
    return {0, 0};
  }
};
}
"""


@pytest.mark.sweep(keep=["FragmentLoop"])
@pytest.mark.parametrize("loop", ["FragmentLoop", "TileLoop"])
def test_any_spans_and_an_epilogue_that_reads_only_inside(loop):
    source = f"""
        using namespace steelkit;
        using Loop = nax::{loop}<
            float, Shape, Layouts<Layout::Any, Layout::Any>, Aligned<false, false, false>>;
        threadgroup Loop::Storage storage;
        const Product<float, 0> product = {{
            {{{{1}}, 1}},
            Tensor<float, 0>::of(a, {{a_shape, 2}}, {{a_strides, 2}}),
            {{Tensor<float, 0>::of(b, {{b_shape, 2}}, {{b_strides, 2}})}}}};
        const TransformAdd<Tensor<float, 0>> epilogue = {{{{{{c, 69, 1, 99, 69}}}}}};
        Loop::run(Listed{{{{product, out}}, spans}}, epilogue, storage, make_worker(
            threadgroup_position_in_grid, threadgroups_per_grid,
            simdgroup_index_in_threadgroup, thread_index_in_simdgroup));
    """
    header = flatten(["kernels/fused.h", "gemm/transforms.h", "nax/tile_loop.h"]) + SPANS_WIRING
    kernel = sk.sim.metal_kernel("spans", ["a", "b", "c", "spans"], ["out"], source, header, False)

    random = np.random.default_rng(0)
    a, b, c = (random.integers(-3, 4, size) * 1.0 for size in ((99, 200), (200, 69), (99, 69)))
    live = np.zeros(a.shape, bool)
    for tile, spans in enumerate(SPANS):
        for begin, end in spans:
            live[32 * tile : 32 * tile + 32, begin:end] = True
    table = mx.array([(spans + [(0, 0)] * 3)[:3] for spans in SPANS])
    poisoned = mx.array(np.where(live, a, np.nan), mx.float32)
    spread = mx.repeat(poisoned, 2, axis=1)[:, ::2]
    for layout in ("m5", "m1-m4"):
        for left in (poisoned, mx.contiguous(poisoned.T).T, spread):
            (out,) = kernel.launch(
                sk.sim.Run(fragment_layout=layout),
                inputs=[left, mx.array(b, mx.float32), mx.array(c, mx.float32), table],
                output_shapes=[c.shape],
                output_dtypes=[mx.float32],
                grid=(3 * 128, 1, 1),
                threadgroup=(128, 1, 1),
            )
            assert (f64(out) == (a * live) @ b + c).all()


@pytest.mark.sweep(keep=["fragments"])
@on(*M5, gpu=False)
@both_loops
def test_inputs_small_enough_for_constant_memory(target, schedule):
    a, b, c = (normal(shape, mx.bfloat16) for shape in ((2, 1), (1, 3), (2, 3)))
    with target.kit(schedule):
        assert_product(sk.addmm(c, a, b), a, b, c)


def test_the_tuner_tries_both_loops_and_only_legal_tiles():
    problem, chip = Gemm("matmul", 2048, 2048, 2048, "bfloat16"), parse_chip("m5-max")
    plans = planner.plans(problem, chip)
    starts = schedules.starting_points(plans)
    assert {start.loop for start in starts} == {"fragments", "whole_tile", "staged"}
    tiles = [schedule.tile for schedule in schedules.neighbours(plans[0])]
    assert sk.Tile(128, 128, 256, 4, 4) in tiles and sk.Tile(64, 128, 256, 2, 8) not in tiles
