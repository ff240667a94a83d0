"""The profiler, on kernels whose counts are known and on MLX's, whose Mac timings are."""

import functools
import json

import mlx.core as mx
import pytest

import mlx_steelkit as sk
from bench.metal.rows import LLAMA, Q4, attention, linear
from bench.metal.sides import plan_for
from mlx_steelkit import sim
from mlx_steelkit.core.chips import parse_chip
from mlx_steelkit.families.gemm.baselines.choices import baselines
from mlx_steelkit.runtime.profiling import as_baseline, profiled
from mlx_steelkit.sim.profiler import counting, sampling

M3_MAX = parse_chip("m3-max")
# `n` is short, so it is a constant whose value the compiler does not know.
CHAIN = "float s = x[i]; for (int j = 0; j < n[0]; ++j) { s = s * s + 1; } out[i] = s;"


def profile(source, threads=32, group=32, chip="m3-max", steps=1, header=""):
    source = f"const uint i = thread_position_in_grid.x; {source}"
    kernel = sim.metal_kernel("probe", ["x", "n"], ["out"], source, header)
    (found,) = sk.profile(
        kernel,
        inputs=[mx.zeros(4 * threads), mx.array([steps, 0])],
        output_shapes=[(threads,)],
        output_dtypes=[mx.float32],
        grid=(threads, 1, 1),
        threadgroup=(group, 1, 1),
        chip=chip,
    )
    return found


@pytest.mark.sweep(keep=["exp2", "simd_sum"])
@pytest.mark.parametrize(
    ("value", "issued", "slots"),
    [
        ("v", {}, 0),
        ("v * v + 3", {"float": 1}, 1),
        ("metal::exp2(v) / v", {"exp2": 1, "divide": 1}, 10),
        ("float(as_type<uint>(v) >> 5)", {"shift": 1, "convert": 1}, 8),
        ("as_type<float>(as_type<int>(v) / n[0])", {"integer divide": 1}, 40),
        ("as_type<float>(as_type<int>(v) ^ (1000 / n[0]))", {"integer": 1}, 1),
        ("simd_sum(v)", {"reduce": 1}, 14),
        ("simd_shuffle_xor(v, 1)", {"shuffle": 1}, 2),
    ],
)
def test_instructions_are_counted_by_class(value, issued, slots):
    found = profile(f"const float v = x[i]; out[i] = {value};", threads=192, group=64)
    assert found.instructions == {kind: 6 * n for kind, n in (issued | {"device": 2}).items()}
    assert found.slots == 6 * (2 + slots)
    assert found.code_bytes == 8 * (2 + sum(issued.values()))


def test_positions_are_free():
    found = profile("uint3 p = thread_position_in_threadgroup; out[i] = x[p.x ^ p.y ^ p.z];")
    assert found.instructions == {"device": 2, "integer": 2}


def test_a_shuffle_from_a_varying_lane_is_dear():
    found = profile("out[i] = simd_shuffle(x[i], ushort(as_type<uint>(x[i]) & 31));")
    assert found.slots_by_class["indexed shuffle"] == 30


def test_adjacent_loads_are_one():
    found = profile("auto p = x + 4 * i; out[i] = (p[0] + p[1]) + (p[2] + p[3]);")
    assert (found.instructions["device"], found.instructions["float"]) == (2, 3)
    assert found.counters.buffers == {"x": (32 * 16, 0), "out": (0, 32 * 4)}


def test_a_simdgroup_loops_as_long_as_its_busiest_lane():
    assert profile(CHAIN, steps=100).instructions["float"] == 100
    one_lane = CHAIN.replace("n[0]", "(i == 5 ? n[0] : 1)")
    assert profile(one_lane, threads=64, steps=100).instructions["float"] == 100 + 1


def test_matrices_and_threadgroup_memory():
    found = profile(
        """threadgroup float staged[64];
        staged[i] = x[i];
        threadgroup_barrier(mem_flags::mem_threadgroup);
        simdgroup_float8x8 a(staged[63 - i]), c(0);
        simdgroup_multiply_accumulate(c, a, a, c);
        out[i] = c.thread_elements()[0];""",
        threads=64,
        group=64,
    )
    assert [found.instructions[kind] for kind in ("mma", "barrier", "threadgroup")] == [2, 2, 4]
    assert (found.counters.mma_flops, found.threadgroup_memory) == (2 * 2 * 8**3, 256)


def test_atomics_are_accesses():
    found = profile(
        """threadgroup atomic_int count;
        atomic_store_explicit(&count, 0, memory_order_relaxed);
        int value = atomic_load_explicit((const device atomic_int*)x + i, memory_order_relaxed);
        value += atomic_fetch_add_explicit(&count, 1, memory_order_relaxed);
        atomic_store_explicit((device atomic_int*)out + i, value, memory_order_relaxed);
        atomic_fetch_add_explicit((device atomic_float*)out, 1, memory_order_relaxed);"""
    )
    assert found.counters.buffers == {"x": (32 * 4, 0), "out": (0, 2 * 32 * 4)}
    assert (found.instructions["device"], found.counters.threadgroup_written) == (3, 2 * 32 * 4)


def test_bandwidth_bounds_a_copy():
    found = profile("out[i] = x[i];", threads=2**20, group=256)
    assert (found.bound, found.memory_bytes) == ("bandwidth", 2**23)
    assert found.seconds == pytest.approx(2**23 / 400e9)
    assert found.sampled < 2**20 / 256 / 100


def test_bandwidth_carries_a_shared_line_once():
    found = profile("out[i] = x[i % 32];", threads=512, group=32)
    assert (found.counters.device_read, found.memory_bytes) == (4 * 512, 4 * (32 + 512))


def test_issue_bounds_arithmetic_on_a_full_chip():
    found = profile(CHAIN, threads=2**16, group=256, steps=1000)
    assert found.bound == "issue"
    assert found.seconds == pytest.approx(found.slots / (40 * 4 * 1.4e9))
    assert profile(CHAIN, 2**16, 256, "m3", 1000).seconds == pytest.approx(4 * found.seconds)


def test_too_few_simdgroups_bound_the_same_on_an_empty_one():
    found = profile(CHAIN, steps=1000)
    assert found.bound == "too few simdgroups"
    assert found.seconds == pytest.approx(2.75 * found.slots / 1.4e9)


@pytest.mark.sweep
def test_tensor_units_bound_a_large_product_on_an_m5():
    x = mx.zeros((2048, 2048), mx.bfloat16)
    (found,) = sk.profile(sk.linear, x, x, chip="m5-max")
    assert (found.plan.layer, found.bound) == ("nax", "tensor units")
    assert found.seconds == pytest.approx(2 * 2048**3 / (40 * 1024 * 1.62e9))
    assert json.loads(json.dumps(found.as_dict()))["counters"]["mma_flops"] == 2 * 2048**3
    assert "by the model" in str(found)


@pytest.mark.sweep(keep=["causal"])
@pytest.mark.parametrize(
    ("posed", "error"),
    [
        (linear(1, 1024, 1024, Q4), 0),
        (attention(LLAMA._replace(heads=16, head_dim=64), 512, 512), 0.02),
    ],
    ids=["alike", "causal"],
)
def test_a_sample_agrees_with_the_whole_grid(posed, error, monkeypatch):
    way = as_baseline(plan_for(posed, M3_MAX))
    (sampled,) = profiled(way, M3_MAX).profiles
    monkeypatch.setattr(sampling, "_FEW", 10**6)
    (whole,) = profiled(way, M3_MAX).profiles
    assert sampled.sampled < whole.sampled
    assert sampled.slots == pytest.approx(whole.slots, rel=error)
    for name in ("device_read", "mma_flops"):
        wanted = getattr(whole.counters, name)
        assert getattr(sampled.counters, name) == pytest.approx(wanted, rel=error)
    assert sampled.memory_bytes == pytest.approx(whole.memory_bytes, rel=0.02)


# From https://github.com/ml-explore/mlx/pull/3863, on an M3 Max.
@pytest.mark.sweep(keep=["1-129"])
@pytest.mark.parametrize(
    ("rows", "microseconds"), [(1, 129), (2, 129), (4, 165), (8, 323), (32, 513)]
)
def test_published_timings_are_predicted(rows, microseconds):
    own_choice = baselines(linear(rows, 17408, 5120, Q4), M3_MAX)[0]
    assert 1e6 * profiled(own_choice, M3_MAX).seconds == pytest.approx(microseconds, rel=0.25)


@pytest.mark.parametrize("chip", ["h100", "a17"])
def test_a_chip_of_unknown_speed_is_refused_before_the_call(chip):
    with pytest.raises(ValueError, match=f"but not of {chip}"):
        sk.profile(pytest.fail, chip=chip)


_MATMUL = """
    constexpr auto shape = mpp::tensor_ops::matmul2d_descriptor(16, 16);
    mpp::tensor_ops::matmul2d<shape, execution_simdgroup> product;
    auto a = tensor((device float*)x, dextents<int, 2>(2, 16));
    auto b = tensor((device float*)x, dextents<int, 2>(16, 2));
    auto c = tensor(out, dextents<int, 2>(16, 16));
"""
STRAY_WRITES = {
    "output": "out[i + 1] = 0;",
    "input": "((device float*)x)[i] = 1;",
    "loop": "for (int j = 0; j < 33 * n[0]; ++j) { out[j] = 0; }",
    "threadgroup": "threadgroup float t[31]; t[i] = x[i]; out[i] = t[n[0]];",
    "matmul2d": _MATMUL + "product.run(a, b, c);",
    "cooperative tensor": _MATMUL
    + "product.get_destination_cooperative_tensor<decltype(a), decltype(b), float>().store(c);",
}


@pytest.mark.sweep(keep=["output", "threadgroup"])
@pytest.mark.parametrize("source", STRAY_WRITES.values(), ids=STRAY_WRITES)
def test_a_stray_write_is_a_fault(source):
    """It would land in Python's own memory."""
    header = "#include <MetalPerformancePrimitives/MetalPerformancePrimitives.h>\n"
    with pytest.raises(sim.KernelFault, match=r"(?s)writes outside.*without sk.profile") as caught:
        profile(source, header=header * ("matmul2d" in source))
    assert caught.value.kind == "out-of-bounds"


def test_a_loop_may_fill_an_output_to_its_last_byte():
    found = profile("if (i == 0) for (int j = 0; j < n[0]; ++j) { out[j] = 0; }", 1, 1)
    assert found.sampled == 1


def test_an_endless_loop_is_not_put_down_to_a_setting(monkeypatch):
    monkeypatch.setattr(counting, "Run", functools.partial(sim.Run, timeout=0.2))
    with pytest.raises(sim.KernelFault, match="ran for more than") as caught:
        profile("while (x[i] == 0) { threadgroup_barrier(mem_flags::mem_none); } out[i] = 0;")
    assert "Run's timeout" not in str(caught.value)
