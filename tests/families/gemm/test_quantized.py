"""`quantized_matmul` and `gather_qmm`, against float64 and against MLX."""

import functools
import itertools
import math

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mlx_steelkit as sk
from mlx_steelkit.core.quantized import Format
from mlx_steelkit.families.gemm import planner
from mlx_steelkit.families.gemm.problem import Gemm
from mlx_steelkit.runtime.samples import Storage, stored_as
from tests.support import reference
from tests.support.formats import (
    EVERY_FORMAT,
    MXFP4,
    MXFP8,
    NVFP4,
    Q4,
    Coded,
    assert_equal,
    exact_and_bound,
    exact_weight,
    integers,
    multiply,
    stock_route,
    stored,
    wide,
)
from tests.support.harness import FLOATS, GPU, assert_within, needs_gpu, on, seeded
from tests.support.strategies import broadcastable, operands, sizes

BF16 = mx.bfloat16
Q3 = Format("affine", 3, 32)


def oriented(values, transpose):
    return values.swapaxes(-1, -2) if transpose else values


@st.composite
def weights(draw, format, shape, dtype):
    """Each of its arrays lies in memory in its own way."""
    random = np.random.default_rng(draw(st.integers(0, 99)))
    *lines, length = shape

    def array(last, dtype, values):
        operand = draw(operands((*lines, last), dtype))
        with mx.stream(mx.cpu):
            return operand.holding(values(operand.stored))

    def words(shape):
        # Clearing each byte's lowest bit leaves out E4M3's NaN.
        return random.integers(0, 2**32, shape, "u4") & (
            0xFEFEFEFE if format == MXFP8 else 2**32 - 1
        )

    packed, groups = array(length * format.bits // 32, mx.uint32, words), length // format.group
    if format.is_affine:
        scales = array(groups, dtype, lambda s: random.standard_normal(s, "f4") / 2**format.bits)
        biases = array(groups, dtype, lambda s: random.standard_normal(s, "f4"))
    else:
        low, high = {"mxfp4": (122, 129), "mxfp8": (116, 122), "nvfp4": (1, 0x40)}[format.mode]
        scales, biases = (
            array(groups, mx.uint8, lambda s: random.integers(low, high, s, "u1")),
            None,
        )
    return sk.Quantized(packed, scales, biases, format.group, format.bits, format.mode)


@st.composite
def factors(draw, formats, dtypes, transposes, x_batch, w_batch):
    """With `x_batch` None, x is a vector."""
    format, transpose = draw(st.sampled_from(formats)), draw(st.sampled_from(transposes))
    lines, length = draw(sizes), format.group * draw(st.sampled_from([3, 1, 2, 9, 4, 5, 8, 0]))
    k = length if transpose else lines
    dtype = other = draw(st.sampled_from(dtypes))
    if format.is_affine and draw(st.integers(0, 4)) == 4:
        other = draw(st.sampled_from([mx.int8, *dtypes]))
    x = draw(operands((k,) if x_batch is None else (*x_batch, draw(sizes), k), other))
    with mx.stream(mx.cpu):
        return x.build(), draw(weights(format, (*w_batch, lines, length), dtype)), transpose


batches = st.lists(st.sampled_from([2, 3, 1]), max_size=2).map(tuple)


@st.composite
def products(draw, formats, dtypes, transposes=(True, False)):
    batch = draw(batches)
    x_batch = None if draw(st.integers(0, 7)) == 7 else draw(broadcastable(batch))
    return *draw(factors(formats, dtypes, transposes, x_batch, draw(broadcastable(batch)))), {}


@st.composite
def gathers(draw, formats, dtypes):
    batch, random = draw(batches), np.random.default_rng(draw(st.integers(0, 99)))
    picked = draw(st.sampled_from([["rhs"], ["lhs", "rhs"], ["lhs"], []]))
    own = {
        side: draw(batches if side in picked else broadcastable(batch)) for side in ("lhs", "rhs")
    }
    x, w, transpose = draw(factors(formats, dtypes, (True, False), *own.values()))
    if w.mode == "nvfp4" and draw(st.booleans()):
        w = w._replace(global_scale=stored(random.uniform(100, 3000, own["rhs"]), mx.float32))
    options = {"rhs_indices": None}
    for side in picked:
        indices = np.asarray(random.integers(0, math.prod(own[side]), draw(broadcastable(batch))))
        if picked == ["rhs"] and draw(st.booleans()):
            indices = np.sort(np.resize(indices, math.prod(batch))).reshape(batch)
            options["sorted_indices"] = True
        kind = draw(st.sampled_from([mx.uint32, mx.int32, mx.uint8, mx.int64]))
        options[f"{side}_indices"] = stored(indices, kind)
    return x, w, transpose, options


def mlx_in_float32(x, w, transpose, options):
    """With what MLX lacks made up for: a broadcast matrix x, and global scales on a CPU."""
    factor, w = w.global_scale, w._replace(global_scale=None)
    rhs, batch = options.get("rhs_indices"), w.packed.shape[:-2]
    if x.ndim < 3 and batch and rhs is None and options.get("lhs_indices") is None:
        y = mlx_in_float32(x.reshape(1, -1, x.shape[-1]), w, transpose, options)
        y = y if x.ndim == 2 else y[..., 0, :]
    else:
        w = w._replace(
            **{k: mx.contiguous(v) for k, v in w._asdict().items() if type(v) is mx.array}
        )
        y = multiply(mx.contiguous(x.astype(mx.float32)), w, transpose, mx, **options)
    if factor is None:
        return y
    return y * (factor if rhs is None else factor.reshape(-1)[rhs])[..., None, None] / 2688


def assert_agreement(kit, x, w, transpose, options):
    with kit() as plans:
        result = multiply(x, w, transpose, **options)
    (plan,) = plans
    empty = result.size == 0 or x.shape[-1] == 0
    assert (plan.layer == "stock") == (empty or "policy" in plan.reason)
    assert result.dtype == (mx.result_type(x, w.scales) if w.mode == "affine" else x.dtype)

    def product(x, values):
        lhs, rhs = (reference.as_numpy(options.get(f"{side}_indices")) for side in ("lhs", "rhs"))
        return reference.gathered(x, oriented(values, transpose), lhs, rhs)

    with mx.stream(mx.cpu):
        exact, bound = exact_and_bound(product, wide(x), Coded.of(w), result.dtype, plan)
        assert_within(result, exact, bound)
        if not empty:
            assert_within(result, wide(mlx_in_float32(x, w, transpose, options)), 2 * bound)


@pytest.mark.sweep
@on("m3-max", "m5-max", gpu=False)
@pytest.mark.parametrize("op", [products, gathers])
def test_products_agree_with_float64_and_mlx(target, op):
    @seeded(f"{target} {op.__name__}")
    @given(op(EVERY_FORMAT[::-1], FLOATS))
    def agree(case):
        assert_agreement(target.kit, *case)

    agree()


@pytest.mark.sweep(keep=["products"])
@pytest.mark.parametrize("op", [products, gathers])
def test_the_stock_route_agrees(op):
    """In float32, where MLX's rounding is within a kit kernel's."""

    @seeded(op.__name__)
    @settings(max_examples=10 * settings.default.max_examples)
    @given(op(EVERY_FORMAT[::-1], [mx.float32]))
    def agree(case):
        assert_agreement(stock_route, *case)

    agree()


@pytest.mark.parametrize("target", [pytest.param(GPU, marks=needs_gpu)], ids=str)
@pytest.mark.parametrize(("format", "transpose"), [(Q3, True), (NVFP4, False)], ids=str)
def test_products_agree_on_a_gpu(target, format, transpose):
    """On one schedule, since a GPU takes seconds to compile each."""
    problem = Gemm("quantized_matmul", 64, 256, 256, "bfloat16", weight=transpose, format=format)
    schedule = planner.plans(problem, target.chip)[0].schedule._replace(parts=1)

    @seeded(str(format))
    @settings(max_examples=3 * settings.default.max_examples)
    @given(products([format], [BF16], [transpose]))
    def agree(case):
        assert_agreement(functools.partial(target.kit, schedule), *case)

    agree()


def assert_exact(target, x, w, transpose=True, arrays=None, **options):
    """Returns the plan. `arrays` are x and w, where they lie in some special way."""
    lhs, rhs = (options.get(f"{side}_indices") for side in ("lhs", "rhs"))
    options = {k: mx.array(v) if isinstance(v, np.ndarray) else v for k, v in options.items()}
    with target.kit() as plans:
        arrays = arrays or (stored(x, BF16), w.quantized(BF16))
        result = multiply(*arrays, transpose, out_dtype=mx.float32, **options)
    assert_equal(result, reference.gathered(x, oriented(w.values, transpose), lhs, rhs))
    (plan,) = plans
    assert plan.layer != "stock"
    return plan


@pytest.mark.sweep(keep=["3-True-m3-max"])
@on("m3-max", "m5-max")
@pytest.mark.parametrize(("rows", "transpose"), [(3, True), (9, True), (9, False)])
def test_each_array_in_each_layout(target, rows, transpose):
    w = exact_weight(Q3, (37, 160))
    x = integers((rows, 160 if transpose else 37))
    usual = [stored(x, BF16), *w.quantized(BF16)[:3]]
    storages = [Storage("rows", 1), Storage("rows", 2), Storage("columns", 1), Storage("strided")]
    for i, storage in itertools.product(range(4), [*storages, "reversed"]):
        values, arrays = np.array(usual[i]) if i == 1 else wide(usual[i]), list(usual)
        if storage == "reversed":
            arrays[i] = stored(values[::-1, ::-1].copy(), usual[i].dtype)[::-1, ::-1]
        else:
            arrays[i] = stored_as(values, storage, usual[i].dtype)
        assert_exact(target, x, w, transpose, (arrays[0], sk.Quantized(*arrays[1:], 32, 3)))


@pytest.mark.sweep(keep=["m3-max"])
@on("m3-max", "m5-max", gpu=False)
@pytest.mark.parametrize(
    ("format", "x", "w", "transpose"),
    [
        (Format("affine", 1, 32), (32,), (1, 32), True),
        (Format("affine", 1, 32), (2, 1, 32), (2, 3, 32), True),
        (Format("affine", 1, 32), (2, 1, 32), (2, 5, 32), True),
        (Q4, (64,), (4, 64), True),
        (Q4, (2, 1, 64), (2, 3, 64), True),
        (NVFP4, (1, 2), (2, 16), False),
        (NVFP4, (2, 1, 1, 1), (3, 1, 16), False),
    ],
    ids=str,
)
def test_arrays_of_under_eight_elements(target, format, x, w, transpose):
    assert_exact(target, integers(x), exact_weight(format, w), transpose)


@pytest.mark.sweep(keep=["m3-max"])
@on("m3-max", "m5-max", gpu=False)
@pytest.mark.parametrize("x", [(64,), (3, 64)], ids=str)
def test_a_lone_x_meets_every_matrix(target, x):
    """MLX would use only the first."""
    assert_exact(target, integers(x), exact_weight(Q4, (2, 9, 64)))


@on("m3-max", "m5-max")
@pytest.mark.parametrize(("x", "n"), [((0, 64), 5), ((2, 0, 64), 5), ((3, 64), 0), ((3, 0), 5)])
@pytest.mark.parametrize("format", [Q4, MXFP4], ids=str)
def test_empty_products(target, format, x, n):
    w = exact_weight(format, (2, n, x[-1])).quantized(BF16)
    for options in ({}, {"rhs_indices": mx.array([1, 1]), "sorted_indices": True}):
        with target.kit():
            result = multiply(stored(np.ones(x), BF16), w, **options)
        assert result.dtype == BF16
        assert_equal(result, np.zeros((2, x[-2], n)))


@pytest.mark.sweep(keep=["m3-max"])
@on("m3-max", "m5-max", gpu=False)
@pytest.mark.parametrize(
    ("format", "rows", "k", "transpose"),
    [(Format("affine", 5, 128), 2, 37 * 128, True), (NVFP4, 9, 2064, True), (Q4, 9, 2051, False)],
    ids=str,
)
def test_split_k_cuts_between_groups(target, format, rows, k, transpose):
    w = exact_weight(format, (11, k) if transpose else (k, 64))
    assert assert_exact(target, integers((rows, k)), w, transpose).parts > 1


UNEVEN = np.repeat([0, 2, 3, 5], [70, 1, 0, 9]).astype(np.uint32)


@pytest.mark.sweep(keep=["True-m3-max", "False-m3-max"])
@on("m3-max", "m5-max")
@pytest.mark.parametrize("is_sorted", [True, False])
def test_uneven_experts_and_indices_out_of_range(target, is_sorted):
    w, x = exact_weight(NVFP4, (6, 40, 48), global_scale=True), integers((80, 1, 48))
    indices = UNEVEN.astype(np.int32)
    plan = assert_exact(target, x, w, rhs_indices=indices, sorted_indices=is_sorted)
    assert plan.kernel == ("sorted_gather" if is_sorted else "gather")

    expected = x @ w.values[indices].swapaxes(1, 2)
    indices[[0, 1, -2, -1]], expected[[0, 1, -2, -1]] = [-(2**31), -1, 6, 2**31 - 1], np.nan
    options = {"rhs_indices": mx.array(indices), "sorted_indices": is_sorted}
    with target.kit():
        result = multiply(stored(x, BF16), w.quantized(BF16), out_dtype=mx.float32, **options)
    assert_equal(result, expected)


@on("m3-max", gpu=False)
def test_a_false_promise_of_order_stays_in_bounds(target):
    w, x = exact_weight(NVFP4, (6, 40, 48), global_scale=True), integers((80, 1, 48))
    indices = mx.array(np.random.default_rng(0).integers(-3, 9, 80, np.int32))
    options = {"rhs_indices": indices, "sorted_indices": True, "out_dtype": mx.float32}
    with target.kit(allow_unwritten=True) as plans:
        multiply(stored(x, BF16), w.quantized(BF16), **options)
    assert plans[0].kernel == "sorted_gather"


@pytest.mark.sweep(keep=["m3-max"])
@on("m3-max", "m5-max")
def test_both_indices_untransposed(target):
    w, x = exact_weight(MXFP8, (2, 2, 37, 96)), integers((3, 9, 37))
    lhs, rhs = np.array([[2], [0]], np.uint8), np.array([3, 0, 2])
    assert assert_exact(target, x, w, False, lhs_indices=lhs, rhs_indices=rhs).kernel == "gather"


@pytest.mark.sweep
@on("m3-max", "m5-max")
def test_a_ragged_size_past_2_to_the_15(target):
    w, x = exact_weight(Q4, (4, 64, 64)), integers((32802, 1, 64))
    indices = np.repeat(np.arange(4, dtype=np.uint32), [3, 32770, 0, 29])
    with target.kit(checked=False) as plans:
        options = {"rhs_indices": mx.array(indices), "sorted_indices": True}
        result = multiply(stored(x, BF16), w.quantized(BF16), **options)
    assert plans[0].kernel == "sorted_gather"
    every = np.einsum("rk,enk->ern", x[:, 0], w.values, optimize=True)
    assert_equal(result, every[indices, range(len(indices)), None])


@pytest.mark.sweep
@on("m3-max", "m5-max")
@pytest.mark.parametrize("format", [Format("affine", 4, 32), MXFP4], ids=str)
def test_a_k_tail_under_sorted_indices(target, format):
    for k in (32, 96):
        w, x = exact_weight(format, (6, 64, k)), integers((80, 1, k))
        plan = assert_exact(target, x, w, rhs_indices=UNEVEN, sorted_indices=True)
        assert plan.kernel == "sorted_gather"


@pytest.mark.sweep(keep=["m3-max"])
@on("m3-max", "m5-max")
def test_n_below_or_just_past_a_tile(target):
    for n in (4, 33):
        assert_exact(target, integers((4096,)), exact_weight(Q4, (n, 4096)))


@pytest.mark.sweep(keep=["m3-max"])
@on("m3-max", "m5-max")
def test_a_split_smaller_than_a_tile(target):
    assert_exact(target, integers((32, 64)), exact_weight(NVFP4, (64, 64)))


@pytest.mark.sweep(keep=["m3-max"])
@on("m3-max", "m5-max")
def test_an_untransposed_grid_is_rounded_up(target):
    for n in (32, 96):
        w = exact_weight(Format("affine", 4, 32), (1024, n))
        assert_exact(target, integers((1, 1024)), w, False)


@pytest.mark.sweep(keep=["m3-max"])
@on("m3-max", "m5-max")
def test_bfloat16_is_never_narrowed_to_float16(target):
    w = exact_weight(MXFP4, (6, 64, 96))
    w = w._replace(scales=w.scales - 30)
    for rows in (31, 32):
        x, indices = 2.0**17 * integers((rows, 1, 96)), UNEVEN[-rows:]
        assert_exact(target, x, w, rhs_indices=indices, sorted_indices=True)


def blank(format, shape, dtype=BF16):
    return exact_weight(format, shape).quantized(dtype)


def test_dtypes_promote_as_in_mlx():
    kinds = [*FLOATS, mx.int32]
    w, small = blank(Q4, (4, 64)), blank(MXFP4, (4, 64))
    for x_kind, scale_kind, bias_kind in itertools.product(kinds, FLOATS, FLOATS):
        x = mx.ones((2, 64), x_kind)
        mixed = w._replace(scales=w.scales.astype(scale_kind), biases=w.biases.astype(bias_kind))
        for each in (mixed, small)[: 1 + (x_kind in FLOATS)]:
            with sk.policy("kit"):
                (plan,) = sk.explain(multiply, x, each, chip="m3-max")
            assert getattr(mx, plan.problem.result_dtype) == multiply(x, each, True, mx).dtype


def test_the_stock_route_has_mlxs_bits_and_scales_before_it_rounds():
    x, w = stored(integers((3, 128)) / 3, BF16), blank(Q4, (4, 128))
    large = exact_weight(NVFP4, (4, 64))._replace(global_scale=np.array(2688 / 1024))
    with stock_route():
        assert_equal(multiply(x, w), wide(multiply(x, w, True, mx)))
        result = multiply(mx.full((1, 64), 2.0**15, mx.float16), large.quantized(mx.float16))
    assert_equal(result, 2.0**15 * large.values.sum(1)[None])


@pytest.mark.parametrize("format", [Q4, MXFP4, MXFP8, NVFP4], ids=str)
def test_each_modes_defaults_and_numpy_integers(format):
    w, x = exact_weight(format, (4, 64)), integers((2, 64))
    arrays = stored(x, mx.float32), *w.quantized(mx.float32)[:3]
    for layout in ((None, None), (np.int64(format.group), np.int32(format.bits))):
        with stock_route():
            assert_equal(sk.quantized_matmul(*arrays, True, *layout, format.mode), x @ w.values.T)


W, EXPERTS = blank(Q4, (8, 128)), blank(NVFP4, (3, 8, 128))
X, PICKS = mx.zeros((2, 1, 128), BF16), mx.array([2, 0])


@pytest.mark.parametrize(
    ("w", "changes", "message"),
    [
        (W, {"packed": W.packed.astype(mx.int32)}, "w must be packed in uint32, not int32"),
        (W, {"packed": W.packed[0]}, "w must have at least two dimensions"),
        (W, {"packed": W.packed[:, :9]}, "the 9 words in a row of w are not whole groups"),
        (W, {"packed": W.packed[:4]}, r"scales must be \(4, 2\).* w \(4, 16\).* scales \(8, 2\)"),
        (W, {"bits": 8}, r"with bits=8 and group_size=64, scales must be \(8, 1\)"),
        (W, {"group_size": 32}, r"with bits=4 and group_size=32, scales must be \(8, 4\)"),
        (W, {"bits": 2, "group_size": 128}, "last dimension of x .* unpacks to 8 x 256"),
        (W, {"bits": 7}, "bits must be 1, 2, 3, 4, 5, 6 or 8 in affine mode, not 7"),
        (W, {"bits": [4]}, r"bits must be .* not \[4\]"),
        (W, {"group_size": 16}, "group_size must be 32, 64 or 128 in affine mode, not 16"),
        (W, {"mode": "int4"}, "mode must be 'affine', 'mxfp4', 'mxfp8' or 'nvfp4', not 'int4'"),
        (W, {"biases": None}, "affine mode needs biases"),
        (W, {"biases": W.biases[:, :1]}, "biases must have the shape of scales"),
        (W, {"scales": PICKS, "biases": PICKS}, "scales must be floating-point in affine mode"),
        (W, {"global_scale": mx.array(1.0)}, "global_scale goes with nvfp4 mode, not affine"),
        (EXPERTS, {"bits": 8}, "bits must be 4 in nvfp4 mode, not 8"),
        (EXPERTS, {"biases": EXPERTS.scales}, "nvfp4 mode takes no biases"),
        (EXPERTS, {"scales": W.scales}, "scales must be uint8 in nvfp4 mode, not bfloat16"),
        (EXPERTS, {"global_scale": mx.ones(3, BF16)}, "global_scale must be float32, not bfloat16"),
        (EXPERTS, {"global_scale": mx.ones(2)}, r"one entry for each matrix, in shape \(3,\)"),
    ],
)
def test_a_mismatch_is_named(w, changes, message):
    options = {"rhs_indices": PICKS} if w is EXPERTS else {}
    for policy in ("kit", "auto", "stock"):
        with sk.policy(policy), pytest.raises(ValueError, match=message):
            multiply(X, w._replace(**changes), **options)


def test_other_bad_arguments_are_named():
    for error, message, call in [
        (TypeError, "scales must be an mx.array", lambda: multiply(X, W._replace(scales=None))),
        (ValueError, "second to last of w, which unpacks", lambda: multiply(X, W, False)),
        (ValueError, "x and w do not broadcast", lambda: multiply(X, EXPERTS)),
        (ValueError, "floating-point", lambda: multiply(X[0].astype(mx.int8), EXPERTS)),
        (ValueError, "two dimensions", lambda: multiply(X[0, 0], EXPERTS, rhs_indices=PICKS)),
        (ValueError, "must hold integers", lambda: multiply(X, EXPERTS, rhs_indices=PICKS / 1)),
    ]:
        with pytest.raises(error, match=message):
            call()
