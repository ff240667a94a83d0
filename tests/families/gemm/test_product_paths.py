"""Each Metal product loop has a short path for the usual strides, and a general one."""

import dataclasses
import itertools

import mlx.core as mx
import numpy as np
import pytest

import mlx_steelkit as sk
from mlx_steelkit.core.quantized import Format
from mlx_steelkit.core.schedule import Schedule, Tile
from mlx_steelkit.families.gemm import planner, schedules, tile_rules
from mlx_steelkit.families.gemm.problem import Gemm
from mlx_steelkit.families.gemm.source.variant import variant_of
from mlx_steelkit.runtime.check import check
from mlx_steelkit.runtime.plan import Plan
from tests.support.formats import assert_equal, exact_weight, integers, stored
from tests.support.harness import Target, on, sparse
from tests.support.machines import edited_header

M5 = Target("m5-max")
BF16 = mx.bfloat16
Q3 = Format("affine", 3, 32)
REACH = 2**21  # rows this far apart take the general path


def every_loop():
    """On its tables' last tile for a few rows of a weight. The tuner may run it on any number."""
    found = {}
    for format in (None, Q3):
        problem = Gemm("linear", 2, 4096, 4096, "bfloat16", weight=True, format=format)
        for layer, row in schedules.table_rows(M5.chip, bool(format)):
            schedule = Schedule(layer, row.loop, row.tile)
            if row.weight is not False and not row.gated and planner.suits(problem, schedule):
                key = f"{layer}-{row.loop}-{format or 'dense'}"
                if row.loop != "gemv" or row.weight:
                    found[key] = pytest.param(schedule, format, id=key)
    return list(found.values())


each_loop = pytest.mark.parametrize(("schedule", "format"), every_loop())
with_offsets = pytest.mark.parametrize(
    ("schedule", "format"), [each for each in every_loop() if "whole_tile" not in each.id]
)


def depth(schedule, format):
    """Several blocks, and a tail if the loop takes one."""
    whole = 5 * max(32, schedule.tile.bk)
    return whole if schedule[:2] == ("steel", "fragments") else whole + (32 if format else 5)


def operands(schedule, format, m, n):
    """The arrays of a layer, x first, and its exact result."""
    k = depth(schedule, format)
    x = integers((m, k))
    if format is None:
        w = integers((n, k), 1)
        return [stored(x, BF16), stored(w, BF16)], x @ w.T
    w = exact_weight(format, (n, k))
    return [stored(x, BF16), *w.quantized(BF16)[:3]], x @ w.values.T


def assert_exact(schedule, format, arrays, expected):
    x, *parts = arrays
    w = sk.Quantized(*parts, format.group, format.bits) if format else parts[0]
    with M5.kit(schedule) as plans:
        assert_equal(sk.linear(x, w, out_dtype=mx.float32), expected)
    assert [plan.schedule for plan in plans] == [schedule]


def spaced(array, stride):
    return sparse((len(array), stride), array)[:, : array.shape[1]]


LAYOUTS = {
    "odd rows": lambda x: mx.pad(x, ((1, 0), (1, 2)))[1:, 1:-2],
    "reversed rows": lambda x: mx.contiguous(x[::-1])[::-1],
    "reversed steps": lambda x: mx.contiguous(x[:, ::-1])[:, ::-1],
    "every other step": lambda x: mx.repeat(x, 2, 1)[:, ::2],
    "columns": lambda x: mx.contiguous(x.T).T,
}


@pytest.mark.sweep(
    keep=["steel-gemv-dense", "steel-fragments-dense", "steel-staged-dense", "nax-thin"]
)
@each_loop
def test_each_array_in_each_layout_with_a_lone_last_row_and_column(schedule, format):
    usual, expected = operands(schedule, format, schedule.tile.bm + 1, schedule.tile.bn + 1)
    assert_exact(schedule, format, usual, expected)
    for i, layout in itertools.product(range(len(usual)), LAYOUTS.values()):
        assert_exact(schedule, format, [*usual[:i], layout(usual[i]), *usual[i + 1 :]], expected)


@pytest.mark.sweep(keep=["33-m3-max"])
@on("m3-max", "m5-max")
@pytest.mark.parametrize("k", [33, 65])
def test_a_lone_last_row_column_or_step_does_not_change_the_layout(target, k):
    x, w, mask = integers((65, k)), integers((k, 65), 1), np.arange(k) >= k - 1
    last = mx.array(mask[::32][None].repeat(3, 0))
    for a, b in itertools.product(*((stored(v, BF16), stored(v.T.copy(), BF16).T) for v in (x, w))):
        with target.kit() as plans:
            assert_equal(sk.matmul(a, b), x @ w)
            assert_equal(sk.block_masked_mm(a, b, 32, mask_lhs=last), (x * mask) @ w)
        assert [plan.kernel for plan in plans] == ["fused", "masked"]


@pytest.mark.sweep(keep=["general-steel-gemv-dense", "short-steel-staged-dense"])
@with_offsets
@pytest.mark.parametrize(
    ("lines", "stride"), [(1027, REACH - 1), (19, 2**27)], ids=["short", "general"]
)
def test_offsets_past_2_to_the_31(schedule, format, lines, stride):
    """Scales and biases move together, since the short path needs them laid out alike."""
    for moved in [(0,), (1,), (2, 3)][: 3 if format else 2]:
        arrays, expected = operands(schedule, format, *((lines, 3) if 0 in moved else (3, lines)))
        arrays = [spaced(x, stride) if i in moved else x for i, x in enumerate(arrays)]
        assert_exact(schedule, format, arrays, expected)


def plan_for(schedule, format, chip=M5.chip):
    m, n = (size + 1 for size in schedule.tile[:2])
    sizes = m, n, depth(schedule, format)
    problem = Gemm("linear", *sizes, "bfloat16", weight=True, format=format, out_dtype="float32")
    return Plan(problem, chip, schedule, "a test")


@pytest.mark.sweep(keep=["steel-staged-dense", "nax-thin"])
@each_loop
def test_a_threadgroup_takes_several_tiles(schedule, format):
    plan = plan_for(schedule, format, dataclasses.replace(M5.chip, max_threadgroups=1))
    assert not variant_of(plan).one_tile
    assert check(plan, sk.sim.Run(chip="m5-max")) is None


# The first breaks only the short paths. The second sends them what only the general ones can take.
DAMAGE = {
    "short": [("lesser(row * row_stride, last_offset)", "0"), ("Fast ? 1 :", "Fast ? 0 :")],
    "general": [("col_stride == 1", "col_stride >= 1")] * 2,
}


@pytest.mark.sweep(keep=["short-steel-gemv-dense"])
@with_offsets
@pytest.mark.parametrize("path", DAMAGE)
def test_the_first_use_check_takes_both_paths(schedule, format, path):
    in_views, in_loader = DAMAGE[path]
    with edited_header("core/view.h", *in_views), edited_header("gemm/loader.h", *in_loader):
        failure = check(plan_for(schedule, format), sk.sim.Run(chip="m5-max"))
    assert failure is not None and failure.kind == "result"


@pytest.mark.sweep(keep=["gemv"])
@pytest.mark.parametrize(
    ("layer", "loop", "refused", "taken"),
    [
        ("steel", "fragments", (8, 16, 32, 2, 2), (8, 16, 32, 1, 1)),
        ("steel", "fragments", (8, 16, 16, 1, 4), (8, 8, 32, 1, 4)),
        ("steel", "fragments", (4, 16, 32, 1, 4), (16, 8, 32, 1, 2)),
        ("steel", "fragments", (8, 64, 32, 1, 32), (8, 32, 32, 1, 32)),
        ("nax", "thin", (16, 16, 64, 1, 4), (16, 32, 32, 1, 2)),
        ("nax", "thin", (32, 32, 32, 1, 16), (32, 32, 32, 1, 8)),
        ("steel", "gemv", (4, 16, 256, 1, 1), (4, 8, 256, 1, 1)),
        ("steel", "gemv", (1, 4, 256, 1, 4), (1, 8, 8, 1, 4)),
        ("steel", "staged", (8, 32, 8, 1, 4), (16, 32, 8, 1, 4)),
    ],
    ids=str,
)
def test_the_tuners_rules_are_the_headers(layer, loop, refused, taken):
    for tile, is_legal in ((refused, False), (taken, True)):
        plan = plan_for(Schedule(layer, loop, Tile(*tile)), None)
        failure = check(plan, sk.sim.Run(chip="m5-max"))
        assert tile_rules.compiles(plan.schedule, plan.problem) == is_legal
        assert failure is None if is_legal else failure.kind == "compile"
