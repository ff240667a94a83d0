"""The masked, gather, segmented and gated wirings, against float64 and against MLX."""

import math

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mlx_steelkit as sk
from mlx_steelkit.core.chips import local_chip, parse_chip
from mlx_steelkit.core.schedule import Schedule, Tile
from mlx_steelkit.families.gemm import catalogue, examples, planner
from mlx_steelkit.families.gemm.problem import Gemm, Masking
from mlx_steelkit.runtime.check import check
from mlx_steelkit.runtime.plan import scheduled
from mlx_steelkit.runtime.samples import Storage, stored_as
from tests.support import reference
from tests.support.harness import (
    GPU,
    M5,
    UNIT_ROUNDOFF,
    Target,
    assert_within,
    f64,
    needs_gpu,
    normal,
    on,
    seeded,
)
from tests.support.reference import as_numpy

everywhere = on("m3-max", "m5-max")
SIZES = st.sampled_from([1, 3, 20, 33, 64, 70, 130])
STORAGES = st.builds(
    Storage, st.sampled_from(["rows", "rows", "columns", "strided"]), st.sampled_from([0, 0, 1])
)
INTEGERS = st.sampled_from([mx.uint32, mx.uint32, mx.int32, mx.int64])


def view(data, shape, dtype):
    values = np.random.default_rng(shape).standard_normal(shape, dtype=np.float32)
    return stored_as(values, data.draw(STORAGES), dtype)


def rng(data):
    return np.random.default_rng(data.draw(st.integers(0, 99)))


def assert_close(result, plans, formula, arrays, depth, kernels, stock=None):
    """Against `formula` in float64, and against MLX's op on the CPU in float32."""
    (plan,) = plans
    assert plan.kernel in kernels
    values = [as_numpy(x) for x in arrays]
    exact = formula(*values)
    sizes = formula(*(x if x is None or x.dtype != np.float64 else abs(x) for x in values))
    summing = ((depth + 8) * 2.0**-23 + ("TF32" in plan.reason) * 2.0**-9) * sizes
    bound = summing + UNIT_ROUNDOFF[result.dtype] * (abs(exact) + summing) + 2.0**-25
    assert_within(result, exact, bound)
    if stock:
        with mx.stream(mx.cpu):
            wide = (
                x if x is None or "float" not in str(x.dtype) else x.astype(mx.float32)
                for x in arrays
            )
            assert_within(result, f64(stock(*wide)), bound + summing)


@pytest.mark.sweep
@everywhere
@pytest.mark.parametrize("stream", range(2))
def test_masked_products(target, stream):
    @seeded(f"masked {target} {stream}")
    @given(st.data(), SIZES, SIZES, st.sampled_from([5, 64, 100, 192]), st.sampled_from([32, 64]))
    def agree(data, m, n, k, block):
        dtype, batch = (
            data.draw(st.sampled_from(target.dtypes)),
            data.draw(st.sampled_from([(), (2,)])),
        )
        a, b, random = view(data, (*batch, m, k), dtype), view(data, (k, n), dtype), rng(data)
        kinds = data.draw(
            st.tuples(*[st.sampled_from([None, "bool", "bool", "float"])] * 3).filter(any)
        )
        masks = []
        for kind, sizes in zip(kinds, ((m, n), (m, k), (k, n)), strict=True):
            grid = (*batch, *(math.ceil(size / block) for size in sizes))
            live = random.random(grid[data.draw(st.sampled_from([0, 0, -2, -1])) :]) < 0.7
            scales = mx.array(live * random.standard_normal(live.shape)).astype(dtype)
            masks.append({None: None, "bool": mx.array(live), "float": scales}[kind])
        with target.kit() as plans:
            result = sk.block_masked_mm(a, b, block, *masks)
        assert_close(
            result,
            plans,
            lambda a, b, *masks: reference.masked(np, a, b, block, *masks),
            [a, b, *masks],
            k,
            {"masked"},
            lambda a, b, *masks: mx.block_masked_mm(
                mx.contiguous(a), mx.contiguous(mx.broadcast_to(b, (*batch, k, n))), block, *masks
            ),
        )

    agree()


@pytest.mark.sweep
@everywhere
def test_gathered_products(target):
    @seeded(f"gather {target}")
    @given(st.data(), SIZES, SIZES, SIZES, st.sampled_from(["lhs", "rhs", "both"]))
    def agree(data, m, n, k, sides):
        dtype, random = data.draw(st.sampled_from(target.dtypes)), rng(data)
        batches = st.sampled_from([(), (3,), (2, 3)])
        a, b = (
            view(data, (*data.draw(batches), m, k), dtype),
            view(data, (*data.draw(batches), k, n), dtype),
        )

        def indices(x):
            shape = data.draw(st.sampled_from([(), (3,), (2, 1)]))
            return mx.array(random.integers(0, math.prod(x.shape[:-2]), shape)).astype(
                data.draw(INTEGERS)
            )

        lhs, rhs = indices(a) if sides != "rhs" else None, indices(b) if sides != "lhs" else None
        with target.kit() as plans:
            result = sk.gather_mm(a, b, lhs, rhs)
        assert_close(
            result,
            plans,
            reference.gathered,
            [a, b, lhs, rhs],
            k,
            {"gather"},
            lambda a, b, *indices: mx.gather_mm(mx.contiguous(a), mx.contiguous(b), *indices),
        )

    agree()


@pytest.mark.sweep
@everywhere
def test_sorted_experts(target):
    counts = st.lists(st.sampled_from([0, 0, 1, 5, 17, 64, 150]), min_size=1, max_size=5)

    @seeded(f"sorted {target}")
    @given(
        st.data(),
        counts.filter(lambda c: sum(c) >= 2 * len(c)),
        st.sampled_from([1, 1, 3]),
        SIZES,
        SIZES,
    )
    def agree(data, counts, m, n, k):
        dtype, is_layer = data.draw(st.sampled_from(target.dtypes)), data.draw(st.booleans())
        indices = mx.array(np.repeat(np.arange(len(counts)), counts)).astype(data.draw(INTEGERS))
        x, w = view(data, (len(indices), m, k), dtype), view(data, (len(counts), n, k), dtype)
        bias = view(data, (len(counts), n), dtype) if is_layer else None
        with target.kit() as plans:
            if is_layer:
                result = sk.linear(x, w, bias, indices=indices, sorted_indices=True)
            else:
                result = sk.gather_mm(x, w.swapaxes(1, 2), None, indices, sorted_indices=True)
        assert_close(result, plans, reference.experts, [x, w, bias, indices], k, {"sorted_gather"})

    agree()


@pytest.mark.sweep
@everywhere
def test_segmented_products(target):
    @seeded(f"segmented {target}")
    @given(
        st.data(),
        SIZES,
        SIZES,
        st.sampled_from([7, 64, 200, 264]),
        st.sampled_from([(), (5,), (2, 2)]),
    )
    def agree(data, m, n, k, batch):
        dtype = data.draw(st.sampled_from(target.dtypes))
        a, b = view(data, (m, k), dtype), view(data, (k, n), dtype)
        ends = rng(data).integers(0, k + 1, (*batch, 2))
        ends = np.sort(ends) if data.draw(st.integers(0, 3)) else ends  # or reversed, and so empty
        segments = mx.array(ends).astype(data.draw(INTEGERS))
        with target.kit() as plans:
            result = sk.segmented_mm(a, b, segments)
        assert_close(
            result,
            plans,
            lambda *arrays: reference.segmented(np, *arrays),
            [a, b, segments],
            k,
            {"segmented"},
            lambda a, b, segments: mx.segmented_mm(mx.contiguous(a), mx.contiguous(b), segments),
        )

    agree()


@pytest.mark.sweep
@everywhere
def test_gated_products(target):
    """With the activation gate - 2 up, whose error has the bound of a product."""

    @seeded(f"gated {target}")
    @given(st.data(), SIZES, SIZES, SIZES, st.sampled_from(["dense", "gather", "sorted"]))
    def agree(data, m, n, k, routing):
        dtype = data.draw(st.sampled_from(target.dtypes))
        experts = () if routing == "dense" else (3,)
        shape = (m + 6, 1, k) if routing == "sorted" else (2, m, k)
        x, indices = view(data, shape, dtype), None
        if experts:
            indices = mx.sort(mx.array(rng(data).integers(0, 3, shape[0]), mx.uint32))
        weights = [view(data, (*experts, n, k), dtype) for _ in range(2)]
        biases = [
            view(data, (*experts, n), dtype) if data.draw(st.booleans()) else None for _ in range(2)
        ]
        with target.kit() as plans:
            result = sk.gated_linear(
                x,
                *weights,
                gate_bias=biases[0],
                up_bias=biases[1],
                activation=lambda gate, up, factor: gate + factor * up,
                operands=(-2.0,),
                indices=indices,
                sorted_indices=routing == "sorted",
            )

        def formula(x, w_gate, w_up, gate_bias, up_bias, indices, factor):
            gate = reference.experts(x, w_gate, gate_bias, indices)
            return gate + factor * reference.experts(x, w_up, up_bias, indices)

        kernels = {"dense": {"fused", "gemv"}, "gather": {"gather"}, "sorted": {"sorted_gather"}}
        arrays = [x, *weights, *biases, indices, mx.array(-2.0)]
        assert_close(result, plans, formula, arrays, k, {f"gated_{k}" for k in kernels[routing]})

    agree()


@on("m3-max")
@pytest.mark.parametrize("side", ["gate_bias", "up_bias"])
def test_either_bias_of_a_gated_product_may_vary_by_row(target, side):
    x, w, bias = mx.ones((2, 5, 32)), mx.ones((16, 32)), mx.arange(160).reshape(2, 5, 16)
    x, w, bias = (each.astype(mx.float16) for each in (x, w, bias))
    with target.kit() as plans:
        result = sk.gated_linear(x, w, w, activation=mx.add, **{side: bias})
    assert result.tolist() == (64 + bias).tolist()
    assert [plan.kernel for plan in plans] == ["gated_fused"]


def wiring_plans(chip, dtype):
    """The tables' plans, and the loops and masks that those leave out."""
    plans = catalogue.every_wiring(chip, dtype)
    for block, kind, rows in (
        (64, dtype, 131),
        (32, dtype, 131),
        (32, "bool", 131),
        (64, dtype, 1),
    ):
        masked = Gemm(
            "block_masked_mm", rows, 131, 195, dtype, wiring=Masking(block, kind, kind, "bool")
        )
        plans += planner.plans(masked, chip)
    plans += planner.plans(examples.problem("gather_mm", (9, 8, 131, 131), dtype), chip)
    plans += planner.plans(examples.problem("gather_mm", (8, 2048, 4096, 131), dtype), chip)
    other = {"fragments": "whole_tile", "whole_tile": "fragments"}
    return plans + [
        scheduled(plan.problem, chip, plan.schedule._replace(loop=other[plan.loop]), "")
        for plan in plans
        if plan.layer == "nax"
    ]


def checks():
    found = [
        (Target(*M5[i % 2].split(":")), plan, ())
        for i, plan in enumerate(wiring_plans(parse_chip("m5-max"), "float16"))
    ]
    found += [
        (GPU, plan, needs_gpu)
        for plan in wiring_plans(local_chip() or parse_chip("h100"), "bfloat16")
    ]
    return [
        pytest.param(target, plan, id=f"{target} {plan.kernel} {plan.schedule}", marks=marks)
        for target, plan, marks in found
    ]


@pytest.mark.sweep(
    keep=["gated_fused steel", "masked nax", "sorted_gather steel", "gather steel gemv"]
)
@pytest.mark.parametrize(("target", "plan"), checks())
def test_every_wiring_is_exact_in_every_loop_and_layout(target, plan):
    run = None if target is GPU else sk.sim.Run(fragment_layout=target.fragment_layout)
    assert check(plan, run) is None


@pytest.mark.sweep(keep=["False-90-m5-max"])
@everywhere
@pytest.mark.parametrize("rows", [2, 90])
@pytest.mark.parametrize("weighted", [False, True])
def test_moe_is_mlx_lms_switch_glu(target, rows, weighted):
    from mlx_lm.models.switch_layers import SwitchGLU

    mx.random.seed(0)
    stock = SwitchGLU(24, 40, 5, bias=True)
    stock.apply(lambda x: (x + 0.1 * mx.random.normal(x.shape)).astype(mx.float16))
    layers = (stock.gate_proj, stock.up_proj, stock.down_proj)
    x, indices = normal((2, rows // 2, 24), mx.float16), mx.random.randint(0, 5, (2, rows // 2, 2))
    scores = mx.random.uniform(shape=indices.shape) if weighted else None
    with target.kit() as plans:
        result = sk.moe(
            x,
            *(each.weight for each in layers),
            indices,
            scores,
            biases=[each.bias for each in layers],
        )
    kernel = "sorted_gather" if rows > 32 else "gather"
    assert [plan.kernel for plan in plans] == [f"gated_{kernel}", kernel]

    with mx.stream(mx.cpu):
        stock.set_dtype(mx.float32)
        expected = stock(x.astype(mx.float32), indices)
        expected = f64((expected * scores[..., None]).sum(-2) if weighted else expected)
    assert result.dtype == mx.float16
    # The hidden values and each expert's output are rounded to float16.
    assert_within(result, expected, 2.0**-9 * abs(expected).max())


@pytest.mark.sweep(keep=["m3-max"])
@everywhere
def test_a_false_block_hides_even_nan(target):
    a, b = mx.ones((128, 128), mx.float16), mx.ones((128, 64), mx.float16)
    a[:64, 64:] = math.nan
    with target.kit():
        result = sk.block_masked_mm(a, b, mask_lhs=mx.array([[True, False], [True, True]]))
    assert (result[:64] == 64).all() and (result[64:] == 128).all()


@pytest.mark.sweep(keep=["kit-m3-max", "stock-m3-max"])
@everywhere
@pytest.mark.parametrize("policy", ["kit", "stock"])
def test_each_matrix_of_a_batch_masks_a_shared_operand_alone(target, policy):
    a, b = mx.ones((2, 33, 5), mx.float16), mx.ones((5, 3), mx.float16)
    with target.kit(), sk.policy(policy):
        result = sk.block_masked_mm(a, b, 32, mask_rhs=mx.array([False, True]).reshape(2, 1, 1))
    assert result[:, 0, 0].tolist() == [0, 5]


@pytest.mark.sweep
@everywhere
def test_masks_over_more_blocks_than_a_simdgroup_has_lanes(target):
    live = np.zeros((5, 70), bool)
    live[0], live[1, 69], live[2, 20:66], live[3, 31:33] = True, True, True, True
    a = mx.broadcast_to(mx.arange(70 * 32) // 32 % 7, (160, 70 * 32)).astype(mx.float16)
    with target.kit():
        result = sk.block_masked_mm(a, mx.ones((70 * 32, 8), mx.float16), 32, None, mx.array(live))
    assert result[::32, 0].tolist() == (32 * live @ (np.arange(70) % 7)).tolist()


@pytest.mark.sweep(keep=["rows-m5-max"])
@everywhere
@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_nan_beside_a_segment_stays_out(target, layout):
    a, b = np.ones((70, 256), np.float32), np.ones((256, 72), np.float32)
    a[:, :13] = a[:, 203:] = b[:13] = b[203:] = np.nan
    a, b = (stored_as(x, Storage(layout), mx.float16) for x in (a, b))
    with target.kit():
        result = sk.segmented_mm(a, b, mx.array([[13, 203], [17, 19], [5, 5], [9, 2]]))
    assert [np.unique(f64(each)).tolist() for each in result] == [[190], [2], [0], [0]]


@pytest.mark.sweep(keep=["kit-m3-max", "stock-m3-max"])
@everywhere
@pytest.mark.parametrize("policy", ["kit", "stock"])
def test_segments_are_clamped_to_k(target, policy):
    a, b = mx.ones((20, 50), mx.float16), mx.ones((50, 20), mx.float16)
    segments = mx.array([[-7, 10], [40, 2**40], [2**33, 2**34]], mx.int64)
    with target.kit(), sk.policy(policy):
        assert sk.segmented_mm(a, b, segments)[:, 3, 4].tolist() == [10, 10, 0]


@pytest.mark.sweep(keep=["False-m3-max", "True-m3-max"])
@everywhere
@pytest.mark.parametrize("is_sorted", [False, True])
def test_an_index_out_of_range_gives_nan_rows(target, is_sorted):
    indices = mx.array([-(2**40), -1, *[0] * 20, *[2] * 20, 3, 2**32], mx.int64)
    x, w = mx.ones((44, 1, 16), mx.float16), mx.ones((3, 24, 16), mx.float16)
    with target.kit():
        result = sk.linear(
            x,
            w,
            w[..., 0],
            epilogue=lambda y: mx.where(y > 0, y, 0),
            indices=indices,
            sorted_indices=is_sorted,
        )
    assert mx.isnan(result[:2]).all() and mx.isnan(result[-2:]).all() and (result[2:-2] == 17).all()


@pytest.mark.sweep(keep=["4-m3-max"])
@everywhere
@pytest.mark.parametrize("experts", [4, 700])
def test_falsely_sorted_indices_stay_in_bounds(target, experts):
    """Every row is written once, by some expert. The simulator checks the rest."""
    indices = mx.array(np.random.default_rng(0).integers(0, experts, 2 * experts + 99), mx.uint32)
    x, w = mx.ones((len(indices), 1, 8), mx.float16), mx.ones((experts, 8, 8), mx.float16)
    w = w * (mx.arange(experts) % 200)[:, None, None].astype(mx.float16)
    with target.kit() as plans:
        unsorted = sk.gather_mm(x, w, None, indices, sorted_indices=True)
        in_order = sk.gather_mm(x, w, None, mx.sort(indices), sorted_indices=True)
    assert {plan.kernel for plan in plans} == {"sorted_gather"}
    assert set(f64(unsorted).flat) <= set(range(0, 1600, 8))
    assert mx.array_equal(in_order[:, 0, 0], 8 * (mx.sort(indices) % 200))


@on("m3-max", gpu=False)
@pytest.mark.parametrize("policy", ["kit", "stock"])
def test_sorted_indices_that_broadcasting_puts_out_of_order(target, policy):
    a, b, indices = normal((2, 4, 1, 16), mx.float32), normal((4, 16, 8), mx.float32), mx.arange(4)
    with target.kit(), sk.policy(policy):
        (result,), (gradient,) = mx.vjp(
            lambda b: sk.gather_mm(a, b, None, indices, sorted_indices=True),
            [b],
            [mx.ones((2, 4, 1, 8))],
        )
    assert_within(result, f64(a) @ f64(b), 1e-5)
    assert_within(gradient, f64(a).sum(0).swapaxes(1, 2).repeat(8, 2), 1e-5)


def test_a_mask_in_the_place_of_the_block_size_is_refused():
    with pytest.raises(TypeError, match="block_size must be an int, not array"):
        sk.block_masked_mm(ones(4, 4), ones(4, 4), mx.array([[False]]))


@pytest.mark.sweep
@everywhere
def test_the_stride_of_an_axis_of_length_one(target):
    x, w = mx.expand_dims(normal((2, 64), mx.float16), 1), normal((4, 64, 128), mx.float16)
    for experts, indices in ((w, [3, 3]), (w[3:], [0, 0])):
        arrays = [x, experts, None, mx.array(indices)]
        with target.kit() as plans:
            result = sk.gather_mm(*arrays, sorted_indices=True)
        assert_close(result, plans, reference.gathered, arrays, 64, {"gather", "sorted_gather"})


@pytest.mark.sweep(keep=["32-m3-max"])
@everywhere
@pytest.mark.parametrize("rows", [31, 32])
def test_gathered_operands_are_not_narrowed_to_float16(target, rows):
    x, w = normal((rows, 1, 64), mx.bfloat16) * 1e5, normal((4, 64, 40), mx.bfloat16) * 1e-3
    arrays = [x, w, None, mx.arange(rows) // 8]
    with target.kit() as plans:
        result = sk.gather_mm(*arrays, sorted_indices=True)
    assert_close(result, plans, reference.gathered, arrays, 64, {"sorted_gather"})


@pytest.mark.sweep
@on("m3-max")
def test_sorted_rows_past_2_to_the_15(target):
    x, w = normal((32802, 1, 64), mx.bfloat16), normal((4, 64, 64), mx.bfloat16)
    with target.kit():
        result = sk.gather_mm(x, w, None, mx.arange(32802) // 8201, sorted_indices=True)
    for expert in range(4):
        rows = slice(8201 * expert, 8201 * (expert + 1))
        exact = f64(x[rows, 0]) @ f64(w[expert])
        assert_within(result[rows, 0], exact, 2.0**-8 * abs(exact) + 1e-3)


@pytest.mark.parametrize("policy", ["kit", "stock"])
def test_vectors_and_empty_shapes_are_as_in_mlx(policy):
    a, b, v = (
        normal((2, 70, 40), mx.float32),
        normal((2, 40, 70), mx.float32),
        normal((40,), mx.float32),
    )
    none, pair = mx.zeros((0,), mx.uint32), mx.array([True, False])
    cases = [
        ("block_masked_mm", v, b, 32, mx.array([1.0, 0.0, 2.0]), pair),
        ("block_masked_mm", a, v, 32, mx.array([True, False, True]), None, pair),
        ("block_masked_mm", a, b, 7),
        ("gather_mm", v, b, None, mx.array([1, 0, 1])),
        ("gather_mm", a, v, mx.array([[1], [0]])),
        ("gather_mm", a, b),
        ("gather_mm", a, b, none, none),
        ("segmented_mm", a[0], b[0], none.reshape(0, 2)),
    ]
    for op, *arguments in cases:
        with sk.simulate(), sk.policy(policy):
            result = getattr(sk, op)(*arguments)
        with mx.stream(mx.cpu):
            assert_within(result, f64(getattr(mx, op)(*arguments)), 1e-4)
    with sk.simulate(), sk.policy(policy):
        bias, indices = mx.ones((2, 70)), mx.array([1, 0])
        result = sk.linear(a[..., :0], a[..., :0], bias, indices=indices, epilogue=mx.exp)
    assert_within(result, np.full((2, 70, 70), math.e), 1e-6)


def ones(*shape, dtype=mx.float32):
    return mx.ones(shape, dtype)


A, W, I = ones(2, 4, 8), ones(3, 6, 8), ones(2, dtype=mx.uint32)  # noqa: E741
BAD_CALLS = [
    (lambda: sk.block_masked_mm(A, ones(8, 4), 16, ones(1, 1)), "block_size must be 32 or 64"),
    (
        lambda: sk.block_masked_mm(A, ones(8, 4), 32, None, ones(2, 2)),
        r"mask_lhs must .* \(2, 1, 1\)",
    ),
    (lambda: sk.block_masked_mm(A * 1j, ones(8, 4), 32, ones(1)), "real floating-point"),
    (lambda: sk.gather_mm(A, ones(8, 4), ones(2)), "lhs_indices must hold integers, not float32"),
    (lambda: sk.gather_mm(A, ones(8, 4), I, mx.arange(3)), "lhs_indices and rhs_indices do not"),
    (lambda: sk.gather_mm(A, ones(0, 8, 4), None, I), "b has no matrices"),
    (lambda: sk.segmented_mm(A, ones(8, 4), I), "must be matrices"),
    (lambda: sk.segmented_mm(A[0], ones(9, 4), I), "last dimension of a must match"),
    (lambda: sk.segmented_mm(A[0], ones(8, 4), I[:1]), r"segments must be \(\.\.\., 2\)"),
    (lambda: sk.linear(A[0], W, indices=I), r"x must be \(\.\.\., M, K\)"),
    (lambda: sk.linear(A, W[0], indices=I), r"w must be \(experts, out, in\)"),
    (lambda: sk.linear(A, W, ones(6), indices=I), r"bias must be \(experts, out\)"),
    (lambda: sk.gated_linear(A, W[0], W[0, :5]), "w_up must have the shape of w_gate"),
    (lambda: sk.gated_linear(A, W[0], W[0], up_bias=ones(5)), "up_bias must broadcast"),
    (lambda: sk.gated_linear(A, W[0], W[0], operands=(A,)), "there is none"),
    (lambda: sk.moe(A, W, W, W, ones(2, 4, 1, dtype=mx.int32)), r"w_down \(experts, out, hidden\)"),
    (lambda: sk.moe(A, W, W, W.swapaxes(1, 2), I), "same leading dimensions"),
    (lambda: sk.moe(A[0, 0], W, W, W.swapaxes(1, 2), I, ones(3)), "weights must have the shape"),
    (lambda: sk.moe(A[0, 0], W, W, W.swapaxes(1, 2), I, biases=(None,)), "tuple of three"),
    (lambda: sk.moe(ones(5), W, W, W.swapaxes(1, 2), I), r"\[moe\] x \(5,\) must end in"),
    (lambda: sk.moe(ones(8), W, W, W.swapaxes(1, 2), ones(2)), r"\[moe\] indices must hold"),
    (lambda: sk.moe(ones(8), W, W, W.swapaxes(1, 2), I, biases=(None, None, W)), r"biases\[2\]"),
]


@pytest.mark.parametrize(("call", "message"), BAD_CALLS, ids=[each[1] for each in BAD_CALLS])
def test_a_bad_argument_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.sweep(keep=["m3-max"])
@pytest.mark.parametrize("chip", ["m3-max", "m5-max"])
def test_masked_blocks_are_neither_loaded_nor_multiplied(chip):
    a, b = mx.ones((256, 512), mx.float16), mx.ones((512, 128), mx.float16)
    mask = mx.arange(32).reshape(4, 8) % 4 == mx.arange(4)[:, None]
    with sk.simulate(chip) as run:
        sk.block_masked_mm(a, b, mask_lhs=mask)
    (launch,) = run.launches
    assert launch.counters.mma_flops == 2 * 256 * 128 * 512 // 4
    with Target(chip).kit(Schedule(*launch.plan.schedule)):
        dense = sk.sim.run.current()
        sk.matmul(a, b)
    for name in "ab":
        assert launch.counters.buffers[name][0] == dense.launches[0].counters.buffers[name][0] / 4


@pytest.mark.sweep(keep=["1-m3-max"])
@pytest.mark.parametrize("chip", ["m3-max", "m5-max"])
@pytest.mark.parametrize("rows", [1, 100])
def test_a_fused_call_is_one_launch_that_writes_only_its_result(chip, rows):
    x, w = normal((rows, 64), mx.float16), normal((96, 64), mx.float16)
    with sk.simulate(chip) as run:
        results = [sk.gated_linear(x, w, w), sk.linear(x, w, w[:, 0], epilogue=nn.gelu)]
    written = [launch.counters.device_written for launch in run.launches]
    assert written == [result.nbytes for result in results]
    gate = f64(x) @ f64(w).T
    assert_within(results[0], gate * gate / (1 + np.exp(-gate)), 2.0**-10 * gate * gate + 1e-4)


def test_a_tile_that_does_not_divide_the_block_is_refused_in_words():
    schedule = Schedule("steel", "staged", Tile(64, 64, 16, 2, 2))
    with pytest.raises(sk.sim.CompileError, match="BM must divide"), Target("m1").kit(schedule):
        sk.block_masked_mm(ones(64, 64), ones(64, 64), 32, None, ones(2, 2))
