"""Operands, look-ups and result dtypes, on every product and route. All values are exact."""

import re

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import mlx_steelkit as sk
from mlx_steelkit.core.layers import METAL_BUFFERS
from mlx_steelkit.families.gemm.source.kernels import kernels
from mlx_steelkit.families.gemm.source.variant import variant_of
from mlx_steelkit.runtime.samples import Storage, stored_as
from mlx_steelkit.tracer.lowering import MAX_ARRAYS
from mlx_steelkit.tracer.size import drawn
from tests.support import reference
from tests.support.harness import GPU, Target, f64, needs_gpu, on

STORAGES = [Storage("rows"), Storage("columns", 1), Storage("strided", 1)]


def whole(shape, dtype=mx.float16, seed=0, storage=STORAGES[0]):
    low = 0 if dtype == mx.bool_ or mx.issubdtype(dtype, mx.unsignedinteger) else -2
    values = np.random.default_rng([seed, *shape]).integers(low, 3, shape)
    return stored_as(np.asarray(values), storage, dtype)


def wide(x):
    return x.astype(mx.float32) if mx.issubdtype(x.dtype, mx.floating) else x


def assert_exact(result, formula, *arrays):
    with mx.stream(mx.cpu):
        expected = formula(*map(wide, arrays)).astype(result.dtype)
        assert result.shape == expected.shape
        np.testing.assert_array_equal(f64(result), f64(expected))


def gated(x, gate, up, gate_bias, up_bias, indices=None, *, epilogue, **options):
    return sk.gated_linear(
        x,
        gate,
        up,
        gate_bias=gate_bias,
        up_bias=up_bias,
        indices=indices,
        sorted_indices=indices is not None,
        activation=lambda gate, up, *operands: epilogue(gate - 2 * up, *operands),
        **options,
    )


def gated_sums(x, gate, up, gate_bias, up_bias, indices=None):
    return reference.experts(x, gate - 2 * up, gate_bias - 2 * up_bias, indices)


MASKS = (mx.array([[True, False], [True, True]]), mx.array([[[True, False]], [[True, True]]]))
LHS, RHS = mx.array([[1], [0]]), mx.array([2, 0, 2])
SORTED = mx.array(np.repeat([0, 2, 3], [70, 1, 9]).reshape(2, 40))
SEGMENTS = mx.array([[0, 0], [3, 50], [20, 70]])

# The kernel that each must get, the call, its sums in plain MLX, and the shapes that both take.
ROUTES = {
    "fused": ("fused", sk.matmul, mx.matmul, [(2, 70, 24), (24, 72)]),
    "split_k": (
        "split_k",
        lambda a, b, c, **fused: sk.addmm(c, a, b, 0.5, -2.0, **fused),
        lambda a, b, c: 0.5 * (a @ b) - 2 * c,
        [(2, 20, 16384), (16384, 24), (20, 1)],
    ),
    "gemv": ("gemv", sk.linear, reference.experts, [(1, 1, 64), (72, 64), (72,)]),
    "gemv_split_k": ("gemv_split_k", sk.matmul, mx.matmul, [(32768,), (32768, 9)]),
    "gated": ("gated_fused", gated, gated_sums, [(2, 70, 24), (72, 24), (72, 24), (72,), (72,)]),
    "masked": (
        "masked",
        lambda a, b, **fused: sk.block_masked_mm(a, b, 64, *MASKS, **fused),
        lambda a, b: reference.masked(mx, a, b, 64, *MASKS),
        [(2, 70, 72), (72, 72)],
    ),
    "gather": (
        "gather",
        lambda a, b, **fused: sk.gather_mm(a, b, LHS, RHS, **fused),
        lambda a, b: reference.gathered(a, b, LHS, RHS),
        [(2, 33, 24), (3, 24, 40)],
    ),
    "sorted_gather": (
        "sorted_gather",
        lambda *arrays, **fused: sk.linear(*arrays, indices=SORTED, sorted_indices=True, **fused),
        lambda *arrays: reference.experts(*arrays, SORTED),
        [(2, 40, 2, 24), (4, 40, 24), (4, 40)],
    ),
    "gated_sorted_gather": (
        "gated_sorted_gather",
        lambda *arrays, **fused: gated(*arrays, SORTED, **fused),
        lambda *arrays: gated_sums(*arrays, SORTED),
        [(2, 40, 1, 24), (4, 40, 24), (4, 40, 24), (4, 40), (4, 40)],
    ),
    "segmented": (
        "segmented",
        lambda a, b, **fused: sk.segmented_mm(a, b, SEGMENTS, **fused),
        lambda a, b: reference.segmented(mx, a, b, SEGMENTS),
        [(33, 70), (70, 40)],
    ),
}


def arrays_for(route):
    """And the result's shape."""
    _, _, sums, shapes = ROUTES[route]
    arrays = [whole(shape, seed=i) for i, shape in enumerate(shapes)]
    return arrays, sums(*arrays).shape


def spreads(shape):
    """Scalar, column, row, batch, matrix and full."""
    return [
        (),
        shape[-1:],
        (*shape[:-1], 1),
        shape[:1] + (1,) * (len(shape) - 1),
        shape[-2:],
        shape,
    ]


TABLE = mx.array([5.0, -7.0, 11.0])
DTYPES = [mx.float32, mx.bfloat16, mx.int32, mx.uint8, mx.bool_, mx.float16]


def mixed(y, scalar, column, row, batch, flags, full):
    picked = TABLE[mx.abs(row)]
    return mx.where(flags, y * scalar, mx.maximum(y, picked)) + 3 * column + 9 * batch + 27 * full


def run_with_every_spread(route, storage):
    _, call, sums, _ = ROUTES[route]
    arrays, shape = arrays_for(route)
    operands = [
        whole(each, dtype, 3, storage) for each, dtype in zip(spreads(shape), DTYPES, strict=True)
    ]
    operands[0] = mx.array(-0.5)
    result = call(*arrays, epilogue=mixed, operands=operands, out_dtype=mx.float32)
    assert result.dtype == mx.float32
    count = len(arrays)
    assert_exact(result, lambda *xs: mixed(sums(*xs[:count]), *xs[count:]), *arrays, *operands)


@pytest.mark.sweep(keep=["^fused-m3-max", "^fused-m5-max", "^split_k-m3-max"])
@on("m3-max", "m5-max")
@pytest.mark.parametrize("route", ROUTES)
def test_every_spread_and_stride_on_every_route(target, route):
    with target.kit() as plans:
        for storage in STORAGES[: 1 if "split_k" in route and target is not GPU else None]:
            run_with_every_spread(route, storage)
    layer = "steel" if "gemv" in route or target.chip.why_no_nax else "nax"
    layer = "hopper" if target.chip.is_hopper else layer
    assert {(plan.kernel, plan.layer) for plan in plans} == {(ROUTES[route][0], layer)}


@pytest.mark.parametrize("route", ROUTES)
def test_the_stock_route_computes_the_same(route):
    with sk.policy("stock"):
        run_with_every_spread(route, STORAGES[1])


@pytest.mark.parametrize("target", [pytest.param(GPU, marks=needs_gpu)], ids=str)
@pytest.mark.parametrize("route", ["fused", "gated_sorted_gather"])
def test_the_stock_routes_compiled_tail(target, route):
    with target.kit() as plans, sk.policy("stock"):
        run_with_every_spread(route, STORAGES[1])
    assert plans[0].layer == "stock"


@pytest.mark.sweep(keep=["gemv"])
@pytest.mark.parametrize("route", ["gemv", "gated_sorted_gather"])
def test_a_fused_kernel_passes_its_first_use_check(route):
    with Target("m3-max").kit() as plans, sk.policy("auto"):
        run_with_every_spread(route, STORAGES[0])
    assert [plan.kernel for plan in plans] == [route]


def test_the_check_allows_a_step_after_an_approximate_function():
    a, b = whole((9, 8)), whole((8, 9))
    with Target("m3-max").kit() as plans, sk.policy("auto"):
        sk.matmul(a, b, epilogue=lambda y: mx.floor(mx.sigmoid(y) * 255))
    assert plans[0].layer == "steel"


def test_the_check_passes_a_float16_swiglu_whose_sigmoid_is_tiny():
    """A CPU's float16 sigmoid is 0 from about -11 down, and quantized sums go well past that."""

    def swiglu(gate, up):
        return nn.silu(gate.astype(mx.float16)) * up.astype(mx.float16)

    x, w = mx.zeros((40, 256), mx.float16), mx.zeros((512, 256), mx.float16)
    w = sk.Quantized(*mx.quantize(w), 64, 4)
    with Target("m3-max").kit() as plans, sk.policy("auto"):
        sk.gated_linear(x, w, w, activation=swiglu)
    assert plans[0].layer == "steel"


def test_the_check_survives_dividing_its_made_up_integers_by_zero():
    def epilogue(y, count):
        return y + 100 // (count - 1) + 100 % (count - 2)

    a, b = whole((9, 8)), whole((8, 9))
    with Target("m3-max").kit() as plans, sk.policy("auto"):
        result = sk.matmul(a, b, epilogue=epilogue, operands=(8,))
    assert plans[0].layer == "steel"
    assert_exact(result, lambda a, b: a @ b + 14 + 4, a, b)


@on("m3-max")
def test_operands_that_are_reversed_broadcast_or_tiny(target):
    def epilogue(y, column, row, full):
        return y + 5 * column + 25 * row + 125 * full

    for m, n in ((19, 21), (2, 3)):
        a, b = whole((2, m, 24)), whole((24, n))
        column, row, full = whole((n,)), whole((m, 1)), whole((2, m, n))
        for operands in (
            (column[::-1], row[::-1], full[::-1, ::-1, ::-1]),
            (mx.broadcast_to(column[1], (1, 1, n)), mx.broadcast_to(row, (2, m, 1)), full[1]),
            (column[None], row, mx.broadcast_to(row, (2, m, n))),
        ):
            with target.kit() as plans:
                result = sk.matmul(a, b, epilogue=epilogue, operands=operands)
            assert plans[0].layer != "stock"
            assert_exact(result, lambda a, b, *xs: epilogue(a @ b, *xs), a, b, *operands)


@pytest.mark.sweep(keep=["a1"])
@pytest.mark.parametrize(
    ("a", "b"), [((9,), (9,)), ((9,), (2, 9, 9)), ((2, 9, 9), (9,)), ((9, 9), (9,))]
)
def test_operands_of_a_vector_product(a, b):
    a, b = whole(a), whole(b, seed=1)
    shape = (a @ b).shape
    operands = (whole(shape, seed=2), whole(shape[-1:], seed=3))
    with Target("m3-max").kit() as plans:
        result = sk.matmul(a, b, epilogue=lambda y, p, q: y * p + q, operands=operands)
    assert plans[0].layer != "stock"
    assert_exact(result, lambda a, b, p, q: (a @ b) * p + q, a, b, *operands)


@pytest.mark.parametrize(("m", "k"), [(0, 4), (3, 0)])
@pytest.mark.parametrize("policy", ["kit", "stock"])
def test_empty_products(m, k, policy):
    def call(a, b, bias):
        return sk.matmul(a, b, epilogue=lambda y, bias: y + 2 * bias, operands=(bias,))

    arrays = mx.ones((m, k)), mx.ones((k, 5)), mx.arange(5.0)
    with sk.simulate(), sk.policy(policy):
        assert_exact(call(*arrays), lambda a, b, bias: a @ b + 2 * bias, *arrays)
        gradients = mx.grad(lambda *xs: call(*xs).sum(), (0, 1, 2))(*arrays)
    assert [x.sum().item() for x in gradients] == [0, 0, 10 * m]


@pytest.mark.sweep(keep=["None"])
@on("m3-max")
@pytest.mark.parametrize("out_dtype", [None, mx.float32, mx.bfloat16])
def test_sums_and_operands_are_float32_and_round_once(target, out_dtype):
    """The sum overflows float16, and the operand's last bit is beyond it."""
    seen = set()

    def epilogue(y, scale, shift, step):
        nonlocal seen
        seen = {x.dtype for x in (y, scale, shift)}, step.dtype
        return (y - shift) * scale + step

    a, b = mx.full((9, 16), 100, mx.float16), mx.full((16, 24), 64, mx.float16)
    operands = (mx.array(3, mx.bfloat16), mx.array(102400 - 257.125), mx.array(1, mx.int16))
    with target.kit() as plans:
        result = sk.matmul(a, b, epilogue=epilogue, operands=operands, out_dtype=out_dtype)
    assert plans[0].layer != "stock" and seen == ({mx.float32}, mx.int16)
    assert result.dtype == (out_dtype or mx.float16)
    assert_exact(result, lambda: mx.full((9, 24), 772.375))


@on("m3-max")
def test_out_dtype_without_an_epilogue(target):
    a, b = mx.full((9, 16), 100, mx.float16), mx.full((16, 24), 65, mx.float16)
    with target.kit() as plans:
        results = [sk.matmul(a, b, out_dtype=mx.float32)]
        with pytest.raises(sk.UnsupportedError, match="writes int32"):
            sk.matmul(a, b, out_dtype=mx.int32)
    assert plans[0].layer != "stock"
    with sk.policy("stock"):
        results += [sk.matmul(a, b, out_dtype=dtype) for dtype in (mx.float32, mx.int32)]
    assert [x.dtype for x in results] == [mx.float32, mx.float32, mx.int32]
    assert all((f64(x) == 104000).all() for x in results)


M, N = 10, 12
GRID, LINE = whole((4, 5), mx.float32, 1, STORAGES[1]), whole((7,), mx.int8, 2, STORAGES[2])
BY_COLUMN, BY_ROW = whole((4, N), mx.bfloat16, 3), whole((M, 5), mx.float16, 4)
SQUARE = whole((N, N), mx.float32, 5)
# Each takes an int32 copy of the product, an index for each row and one for each column.
LOOK_UPS = [
    {
        "by value": lambda y, i, j: LINE[y % 7],
        "negative": lambda y, i, j: LINE[y % 7 - 7],
        "two axes": lambda y, i, j: GRID[i, j],
        "number and index": lambda y, i, j: GRID[2, j] + GRID[-1, 3],
        "rows": lambda y, i, j: BY_COLUMN[i[:, 0]],
        "columns": lambda y, i, j: BY_ROW[:, j],
        "nested": lambda y, i, j: GRID[0][LINE[j]],
    },
    {
        "computed table": lambda y, i, j: (GRID * GRID[:, :1] + 1)[i, y % 5],
        "along an axis": lambda y, i, j: mx.take_along_axis(BY_ROW[None], y % 5, 2),
        "flat": lambda y, i, j: mx.take(GRID.T, y % 20),
        "literal": lambda y, i, j: mx.array([4, 1, 3])[y % 3],
        "positions": lambda y, i, j: mx.tril(y) + mx.arange(N)[::-1],
    },
    {
        "slices": lambda y, i, j: SQUARE[:M] - SQUARE[:1:-1, ::-1] * SQUARE.T[2:],
        "split": lambda y, i, j: mx.split(SQUARE, [2])[1] + mx.split(BY_ROW, 5, -1)[3],
        "repeated": lambda y, i, j: mx.repeat(GRID[:, 0], 3) * mx.tile(GRID[0, :2], 5)[:, None],
        "unit axes": lambda y, i, j: (y[None, :, None] + BY_COLUMN[1]).squeeze((0, 2)),
        "indexed operand": lambda y, i, j: j[y % N] + i[y % M, 0],
    },
]


@pytest.mark.sweep(keep=["indices"])
@on("m3-max")
@pytest.mark.parametrize("cases", LOOK_UPS, ids=["indices", "tables", "views"])
def test_look_ups_and_views_of_small_arrays(target, cases):
    def epilogue(y, which, i, j):
        whole_y = y.astype(mx.int32)
        for place, function in enumerate(cases.values()):
            y = mx.where(which == place, function(whole_y, i, j), y)
        return y

    a, b = whole((len(cases), M, 8)), whole((8, N))
    which = mx.arange(len(cases))[:, None, None]
    operands = (which, whole((M, 1), mx.int64), whole((N,), mx.uint8))
    with target.kit() as plans:
        result = sk.matmul(a, b, epilogue=epilogue, operands=operands)
    assert plans[0].layer != "stock"
    assert_exact(result, lambda a, b, *xs: epilogue(a @ b, *xs), a, b, *operands)


def test_an_index_keeps_its_spread_and_is_bound_once():
    a, b, rows = whole((M, 8)), whole((8, N)), whole((M, 1), mx.uint8)
    with sk.policy("kit"):
        (plan,) = sk.explain(
            sk.matmul, a, b, epilogue=lambda y: y * LINE[rows] + rows, chip="m3-max"
        )
    assert sorted(spread for spread, _ in plan.problem.inputs) == ["row", "table", "table"]


@on("m3-max")
def test_an_index_out_of_range_is_clamped(target):
    signed = mx.array([0, 2, 3, -1, -3, -4, 2**31, -(2**31), 2**63 - 1, -(2**63)])
    reals = mx.array([0, 1, 2, 3, -1, -9, 1e30, -1e30, mx.inf, -mx.inf])

    def epilogue(y, signed, unsigned, reals):
        picks = TABLE[signed], TABLE[unsigned], TABLE[reals.astype(mx.int32)]
        return mx.where(y == 0, picks[0], mx.where(y == 1, picks[1], picks[2]))

    a, b = mx.arange(3).astype(mx.float16)[:, None], mx.ones((1, 10), mx.float16)
    with target.kit() as plans:
        result = sk.matmul(
            a, b, epilogue=epilogue, operands=(signed, signed.view(mx.uint64), reals)
        )
    assert plans[0].layer != "stock"
    places = [[0, 2, 2, 2, 0, 0, 2, 0, 2, 0], [0] + [2] * 9, [0, 1, 2, 2, 2, 0, 2, 0, 2, 0]]
    np.testing.assert_array_equal(f64(result), f64(TABLE)[places])


def weighted(y, *operands):
    """Its two numbers take a buffer each, beyond the arrays."""
    for i, x in enumerate(operands):
        y = y + (x * HALF if i % 2 else x.astype(mx.int32) * THREE)
    return y


HALF, THREE = 0.5, 3


def most_operands(shape):
    kinds = spreads(shape)[::-1][:5]
    return [whole(kinds[i % 5], seed=i, storage=STORAGES[i % 3]) for i in range(MAX_ARRAYS)]


@pytest.mark.parametrize("route", ROUTES)
def test_the_most_operands_fit_metals_buffers(route):
    arrays, shape = arrays_for(route)
    with sk.policy("kit"):
        options = {"epilogue": weighted, "operands": most_operands(shape)}
        (plan,) = sk.explain(ROUTES[route][1], *arrays, chip="m3-max", **options)
    for source in kernels(variant_of(plan)):
        bound = sum(1 + len(source.injected(name)) for name in source.inputs)
        assert bound + len(source.outputs) <= METAL_BUFFERS
    assert len(set(re.findall(r"\bx\d+_operand", plan.source))) == MAX_ARRAYS + 2


@pytest.mark.sweep(keep=["m3-max-gather"])
@pytest.mark.parametrize(
    ("target", "route"),
    [
        (Target("m3-max"), "gather"),
        (Target("m3-max"), "gated_sorted_gather"),
        (Target("m5-max"), "masked"),
        pytest.param(GPU, "masked", marks=needs_gpu),
    ],
    ids=str,
)
def test_the_most_operands_are_read_right(target, route):
    _, call, sums, _ = ROUTES[route]
    arrays, shape = arrays_for(route)
    operands = most_operands(shape)
    with target.kit() as plans:
        result = call(*arrays, epilogue=weighted, operands=operands)
    assert plans[0].kernel == route
    count = len(arrays)
    assert_exact(result, lambda *xs: weighted(sums(*xs[:count]), *xs[count:]), *arrays, *operands)


@pytest.mark.sweep(keep=["m3-max"])
@pytest.mark.parametrize("chip", ["m3-max", "m5-max"])
def test_a_fused_call_is_one_launch_that_writes_only_its_result(chip):
    x, w, bias, residual = whole((70, 24)), whole((72, 24)), whole((72,)), whole((70, 72))
    with sk.simulate(chip) as run:
        result = sk.linear(x, w, bias, epilogue=lambda y, r: nn.relu(y) + r, operands=(residual,))
    (launch,) = run.launches
    assert launch.counters.device_written == result.nbytes
    assert_exact(result, lambda x, w, b, r: mx.maximum(x @ w.T + b, 0) + r, x, w, bias, residual)


@pytest.mark.parametrize(
    ("epilogue", "dtype", "is_one_op"),
    [
        (lambda y, r: y + r, mx.bfloat16, True),
        (lambda y, r: r.astype(mx.bfloat16) + y.astype(mx.bfloat16), mx.bfloat16, True),
        (lambda y, r: y + r, mx.float32, False),
        (lambda y, r: y.astype(mx.int32) + r, mx.bfloat16, False),
    ],
)
def test_stock_adds_a_residual_with_no_casts(epilogue, dtype, is_one_op):
    x, w = (mx.random.normal(shape).astype(mx.bfloat16) for shape in ((5, 64), (7, 64)))
    mx.eval(x, w, r := mx.random.normal((5, 7)).astype(dtype))
    with sk.policy("stock"):
        found = sk.linear(x, w, epilogue=epilogue, operands=(r,))
    assert ("AsType" not in drawn([found])) == is_one_op
    assert mx.array_equal(found, epilogue(wide(x @ w.T), wide(r)).astype(mx.bfloat16))
