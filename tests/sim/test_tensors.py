"""Metal 4 tensors and matmul2d compute what Apple specifies, under both fragment layouts."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_steelkit import sim
from tests.support.harness import f64
from tests.support.probes import launch
from tests.support.tensors import HEADER, runs


def whole_numbers(shape, dtype=mx.float32, low=-3):
    return mx.random.randint(low, 4, shape).astype(dtype)


@pytest.mark.sweep(keep=["execution_simdgroup-", "<4>"])
@pytest.mark.parametrize(
    ("scope", "threads", "tile", "transposes"),
    [
        ("execution_thread", 1, (4, 8), "false, false"),
        ("execution_simdgroup", 32, (16, 8), "true, false"),
        ("execution_simdgroups<1>", 32, (8, 16), "false, true"),
        ("execution_simdgroups<4>", 128, (32, 16), "true, true"),
    ],
)
def test_every_scope_multiplies_ragged_slices(scope, threads, tile, transposes):
    (m, n, k), (bm, bn) = (37, 21, 530), tile
    left, right = (flag == "true" for flag in transposes.split(", "))
    a, b = whole_numbers((m, k), mx.float16), whole_numbers((k, n), mx.float16)
    source = f"""
        const int tile = threadgroup_position_in_grid.x;
        const int row = tile / {-(-n // bn)} * {bm}, col = tile % {-(-n // bn)} * {bn};
        auto whole_a = tensor((device half*)a, Sizes(a_shape[1], a_shape[0]));
        auto whole_b = tensor((device half*)b, Sizes(b_shape[1], b_shape[0]));
        Matrix<device float> whole_c(out, Sizes({n}, {m}), array<int, 2>{{1, {n}}});
        auto left = whole_a.slice({"row, 0" if left else "0, row"});
        auto right = whole_b.slice({"0, col" if right else "col, 0"});
        auto result = whole_c.slice(col, row);
        constexpr auto shape = matmul2d_descriptor({bm}, {bn}, dynamic_length_v<int>, {transposes});
        matmul2d<shape, {scope}> op;
        op.run(left, right, result);
    """
    stored = {"a": mx.contiguous(a.T if left else a), "b": mx.contiguous(b.T if right else b)}
    down, across, run = -(-m // bm), -(-n // bn), sim.Run()
    grid = {"threads": down * across * threads, "group": threads, "size": m * n}
    out = launch(source, HEADER, run=run, **grid, **stored)
    assert (f64(out).reshape(m, n) == f64(a) @ f64(b)).all()
    counters = run.launches[0].counters
    assert counters.mma_flops == 2 * down * bm * across * bn * k
    assert counters.device_read == across * a.nbytes + down * b.nbytes


def test_a_cooperative_destination_accumulates_from_threadgroup_memory():
    """24 x 48 on two simdgroups leaves some slots without an element."""
    a, b, bias = whole_numbers((24, 32)), whole_numbers((32, 48)), whole_numbers((48,))
    source = """
        threadgroup float staged[24 * 32];
        for (int at = i; at < 24 * 32; at += 64) staged[at] = a[at];
        threadgroup_barrier(mem_flags::mem_threadgroup);
        auto left = tensor(&staged[0], extents<int, 32, 24>());
        auto right = tensor((device float*)b, Sizes(48, 32));
        constexpr auto shape = matmul2d_descriptor(24, 48, 16, false, false, true, kAdd);
        matmul2d<shape, execution_simdgroups<2>> op;
        auto sums = op.get_destination_cooperative_tensor<decltype(left), decltype(right), float>();
        sums.load(tensor((device float*)bias, Sizes(48, 1)));
        for (int k = 0; k < 32; k += 16) {
            auto x = left.slice<16, 24>(k, 0);
            auto y = right.slice<48, 16>(0, k);
            op.run(x, y, sums);
        }
        for (auto at = sums.begin(); at != sums.end(); ++at) {
            if (at.is_valid_element()) *at += 100 * at.get_multidimensional_index()[1];
        }
        auto result = tensor(out, Sizes(48, 24));
        sums.store(result);
    """
    expected = f64(a) @ f64(b) + f64(bias) + 100 * np.arange(24)[:, None]
    for run in runs():
        out = launch(source, HEADER, threads=64, size=24 * 48, run=run, a=a, b=b, bias=bias)
        assert (f64(out).reshape(24, 48) == expected).all()


def published_place(layout, operand, lane, slot):
    """(column, row) as stored, for a 16 x 32 x 16 product whose right operand is transposed."""
    r, c = (lane >> 4 << 2) + (lane >> 1 & 3), (lane >> 3 & 1) * 4 + (lane & 1) * 2
    if layout == "m5":
        column, row = 2 * c + (slot & 3), r + 8 * (slot >> 2 & 1)
        second = 16 * (slot >> 3)
        return (column, row + second) if operand == "right" else (column + second, row)
    if operand == "left":
        return c + (slot & 1) + 8 * (slot >> 1 & 1), r + 8 * (slot >> 2)
    column, row = c + (slot & 1) + 8 * (slot >> 1 & 3), r + 8 * (slot >> 3)
    return (row, column) if operand == "right" else (column, row)


@pytest.mark.parametrize(
    ("setting", "element", "relaxed", "layout"),
    [
        ("m5", "half", "true", "m5"),
        ("m1-m4", "half", "true", "m1-m4"),
        ("m5", "float", "false", "m1-m4"),
    ],
)
def test_the_layouts_are_the_published_ones(setting, element, relaxed, layout):
    header = f"""{HEADER}
    template <typename T> void list(const thread T& tensor, device int* out) {{
        for (ushort slot = 0; slot < tensor.get_capacity(); slot++) {{
            out[2 * slot] = tensor.get_multidimensional_index(slot)[0];
            out[2 * slot + 1] = tensor.get_multidimensional_index(slot)[1];
        }}
    }}
    """
    source = f"""
        matmul2d<matmul2d_descriptor(16, 32, 16, false, true, {relaxed}), execution_simdgroup> op;
        auto a = op.get_left_input_cooperative_tensor<{element}, {element}, float>();
        auto b = op.get_right_input_cooperative_tensor<{element}, {element}, float>();
        list(a, out + 80 * i);
        list(b, out + 80 * i + 16);
        auto c = op.get_destination_cooperative_tensor<decltype(a), decltype(b), float>();
        list(c, out + 80 * i + 48);
    """
    run = sim.Run(fragment_layout=setting)
    out = launch(source, header, threads=32, size=32 * 80, dtype=mx.int32, run=run)
    assert list(map(tuple, out.reshape(-1, 2).tolist())) == [
        published_place(layout, operand, lane, slot)
        for lane in range(32)
        for operand, slots in (("left", 8), ("right", 16), ("destination", 16))
        for slot in range(slots)
    ]


def test_reductions_and_a_destination_reused_as_an_input():
    """Attention's shape: scores less their row's maximum, times values."""
    a, b, v = whole_numbers((16, 16)), whole_numbers((16, 32)), whole_numbers((32, 16))
    a, b = -mx.abs(a) - 1, mx.abs(b) + 1
    source = """
        auto x = tensor((device float*)a, Sizes(16, 16));
        auto y = tensor((device float*)b, Sizes(32, 16));
        using X = decltype(x);
        matmul2d<matmul2d_descriptor(16, 32, 16, false, false, true), execution_simdgroup> first;
        auto scores = first.get_destination_cooperative_tensor<X, X, float>();
        auto rows = first.get_row_reduction_destination_cooperative_tensor<X, X, float>();
        auto columns = first.get_column_reduction_destination_cooperative_tensor<X, X, float>();
        auto line = [&](int at, int size) { return tensor(out + at, dextents<int, 1>(size)); };
        auto zeros = line(256, 16), sums = line(272, 32), least = line(304, 32);
        first.run(x, y, scores);
        reduce_rows(scores, rows, reduction_operation::max);
        rows.store(zeros);
        reduce_columns(scores, columns);
        columns.store(sums);
        reduce_columns(scores, columns, reduction_operation::min);
        columns.store(least);
        const float lowest = reduction_operation_identity<float>::max_identity;
        reduce_rows(scores, rows, reduction_operation::max, lowest);
        if (!is_iterator_compatible(scores, rows)) return;
        for (auto at = scores.begin(); at != scores.end(); at++) *at -= *rows.map_iterator(at);

        matmul2d<matmul2d_descriptor(16, 16, 32, false, false, true), execution_simdgroup> second;
        if (!second.is_compatible_as_left_input<float, float, float>(scores)) return;
        auto weights = second.get_left_input_cooperative_tensor<float, float, float>(scores);
        auto values = tensor((device float*)v, Sizes(16, 32)), result = tensor(out, Sizes(16, 16));
        second.run(weights, values, result);
    """
    scores = f64(a) @ f64(b)
    shifted = (scores - scores.max(1, keepdims=True)) @ f64(v)
    # Every score is negative, so a maximum from the default identity is 0.
    expected = np.concatenate([shifted.ravel(), np.zeros(16), scores.sum(0), scores.min(0)])
    for run in runs():
        assert (
            f64(launch(source, HEADER, threads=32, size=336, run=run, a=a, b=b, v=v)) == expected
        ).all()


def product(types, a, b, dtype, macos="27", relaxed="false", depth=128):
    """A (16, depth) times the transpose of B, whose bytes hold (16, depth) elements."""
    left, right, result = (f"Matrix<device {name}>" for name in types.split())
    source = f"""
        {left} x(({left}::data_handle_type)a, Sizes({depth}, 16));
        {right} y(({right}::data_handle_type)b, Sizes({depth}, 16));
        {result} z(out, Sizes(16, 16));
        matmul2d<matmul2d_descriptor(16, 16, -1, false, true, {relaxed}), execution_simdgroup> op;
        op.run(x, y, z);
    """
    run = sim.Run(macos=macos)
    out = launch(source, HEADER, threads=32, size=256, dtype=dtype, run=run, a=a, b=b)
    return np.array(out if dtype == mx.int32 else out.astype(mx.float32)).reshape(16, 16)


def test_relaxed_precision_keeps_ten_fraction_bits():
    a, b = mx.full((16, 128), 1 + 2.0**-10 + 3 * 2.0**-12), mx.eye(16, 128)
    assert (product("float float float", a, b, mx.float32) == a[0, 0].item()).all()
    assert (product("float float float", a, b, mx.float32, relaxed="true") == 1 + 2.0**-10).all()


def test_integer_sums_are_exact_past_24_bits():
    a = mx.random.randint(200, 256, (16, 512)).astype(mx.uint8)
    exact = np.array(a).astype(np.int64) @ np.array(a).astype(np.int64).T
    assert exact.min() > 2**24
    assert (product("uint8_t uint8_t int", a, a, mx.int32, "26.4", depth=512) == exact).all()


def test_a_16_bit_destination_is_rounded_once():
    a, b = whole_numbers((16, 128), mx.bfloat16, 0), whole_numbers((16, 128), mx.int8, 0)
    exact = mx.array(f64(a) @ f64(b).T, mx.float32)
    assert (
        product("bfloat int8_t bfloat", a, b, mx.bfloat16) == f64(exact.astype(mx.bfloat16))
    ).all()


E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
PACKED = {
    "int4b_format": (4, [*range(8), *range(-8, 0)]),
    "uint2b_format": (2, range(4)),
    "metal_fp4_e2m1_format": (4, E2M1 + [-x for x in E2M1]),
    "metal_fp8_e4m3_format": (8, f64(mx.from_fp8(mx.arange(127).astype(mx.uint8), mx.float32))),
    "metal_fp8_e5m2_format": (8, (np.arange(124, dtype=np.uint16) << 8).view(np.float16)),
}


@pytest.mark.sweep(keep=["int4b", "e4m3"])
@pytest.mark.parametrize("name", PACKED)
def test_packed_formats_decode(name):
    bits, values = PACKED[name]
    depth, per_byte = 1024 // bits, 8 // bits
    codes = np.arange(16 * depth).reshape(depth, 16).T % len(values)
    packed = (codes.reshape(16, 128, per_byte) << bits * np.arange(per_byte)).sum(-1)
    a, b = mx.eye(16, depth, dtype=mx.float16), mx.array(packed.astype(np.uint8, order="C"))
    out = product(f"half {name} float", a, b, mx.float32, depth=depth)
    assert (out == np.array(values)[codes[:, :16]].T).all()


def test_elements_of_an_inline_tensor():
    source = """
        auto x = tensor((device float*)a, Sizes(4, 1), array<int, 2>{1, 8});
        auto y = tensor(out, Sizes(2, 2));
        y.set(x.get(2, 5), 0, 0);
        y.set(x.get(4, 0), 1, 0);
        y.set(9, 2, 1);
        y[{0, 1}] = x.slice(1, 0)[{2, 0}];
        y[{1, 1}] = x.slice(1, 0).get_extent(0) + 10 * x.get_stride(1);
    """
    assert launch(source, HEADER, size=4, a=mx.arange(8.0) + 1).tolist() == [3, 0, 4, 83]


def test_an_unknown_layout_is_refused():
    with pytest.raises(ValueError, match="fragment_layout"):
        sim.Run(fragment_layout="m6")
