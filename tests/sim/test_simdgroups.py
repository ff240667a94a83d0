"""Simdgroup, quad and matrix functions, with all lanes active or only some."""

import functools
import re
from collections import Counter

import mlx.core as mx
import numpy as np
import pytest

from bench import simulator
from mlx_steelkit import sim
from mlx_steelkit.families.gemm.baselines import dense
from mlx_steelkit.sim import kernel, launcher
from mlx_steelkit.sim.compiler import accumulators, build, toolchain
from tests.support.probes import launch

LANES = np.arange(32)
QUADS = LANES // 4 * 4


@pytest.fixture(params=[True, False], ids=["checked", "unchecked"])
def run(request):
    return sim.Run(checked=request.param)


def per_lane(expressions, run, guard="true", threads=32):
    """Each expression's value in each lane; -1 where `guard` is false."""
    source = "".join(
        f"if ({guard}) out[{row * threads} + i] = int({expression});\n"
        for row, expression in enumerate(expressions)
    )
    size = threads * len(expressions)
    out = launch(source, threads=threads, size=size, dtype=mx.int32, init_value=-1, run=run)
    return dict(zip(expressions, out.reshape(-1, threads).tolist(), strict=True))


def as_lists(expected, active=True):
    return {
        key: np.where(active, value + 0 * LANES, -1).tolist() for key, value in expected.items()
    }


def test_all_lanes(run):
    expected = {
        "simd_sum(i)": 496,
        "simd_max(-int(i))": 0,
        "simd_min(float(i) - 3)": -3,
        "simd_product(half(i < 5 ? 2 : 1))": 32,
        "simd_or(i) + simd_and(i | 2) + simd_xor(i + 1)": 31 + 2 + 32,
        "simd_sum(float2(1, i)).y": 496,
        "simd_sum(bfloat(1))": 32,
        "simd_prefix_inclusive_sum(i)": LANES.cumsum(),
        "simd_prefix_exclusive_sum(float(i))": LANES.cumsum() - LANES,
        "simd_broadcast(i, 7)": 7,
        "simd_shuffle(short(-i), 31 - i)": LANES - 31,
        "simd_shuffle_xor(bfloat(i), 5)": LANES ^ 5,
        "simd_shuffle_down(i, 3)": np.where(LANES < 29, LANES + 3, LANES),
        "simd_shuffle_down(long(i) << 32, 1) >> 32": np.minimum(LANES + 1, 31),
        "simd_shuffle_up(i, 3)": np.where(LANES >= 3, LANES - 3, LANES),
        "simd_shuffle_rotate_up(i, 3)": (LANES - 3) % 32,
        "simd_shuffle_and_fill_down(i, i + 32, 3)": LANES + 3,
        "simd_shuffle_and_fill_up(i, i + 99, 1, 4)": np.where(LANES % 4, LANES - 1, LANES + 102),
        "simd_vote::vote_t(simd_ballot(i < 3))": 7,
        "simd_any(i == 9) + 2 * simd_all(i < 31)": 1,
        "quad_sum(i)": 4 * QUADS + 6,
        "quad_broadcast(i, 2)": QUADS + 2,
        "quad_shuffle_xor(i, 1)": LANES ^ 1,
        "quad_prefix_inclusive_sum(1)": LANES % 4 + 1,
        "quad_any(i == 9)": QUADS == 8,
    }
    assert per_lane(expected, run) == as_lists(expected)


def test_partial_mask(run):
    active = LANES % 3 == 1
    expected = {
        "simd_sum(i)": LANES[active].sum(),
        "simd_min(i)": 1,
        "simd_prefix_exclusive_sum(1)": LANES // 3,
        "simd_broadcast_first(i)": 1,
        "simd_is_first()": LANES == 1,
        "simd_all(i % 3 == 1)": 1,
        "popcount(ulong(simd_active_threads_mask()))": active.sum(),
        "quad_sum(1)": active.reshape(8, 4).sum(1).repeat(4),
        "isnan(simd_shuffle(1.0f, 0))": 1,
    }
    assert per_lane(expected, run, "i % 3 == 1") == as_lists(expected, active)


def test_partial_simdgroup(run):
    assert per_lane(["simd_sum(1)"], run, threads=40)["simd_sum(1)"] == [32] * 32 + [8] * 8


def test_lanes_meet_again_after_diverging(run):
    header = "int active() { return simd_sum(1); }\n"
    source = """
        int n = 0;
        if (i < 4) n = active(); else if (i < 12) n = active();
        out[i] = n;
        out[32 + i] = active();

        int top = 0, inner = 0;
        for (int step = 0; step < 3; step++) {
            top += active();
            if (i % 2) continue;
            for (uint k = 0; k < i / 16 + 1; k++) inner += active();
        }
        out[64 + i] = top;
        out[96 + i] = inner;

        if (i >= 20) return;
        out[128 + i] = active();
    """
    out = launch(source, header, threads=32, size=160, dtype=mx.int32, init_value=0, run=run)
    branches, after, top, inner, survivors = out.reshape(5, 32).tolist()
    assert branches == [4] * 4 + [8] * 8 + [0] * 20
    assert after == [32] * 32
    assert top == [96] * 32
    assert inner == [3 * 16, 0] * 8 + [3 * (16 + 8), 0] * 8
    assert survivors == [20] * 20 + [0] * 12


@pytest.mark.sweep(keep=["^checked", "^unchecked"])
@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16])
def test_matrix_load_multiply_store(run, dtype):
    source = """
        threadgroup T staged[64];
        simdgroup_matrix<T, 8, 8> a, b, product, identity(T(1));
        simdgroup_load(a, x, 16, ulong2(8, 1));
        simdgroup_load(b, x, 16, 0, true);
        simdgroup_multiply_accumulate(product, a, b, make_filled_simdgroup_matrix<T, 8, 8>(2));
        simdgroup_store(product * identity, staged);
        simdgroup_barrier(mem_flags::mem_threadgroup);
        simdgroup_load(a, staged, 8, 0, true);
        simdgroup_store(a, out);
    """
    x = mx.random.randint(-3, 4, (9, 16)).astype(dtype)
    out = launch(source, threads=32, size=64, dtype=dtype, template=[("T", dtype)], run=run, x=x)
    assert mx.array_equal(out.reshape(8, 8).T, x[1:, 8:] @ x[:8, :8].T + 2)


def test_long_runs_of_multiplies_around_divergent_code(run):
    """Independent and dependent products, in two simdgroups that take turns at a reduction."""
    source = """
        simdgroup_float8x8 a, sums[40];
        simdgroup_load(a, x + 64 * simdgroup_index_in_threadgroup);
        if (i % 32 < 4) a.thread_elements()[0] += simd_sum(1.0f) - 4;
        #pragma unroll
        for (int n = 0; n < 40; n++) {
            simdgroup_multiply(sums[n], a, make_filled_simdgroup_matrix<float, 8, 8>(n));
        }
        #pragma unroll
        for (int n = 1; n < 40; n++) {
            sums[n].thread_elements()[0] *= 2;
            sums[n].thread_elements()[1] *= 2;
            simdgroup_multiply_accumulate(sums[0], sums[n], a, sums[0]);
        }
        simdgroup_store(sums[0], out + 64 * simdgroup_index_in_threadgroup);
    """
    x = mx.random.randint(-3, 4, (2, 8, 8)).astype(mx.float32)
    out = launch(source, threads=64, size=128, run=run, x=x)
    assert mx.array_equal(out.reshape(2, 8, 8), 2 * sum(range(40)) * x @ mx.ones((8, 8)) @ x)


def test_products_share_operands_and_results(run):
    """More matrices than a batch holds, and results that are read as a, as b and twice as c."""
    source = """
        simdgroup_float8x8 a, p, q, r, sum(0);
        simdgroup_load(a, x);
        simdgroup_multiply(p, a, a);
        simdgroup_multiply_accumulate(q, p, a, p);
        simdgroup_multiply_accumulate(r, a, q, p);
        #pragma unroll
        for (int n = 0; n < 150; n++) {
            simdgroup_multiply_accumulate(sum, a, simdgroup_float8x8(float(n)), sum);
        }
        simdgroup_store(p, out);
        simdgroup_store(q, out + 64);
        simdgroup_store(r, out + 128);
        simdgroup_store(sum, out + 192);
    """
    x = mx.random.randint(-3, 4, (8, 8)).astype(mx.float32)
    p = x @ x
    expected = mx.stack([p, p @ x + p, x @ (p @ x + p) + p, sum(range(150)) * x])
    assert mx.array_equal(launch(source, threads=32, size=256, run=run, x=x), expected.flatten())


# Each adds multiples of `a` to s and t, which start as 1 and 2 times `a`. n is 3.
LOOPS = {
    "plain": ("FOR(n) { ADD(s); SYNC; ADD(s); ADD(t); }", 7, 5),
    "never entered": ("FOR(n - 3) ADD(s);", 1, 2),
    "one after another": ("FOR(n) ADD(s); FOR(n) { ADD(s); ADD(t); }", 7, 5),
    "nested": ("FOR(n) { ADD(s); FOR(n) ADD(s); }", 13, 2),
    "restarted": ("FOR(n) { s = a; FOR(n) ADD(s); MMA(t, s, one, t); }", 4, 14),
    "from one start": ("FOR(n) { FOR(n) { MMA(t, a, one, s); SYNC; } s = t; }", 4, 4),
    "conditional": ("FOR(n) { if (k != 1) ADD(s); ADD(t); }", 3, 5),
    "left early": ("FOR(n) { ADD(s); if (k == n - 2) break; ADD(t); }", 3, 3),
    "read on the way": ("FOR(n) { MMA(t, s, one, t); ADD(s); }", 4, 8),
    "previous value": ("FOR(n) { t = s; ADD(s); }", 4, 3),
    "swapped": ("FOR(n) { ADD(s); auto u = s; s = t; t = u; }", 3, 3),
    "around a call": ("FOR(n) { t = added(t, a, n); ADD(s); }", 4, 11),
}


@pytest.mark.sweep(keep=["plain", "nested", "left early"])
@pytest.mark.parametrize("name", LOOPS)
def test_sums_carried_by_unchecked_loops(name):
    loop, s, t = LOOPS[name]
    header = """
        #define FOR(count) _Pragma("nounroll") for (int k = 0; k < (count); k++)
        #define SYNC threadgroup_barrier(mem_flags::mem_threadgroup)
        #define MMA simdgroup_multiply_accumulate
        #define ADD(sum) MMA(sum, a, one, sum)
        [[gnu::noinline]]
        simdgroup_float8x8 added(simdgroup_float8x8 s, simdgroup_float8x8 a, int n) {
            simdgroup_float8x8 one(1);
            FOR(n) ADD(s);
            return s;
        }
    """
    source = f"""
        simdgroup_float8x8 a, one(1);
        simdgroup_load(a, x);
        simdgroup_float8x8 s = a, t = a * simdgroup_float8x8(2);
        {loop}
        simdgroup_store(s, out);
        simdgroup_store(t, out + 64);
    """
    x, run = mx.arange(64.0), sim.Run(checked=False)
    out = launch(source, header, threads=32, size=128, run=run, x=x, n=mx.array(3))
    assert mx.array_equal(out, mx.concatenate([s * x, t * x]))


@pytest.mark.parametrize(("otherwise", "found"), [("exit", 1), ("step", 0)])
def test_sum_stays_only_if_each_step_passes_the_header(otherwise, found):
    """A step that repeats itself starts from the same sum again, so must not overwrite it."""
    blocks = {
        "entry": ["  br label %header"],
        "header": ["  %s = phi double [ %x, %entry ], [ %t, %step ]", "  br label %step"],
        "step": [
            "  %t = call double @__sim_mma(double %a, double %b, double %s)",
            f"  br i1 %more, label %header, label %{otherwise}",
        ],
        "exit": ["  ret void"],
    }
    assert len(list(accumulators.find(blocks, Counter({"%s": 2, "%t": 2})))) == found


def test_loop_with_more_sums_than_slots():
    source = """
        #define EACH _Pragma("unroll") for (int j = 0; j < 140; j++)
        simdgroup_float8x8 a, sums[140];
        simdgroup_load(a, x);
        EACH sums[j] = make_filled_simdgroup_matrix<float, 8, 8>(j);
        for (int k = 0; k < n; k++) EACH simdgroup_multiply_accumulate(sums[j], a, a, sums[j]);
        EACH simdgroup_store(sums[j], out + 64 * j);
    """
    x, run = mx.arange(64.0).reshape(8, 8), sim.Run(checked=False)
    out = launch(source, threads=32, size=64 * 140, run=run, x=x, n=mx.array(3))
    assert mx.array_equal(out.reshape(140, 8, 8), 3 * x @ x + mx.arange(140).reshape(-1, 1, 1))


@pytest.mark.sweep(keep=["kit-x86_64"])
@pytest.mark.parametrize("cpu", ["x86_64", "aarch64"])
@pytest.mark.parametrize(
    "product",
    [simulator.kit, functools.partial(dense.gemm, tile=simulator.TILE)],
    ids=["kit", "MLX"],
)
def test_gemm_step_is_one_batch(product, cpu, monkeypatch):
    """The simulator's speed rests on this: one switch, and no copy of a sum, for a step of K."""
    programs = []

    class Recorded(launcher.Variant):
        def __init__(self, signature, macos, *rest):
            super().__init__(signature, macos, *rest)
            programs.append((signature.program, macos))

    def launch_afresh(self, *arguments, launch=kernel.Kernel.launch, **keywords):
        monkeypatch.setattr(self, "_variants", {})
        return launch(self, *arguments, **keywords)

    monkeypatch.setattr(launcher, "Variant", Recorded)
    monkeypatch.setattr(kernel.Kernel, "launch", launch_afresh)
    product(sim.Run(checked=False), mx.ones((64, 208)), mx.ones((208, 64)))

    target = toolchain.Target(cpu, "linux")
    code = build._batched(build.lower(*programs[0], False, target)[0], target)
    blocks = map("\n".join, accumulators.split_blocks(code.splitlines()).values())
    steps = [
        (products, len(re.findall(r"store .*, ptr %sim\.slot", block)))
        for block in blocks
        if (products := re.findall(r"call i64 @__sim_multiply\(.*, i32 (\d+)\)", block))
    ]
    # A simdgroup has 4x4 sums, and a step has 2 x 4 fragments of each of A and B. The kit's second
    # copy of the loop, for other strides, has half the rows.
    strided = [(["16"], 12)] if product is simulator.kit else []
    assert sorted(steps) == [*strided, (["32"], 16)]


def test_matrix_lane_layout():
    source = "simdgroup_float8x8 m; simdgroup_load(m, x); out[i] = m.thread_elements()[1];"
    bit = [LANES >> index & 1 for index in range(5)]
    row, column = 4 * bit[4] + 2 * bit[2] + bit[1], 4 * bit[3] + 2 * bit[0]
    assert launch(source, threads=32, x=mx.arange(64.0)).tolist() == list(8 * row + column + 1)


@pytest.mark.sweep(keep=["^checked-simd", "^unchecked-group"])
@pytest.mark.parametrize(("scope", "width"), [("simd", 32), ("group", 64)])
def test_gather_hook_runs_a_collective_once(run, scope, width):
    source = f"""
        float mine = i;
        if (auto table = (thread ulong*)__sim_gather(__sim::Scope::{scope}, ulong(&mine))) {{
            float total = 0;
            for (int t = 0; t < {width}; t++) total += *(thread float*)table[t];
            for (int t = 0; t < {width}; t++) *(thread float*)table[t] = total;
            __sim_count_mma({width});
        }}
        out[i] = mine;
    """
    totals = np.arange(64).reshape(-1, width).sum(1).repeat(width)
    assert launch(source, threads=64, run=run).tolist() == totals.tolist()
    assert not run.checked or run.launches[0].counters.mma_flops == 64


@pytest.mark.sweep
@pytest.mark.parametrize("checked", [True, False], ids=["checked", "unchecked"])
def test_arm64_computes(on_arm64, checked):
    test_all_lanes(sim.Run(checked=checked))
    test_lanes_meet_again_after_diverging(sim.Run(checked=checked))
    test_products_share_operands_and_results(sim.Run(checked=checked))
