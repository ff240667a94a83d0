"""Every row of the quantized tile tables runs, and few rows read each weight once."""

import dataclasses
import itertools

import mlx.core as mx
import pytest

import mlx_steelkit as sk
from mlx_steelkit.core.chips import local_chip, parse_chip
from mlx_steelkit.core.quantized import Format
from mlx_steelkit.core.schedule import Schedule
from mlx_steelkit.families.gemm import compare, planner, samples, tables, tile_rules
from mlx_steelkit.families.gemm.problem import Gathering, Gemm
from mlx_steelkit.runtime.binder import executor
from mlx_steelkit.runtime.check import check
from mlx_steelkit.runtime.plan import Plan
from tests.support.formats import (
    EVERY_FORMAT,
    MXFP4,
    NVFP4,
    Q4,
    assert_equal,
    exact_weight,
    integers,
    multiply,
    stored,
)
from tests.support.harness import GPU, Target, needs_gpu

LATEST = "27.0"  # has every loop


def problem_for(m, n, k, dtype, format, weight, gated):
    problem = Gemm("linear", m, n, k, dtype, weight=weight, format=format)
    if not gated:
        return problem
    x = mx.zeros((1, 1))
    program = sk.explain(sk.gated_linear, x, x, x, chip="m3-max")[0].problem.program
    return dataclasses.replace(problem, gated=True, program=program)


def rows():
    chip = local_chip()
    local = planner.layers(Gemm("linear", 1, 1, 1, "float16"), chip) if chip else ["hopper"]
    params = []
    for layer, table in tables.QUANTIZED_BY_LAYER.items():
        for i, row in enumerate(table):
            name = f"{row.loop}-{row.tile}"
            if layer != "hopper":
                params.append(pytest.param(Target("m5-max"), layer, row, i, id=name))
            if layer in local and (chip is None or planner.has_loop(chip, row.loop)):
                params.append(pytest.param(GPU, layer, row, i, id=f"gpu-{name}", marks=needs_gpu))
    return params


@pytest.mark.sweep(keep=["gemv"])
@pytest.mark.parametrize(("target", "layer", "row", "turn"), rows())
def test_every_row_is_exact_in_every_layout(target, layer, row, turn):
    """Rows take turns at the formats, and at being transposed where they can be either."""
    format, dtype = EVERY_FORMAT[(23 + 5 * turn) % 24], ("bfloat16", "float16")[turn % 2]
    if row.loop == "block_scaled":
        format, dtype = EVERY_FORMAT[21 + turn % 2], "float16"
    elif row.loop == "streaming" or (layer == "hopper" and row.tile.bm == 2):
        format = Q4
    elif layer == "steel" and row.half is None:
        dtype = "float32"
    weight = bool(row.gated or turn % 2 == 0) if row.weight is None else row.weight
    schedule, n = Schedule(layer, row.loop, row.tile), 3 * format.group
    if tile_rules.shares_out_k(schedule):
        weight, n = True, 3
        format = format if row.tile.bk <= 4 * format.group else MXFP4
    problem = problem_for(3, n, 3 * 256, dtype, format, weight, bool(row.gated))
    assert planner.suits(problem, schedule) and tile_rules.compiles(schedule, problem)
    run = None if target is GPU else sk.sim.Run(chip=target.name, macos=LATEST)
    chip = target.chip if target is GPU else parse_chip(target.name, LATEST)
    assert check(Plan(problem, chip, schedule, "a table row"), run) is None


def test_every_row_can_be_reached():
    chips = [parse_chip("m3-max"), parse_chip("m5-max", LATEST), parse_chip("h100")]
    reached = set()
    for m, n, (k, format), dtype, (weight, gated) in itertools.product(
        (1, 2, 4, 8, 16, 32, 64, 128, 4096),
        (1024, 4096, 8192, 14336, 16384, 18944),
        [
            *((4096, each) for each in (MXFP4, Q4, Format("affine", 8, 64), NVFP4)),
            *((3584, Q4), (4112, NVFP4)),
        ],
        ("float32", "float16"),
        [(1, 0), (1, 1), (0, 0)],
    ):
        problem = problem_for(m, n, k, dtype, format, bool(weight), bool(gated))
        experts = Gathering(None, "uint32", (8 * m,), (8,), sorted=True)
        sorted_rows = dataclasses.replace(problem, m=1, batch=(8 * m,), wiring=experts)
        for each, chip in itertools.product((problem, sorted_rows), chips):
            if planner.layers(each, chip):
                reached |= {(plan.loop, plan.tile) for plan in planner.plans(each, chip)}
    every = itertools.chain(*tables.QUANTIZED_BY_LAYER.values())
    assert reached == {(row.loop, row.tile) for row in every}


@pytest.mark.parametrize("format", [Format("affine", 8, 32), NVFP4], ids=str)
def test_the_benchmarks_comparison_sees_one_wrong_result(format):
    problem = problem_for(3, 8, 64, "bfloat16", format, True, False)
    operands = samples.random_operands(problem)
    plan = planner.plans(problem, parse_chip("m3-max"))[0]
    result = executor(plan, run=sk.sim.Run())(*operands)
    assert compare.count_wrong(problem, result, operands) == 0
    result[2, 5] *= 1.02
    assert compare.count_wrong(problem, result, operands) == 1


GROUPS = [NVFP4, Format("affine", 3, 32), Q4, Format("affine", 5, 128)]


@pytest.mark.sweep(keep=["m3-max-1-.*affine4", "m3-max-31-True.*affine4"])
@pytest.mark.parametrize("format", GROUPS, ids=str)
@pytest.mark.parametrize(
    ("chip", "rows", "transpose", "splits"),
    [
        ("m3-max", 1, True, True),
        ("m3-max", 4, True, False),
        ("m3-max", 31, True, True),
        ("m3-max", 31, False, False),
        ("m5-max", 31, True, True),
        ("m5-max", 31, False, True),
    ],
)
def test_up_to_32_rows_read_each_weight_once(chip, rows, transpose, splits, format):
    """The rows come as a batch, as they do when decoding. Lines past an edge would repeat one."""
    k, n = (37 if splits else 3) * 128, 96 if transpose else 512
    w, x = exact_weight(format, (n, k) if transpose else (k, n)), integers((rows, 1, k))
    arrays = w.quantized(mx.bfloat16)
    with sk.simulate(chip) as run:
        result = multiply(stored(x, mx.bfloat16), arrays, transpose, out_dtype=mx.float32)
    assert_equal(result, x @ (w.values.T if transpose else w.values))
    launch = run.launches[0]
    assert (launch.plan.parts > 1) == splits
    reads = {role: read for role, (read, _) in launch.counters.buffers.items()}
    assert reads["b"] == arrays.packed.nbytes
    # Each run, of 8, 16 or 32 codes, reads its group's scale and bias.
    once_a_run = [arrays.scales.nbytes * format.group / run for run in (8, 16, 32)]
    assert reads["b_scales"] in once_a_run
    assert not format.is_affine or reads["b_biases"] == reads["b_scales"]


@pytest.mark.parametrize("chip", ["m3-max", "m5-max", "h100"])
def test_up_to_32_rows_are_one_tile_high(chip):
    for m, format, (weight, gated) in itertools.product(
        range(1, 33), GROUPS, [(True, False), (True, True), (False, False)]
    ):
        problem = problem_for(m, 4096, 4096, "bfloat16", format, weight, gated)
        for plan in planner.plans(problem, parse_chip(chip)):
            assert plan.tile.bm >= m and (weight or plan.tile.bn >= format.group)


def test_hopper_streams_only_whole_blocks_of_nibbles_in_one_wave():
    def loop(m=16, n=14336, k=4096, format=Q4, weight=True, gated=False):
        problem = problem_for(m, n, k, "bfloat16", format, weight, gated)
        return planner.plans(problem, parse_chip("h100"))[0].loop

    assert loop() == loop(m=3) == loop(m=9) == loop(n=4096, k=14336) == "streaming"
    assert loop(m=2) == loop(m=8, gated=True) == loop(m=8, n=2048) == "gemv"
    others = {"m": 17, "n": 32000, "k": 1600, "format": MXFP4, "weight": False, "gated": True}
    assert {loop(**{name: value}) for name, value in others.items()} == {"cp_async"}
