"""Every kind of attention tile, launched directly, and the plans for every head dim."""

import itertools
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

import mlx_steelkit as sk
from mlx_steelkit import sim
from mlx_steelkit.core.chips import parse_chip
from mlx_steelkit.core.quantized import Format
from mlx_steelkit.families.attention import planner
from mlx_steelkit.families.attention.tables import hopper, nax, steel
from mlx_steelkit.runtime.binder import executor
from mlx_steelkit.runtime.plan import Plan
from tests.support.attention_cases import (
    EVERYTHING,
    PLAIN,
    Q4,
    QUANTIZED,
    arguments,
    attend,
    form,
    laid_out,
    sized,
)
from tests.support.attention_reference import Reference
from tests.support.harness import GPU, M5, Target, needs_gpu, normal, tf32_variable


def rows(layer, chip, *targets, marks=()):
    return [
        pytest.param(target, *row, id=f"{target} {row[0].goal} {row[0]} {row[1]}", marks=marks)
        for row in layer.examples(parse_chip(chip))
        for target in targets
    ]


def on_this_gpu(layer, chip):
    fits = GPU.chip and GPU.chip.is_hopper == (layer is hopper)
    fits = fits and (layer is not nax or GPU.chip.why_no_nax is None)
    return rows(layer, chip, GPU, marks=needs_gpu) if fits else []


def by_role(given):
    found = {role: given.get(role) for role in ("q", "k", "v", "mask", "sinks")}
    for role in "kv":
        if isinstance(x := given[role], sk.Quantized):
            found |= {role: x.packed, f"{role}_scales": x.scales, f"{role}_biases": x.biases}
    return found | dict(zip(("q_extra", "k_extra"), given.get("qk_extra", ()), strict=False))


@pytest.mark.sweep(keep=["m5-max:m1-m4 queries"])
@pytest.mark.parametrize(
    ("target", "problem", "schedule"),
    [
        *rows(steel, "m3-max", Target("m3-max")),
        *rows(nax, "m5-max", *(Target(*name.split(":")) for name in M5)),
        *on_this_gpu(steel, "m3-max"),
        *on_this_gpu(nax, "m5-max"),
        *on_this_gpu(hopper, "h100"),
    ],
)
def test_tile(target, problem, schedule):
    problem = replace(
        problem, scale=2 * problem.dim**-0.5, causal=problem.causal and not problem.mask
    )
    plan = next(
        each for each in planner.plans(problem, target.chip) if each.layer == schedule.layer
    )
    given = arguments(problem)
    arrays, reference = by_role(given), Reference(**given, plans=[plan])
    if problem.goal != "result":
        cotangent = arrays["cotangent"] = normal(reference.out.exact.shape, given["q"].dtype, 9)
        deltas = reference.deltas(cotangent, out=mx.array(reference.out.exact, mx.float32))
        # Any peak will do, with the total that goes with it.
        peak = np.round(reference.lse.exact)
        parts = [
            peak,
            (reference.lse.exact - peak) / np.log(2),
            deltas.exact[..., 0],
            peak * np.nan,
        ]
        arrays["row_stats"] = mx.array(np.stack(parts, -1), mx.float32)

    run = None if target is GPU else sim.Run(fragment_layout=target.fragment_layout)
    launch = executor(Plan(problem, target.chip, schedule, ""), run=run, poison=True)
    first, *rest = launch(*(arrays[role] for role in problem.operands()))
    if problem.goal == "result":
        reference.check((first, rest[0].sum(-1) if rest else None))
        return
    expected = reference.gradients(cotangent, deltas)
    for role, found in zip("kv" if rest else "q", (first, *rest), strict=True):
        expected[role].rounded(cotangent.dtype).check(found)


@pytest.mark.sweep(keep=["m5-max", "h100"])
@pytest.mark.parametrize("name", ["m1", "m3-max", "m5", "m5-max", "h100"])
def test_every_head_dim_has_a_plan_on_the_best_layer(name):
    chip, dims = parse_chip(name), range(8, 257, 8)
    best = "hopper" if chip.is_hopper else "steel" if chip.why_no_nax else "nax"
    dtypes = ["bfloat16"] if chip.is_hopper else ["bfloat16", "float32"]
    for dtype, dim, value_dim in itertools.product(dtypes, dims, dims):
        problem = replace(PLAIN, dtype=dtype, dim=dim, value_dim=value_dim)
        for goal in ("result", "queries", "keys"):
            layers = [plan.layer for plan in planner.plans(replace(problem, goal=goal), chip)]
            assert layers == [best, *["steel"] * (best == "nax")], (problem, goal)
        for heads in (1, 2, 64):
            (plan,) = planner.plans(sized(problem, 1, heads, 1, 1, 4096), chip)
            assert plan.loop == "decode" and plan.parts > 1


def test_float32_loses_precision_only_where_mlx_does_and_the_plan_says_so():
    problem = replace(PLAIN, dtype="float32")
    with tf32_variable(None):
        plans = planner.plans(problem, parse_chip("m5-max"))
        assert [(x.layer, "TF32" in x.reason) for x in plans] == [("nax", True), ("steel", False)]
    with tf32_variable("0"):
        assert [plan.layer for plan in planner.plans(problem, parse_chip("m5-max"))] == ["steel"]


@pytest.mark.parametrize("name", ["m1", "m5-max", "h100"])
def test_lengths_share_a_bounded_set_of_tiles(name):
    chip, lengths = parse_chip(name), [*range(1, 70), 127, 1000, 4097, 40000]
    for problem in (PLAIN, replace(PLAIN, key_format=Q4, value_format=Q4)):
        tiles = {
            planner.plans(sized(problem, 1, 8, 2, queries, keys), chip)[0].schedule[:3]
            for queries, keys in itertools.product(lengths, lengths[-5:])
        }
        assert len(tiles) <= 7  # five to decode, of 1 to 32 rows, and two to prefill


@pytest.mark.sweep(keep=["plain-7"])
@pytest.mark.parametrize(("heads", "rows"), [(2, 2), (3, 4), (7, 8), (20, 32)])
@pytest.mark.parametrize(
    "form", [PLAIN, QUANTIZED, EVERYTHING], ids=["plain", "4-bit", "everything"]
)
def test_each_kind_of_decoding_tile_takes_any_strides(form, heads, rows):
    """The cache is long, since a short one gets a tile for each head."""
    target, given = Target("m3-max"), arguments(sized(form, 1, heads, 1, 1, 1061))
    reference = Reference(**given)
    for layout in ("contiguous", "cache slice", "stepped", "transposed"):
        strided = {role: laid_out(x, layout) for role, x in given.items()}
        result, plan = attend(target, strided, form.has_lse)
        assert plan.tile.bm == (8 if rows == 4 and form.extra_dim else rows)
        reference.check(result)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("dtype", "dim", "format"),
    [
        ("bfloat16", 32, ("affine", 3, 32)),
        ("float16", 96, ("affine", 5, 32)),
        ("float32", 128, ("affine", 8, 64)),
        ("bfloat16", 160, ("mxfp4", 4, 32)),
        ("bfloat16", 96, ("mxfp8", 8, 32)),
        ("float16", 48, ("nvfp4", 4, 16)),
    ],
    ids=str,
)
def test_a_lane_can_take_under_eight_codes_of_a_key(dtype, dim, format):
    formats = dict.fromkeys(("key_format", "value_format"), Format(*format))
    given = arguments(sized(form(dtype, dim, dim, **formats), 1, 7, 1, 1, 1061))
    reference = Reference(**given)
    for layout in ("contiguous", "stepped"):
        strided = {role: laid_out(x, layout) for role, x in given.items()}
        result, plan = attend(Target("m3-max"), strided, False)
        assert (plan.loop, plan.tile.bm) == ("decode", 8)
        reference.check(result)
