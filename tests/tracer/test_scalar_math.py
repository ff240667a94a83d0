"""Every primitive and activation that an epilogue may use, through a kernel.

Many functions share one kernel: each row of the product holds a number that picks one. Their
arguments are operands, so that float32 and integer edge cases reach the GPU unrounded.
"""

import contextlib
import importlib.util
import math
import operator

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mlx_steelkit as sk
from mlx_steelkit.tracer.program import OPERATIONS
from tests.support.harness import on, seeded
from tests.support.nvrtc import compile_for_hopper

EDGES = [0.0, -0.0, math.inf, -math.inf, math.nan, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, -2.5, 3.0, 6.0]
WIDE = np.geomspace(1e-30, 1e30, 41)
REALS = np.array([*EDGES, *np.linspace(-9, 9, 201), *np.linspace(-1, 1, 90), *WIDE, *-WIDE], "f4")
REALS = np.append(REALS, np.float32([1 - 2**-24, 2**-24 - 1, 0.031, 0.032, 80, -80, 88, -104]))
FEW = np.array([*EDGES, -3.0, 0.1, 7.0, -7.0, 1e-20, 1e20, 3e38, -2e38], "f4")
PAIRS = [x.ravel() for x in np.meshgrid(FEW, FEW)]
# Metal allows its precise functions 16 units in the last place, and most of them 4.
RELATIVE = 2.0**-18


def each_row(functions, finish=lambda value: value.astype(mx.float32)):
    def epilogue(y, *operands):
        result = y
        for i, function in enumerate(functions):
            result = mx.where(y == i, finish(function(*operands)), result)
        return result

    return epilogue


def through_a_kernel(target, functions, *operands, traps=False):
    """Row i of the result is function i of the operands. Also returns the primitives used."""
    rows = mx.arange(len(functions)).astype(mx.float16)[:, None]
    ones = mx.ones((1, operands[0].shape[-1]), mx.float16)
    batch = np.broadcast_shapes(*(x.shape[:-2] for x in operands))
    arrays = mx.broadcast_to(rows, (*batch, *rows.shape)), ones
    options = {"epilogue": each_row(list(functions)), "operands": [mx.array(x) for x in operands]}
    with target.kit() as plans:
        result = sk.matmul(*arrays, out_dtype=mx.float32, **options)
    (plan,) = plans
    assert plan.layer != "stock"
    with mx.stream(mx.cpu):
        # The stock route and the first-use check run the traced program in the function's place.
        with sk.policy("stock"):
            program = sk.matmul(*arrays, out_dtype=mx.float32, **options)
        function = result
        if not traps:
            with uncompiled():
                sums = mx.matmul(*arrays).astype(mx.float32)
                function = options["epilogue"](sums, *options["operands"])
        np.testing.assert_allclose(program, function, rtol=RELATIVE, atol=2.0**-126)
    return np.array(result), {node.op for node in plan.problem.program.nodes}


@contextlib.contextmanager
def uncompiled():
    """On a CPU each activation would take seconds to build."""
    mx.disable_compile()
    try:
        yield
    finally:
        mx.enable_compile()


def on_cpu(function, *arrays):
    with uncompiled(), mx.stream(mx.cpu):
        return np.array(function(*map(mx.array, arrays)))


def assert_all_near(names, results, expected, operands, relative, absolute=0.0, signs=True):
    """NaNs and infinities must match, and with `signs` so must the sign of each zero."""
    failures = []
    for name, got, want in zip(names, results, expected, strict=True):
        with np.errstate(all="ignore"):
            want = np.asarray(want, np.float64)
            rounded = want.astype(np.float32)
            # A GPU may flush subnormal results.
            near = abs(got - want) <= relative * abs(want) + absolute + 2.0**-126
        right = np.where(np.isfinite(rounded), near, got == rounded)
        right |= np.isnan(got) & np.isnan(want)
        if signs:
            right &= (want != 0) | (np.signbit(got) == np.signbit(want))
        for at in np.flatnonzero(~right)[:4]:
            failures.append(f"{name}{[x[at] for x in operands]} gave {got[at]}, not {want[at]}")
    assert not failures, "\n".join(failures)


def erfinv(x):
    """By bisection."""
    low, high = np.full_like(x, -80), np.full_like(x, 2)
    for _ in range(60):
        middle = (low + high) / 2
        below = np.vectorize(math.erf)(np.exp(middle)) < abs(x)
        low, high = np.where(below, middle, low), np.where(below, high, middle)
    size = np.select([x == 0, abs(x) < 1, abs(x) == 1], [0, np.exp(low), np.inf], np.nan)
    return np.copysign(size, x)


NUMPYS = (
    "exp expm1 log log2 log10 log1p sqrt sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh "
    "arccosh arctanh reciprocal degrees radians"
)
ROUNDED = {name: (getattr(mx, name), getattr(np, name)) for name in NUMPYS.split()} | {
    "rsqrt": (mx.rsqrt, lambda x: 1 / np.sqrt(x)),
    "sigmoid": (mx.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
    "erf": (mx.erf, np.vectorize(math.erf)),
    "erfinv": (mx.erfinv, erfinv),
    **{f"power {n}": (lambda x, n=n: x**n,) * 2 for n in (2, 3, 4, 5, -1, 0)},
}
ROUNDED_PAIRS = {
    "divide": (mx.divide, np.divide),
    "power": (mx.power, np.power),
    "arctan2": (mx.arctan2, np.arctan2),
    "logaddexp": (mx.logaddexp, np.logaddexp),
}


def named(module, names):
    return {name: getattr(module, name) for name in names.split()}


def of_first(functions):
    return {name: lambda x, z, f=f: f(x) for name, f in functions.items()}


COMMON = {
    **named(operator, "add sub mul eq ne lt le gt ge floordiv mod"),
    **named(mx, "maximum minimum logical_and logical_or logical_xor"),
    **of_first(named(mx, "negative abs sign square floor ceil round logical_not")),
    "quotient": lambda x, z: mx.divmod(x, z)[0],
    "rest": lambda x, z: mx.divmod(x, z)[1],
    "where": lambda x, z: mx.where(x, z, x),
}
EXACT = {
    **COMMON,
    **of_first(named(mx, "isnan isinf isfinite isposinf isneginf nan_to_num trunc zeros_like")),
    "stop_gradient": lambda x, z: mx.stop_gradient(x),
    "isclose": mx.isclose,
    "clip": lambda x, z: mx.clip(x, -2.5, z),
    "half": lambda x, z: x.astype(mx.float16) * z.astype(mx.float16),
    "bfloat": lambda x, z: x.astype(mx.bfloat16) + z.astype(mx.bfloat16),
    "bool": lambda x, z: x.astype(mx.bool_),
    "int": lambda x, z: mx.where(abs(x) < 100, x, 0).astype(mx.int8),
    "compared quotient": lambda x, z: x / 7 >= 1,
    "literals": lambda x, z: mx.where(x > 0, mx.where(z > 0, -0.0, math.nan), -math.inf),
    "extremes": lambda x, z: mx.where(x > z, 3.4028234e38, 1.17549435e-38),
}
INTEGER = {
    **COMMON,
    **named(operator, "and_ or_ xor"),
    "left": lambda x, z: x << (z & 7),
    "right": lambda x, z: x >> (z & 7),
    "power": lambda x, z: x ** (z & 7),
    "literal": lambda x, z: x + mx.iinfo(x.dtype).max // 2 + mx.iinfo(x.dtype).min,
    "to float": lambda x, z: x.astype(mx.float32) > 2.0**24,
}


@on("m3-max")
def test_rounded_functions_against_float64(target):
    results, used = through_a_kernel(target, [f for f, _ in ROUNDED.values()], REALS)
    with np.errstate(all="ignore"):
        expected = [f(REALS.astype(np.float64)) for _, f in ROUNDED.values()]
    assert_all_near(ROUNDED, results, expected, [REALS], RELATIVE)

    results, more = through_a_kernel(target, [f for f, _ in ROUNDED_PAIRS.values()], *PAIRS)
    with np.errstate(all="ignore"):
        expected = [f(*(x.astype(np.float64) for x in PAIRS)) for _, f in ROUNDED_PAIRS.values()]
    assert_all_near(ROUNDED_PAIRS, results, expected, PAIRS, RELATIVE)
    assert {op for op, each in OPERATIONS.items() if each.cost > 12} - used - more == {
        "FloorDivide",
        "Remainder",
    }


@on("m3-max")
def test_exact_functions_give_mlxs_bits(target):
    results, _ = through_a_kernel(target, EXACT.values(), *PAIRS)
    expected = [
        on_cpu(lambda x, z, f=f: f(x, z).astype(mx.float32), *PAIRS) for f in EXACT.values()
    ]
    assert_all_near(EXACT, results, expected, PAIRS, 0.0)


def as_dtype(function, dtype):
    """On int64 arguments, giving the 16 bits of its result that `shift` picks."""

    def piece(x, z, shift):
        return (function(x.astype(dtype), z.astype(dtype)).astype(mx.int64) >> shift) & 0xFFFF

    return piece


@pytest.mark.sweep(keep=["int32"])
@on("m3-max")
@pytest.mark.parametrize("dtypes", ["int8 uint16", "int32 uint32", "int64 uint64"])
def test_integers_give_mlxs_bits(target, dtypes):
    near = [sign * 2**bits + step for bits in (7, 15, 31) for sign in (1, -1) for step in (-1, 0)]
    values = np.array([0, 1, -1, 2, -3, 7, 2**24 + 1, 2**63 - 1, -(2**63), *near])
    x, z = (each.ravel() for each in np.meshgrid(values, values))
    shifts = np.arange(0, 64, 16).reshape(4, 1, 1)
    functions = {
        f"{dtype} {name}": as_dtype(function, getattr(mx, dtype))
        for dtype in dtypes.split()
        for name, function in INTEGER.items()
    }
    results, _ = through_a_kernel(target, functions.values(), x, z, shifts, traps=True)
    for i, (name, function) in enumerate(functions.items()):
        dtype, op = name.split(maxsplit=1)
        left, right, divisor = x.astype(dtype), z.astype(dtype), z
        if divides := op in ("floordiv", "mod", "quotient", "rest"):
            # A CPU may trap. In a kernel x / 0 is zero, and the lowest / -1 wraps to itself.
            divisor = np.where((right == 0) | (right == -1) & (left == np.iinfo(dtype).min), 1, z)
        expected = on_cpu(function, x, divisor, shifts)[:, 0] * ~(divides & (right == 0))
        wrong = np.flatnonzero((results[:, i] != expected).any(0))
        assert not len(wrong), f"{name} of {left[wrong[0]]} and {right[wrong[0]]}"


@on("m3-max", gpu=False)
def test_booleans_and_mixed_dtypes(target):
    flags = np.array([[False, False, True, True], [False, True, False, True]])
    arrays = [*flags, np.array([0, 200, 255, 3], "u1"), np.array([-32768, 5, -1, 32767], "i2")]
    both = named(operator, "add sub mul and_ or_ xor eq lt") | named(mx, "maximum minimum")
    both |= of_first(named(mx, "abs sign square floor bitwise_invert"))
    functions = {name: lambda p, q, u, i, f=f: f(p, q) for name, f in both.items()} | {
        "promoted": lambda p, q, u, i: u * i + p,
        "wraps": lambda p, q, u, i: u + u,
        "true division": lambda p, q, u, i: u / i > 1,
        "literal": lambda p, q, u, i: p ^ True,
    }
    results, _ = through_a_kernel(target, functions.values(), *arrays)
    expected = [on_cpu(f, *arrays) for f in functions.values()]
    assert_all_near(functions, results, expected, arrays, 0.0)


@pytest.mark.skipif(importlib.util.find_spec("cuda") is None, reason="needs NVRTC")
def test_every_operation_compiles_for_hopper():
    functions = [
        *of_first({name: f for name, (f, _) in ROUNDED.items()}).values(),
        *COMMON.values(),
    ]
    functions += [f for f, _ in ROUNDED_PAIRS.values()]
    functions += [lambda x, z, f=f: as_dtype(f, mx.int32)(x, z, 0) for f in INTEGER.values()]
    x, row = mx.zeros((64,)), mx.zeros((1, 64), mx.float16)
    options = {"epilogue": each_row(functions), "operands": (x, x), "chip": "h100"}
    with sk.policy("kit"):
        (plan,) = sk.explain(sk.matmul, row, row.T @ row, **options)
    assert compile_for_hopper(plan.source)[0].startswith(b"\x7fELF")


NOT_ELEMENTWISE = {"glu", "softmax", "softmin", "log_softmax", "logsoftmax"}
ACTIVATIONS = {
    name: each() if isinstance(each, type) else each
    for name, each in vars(nn.layers.activations).items()
    if callable(each) and hasattr(nn, name) and name.lower() not in {*NOT_ELEMENTWISE, "module"}
} | {
    "prelu": lambda x: nn.prelu(x, mx.array(0.25)),
    "GELU precise": nn.GELU("precise"),
    "GELU fast": nn.GELU("fast"),
}


def in_float64(function, x):
    return on_cpu(lambda x: function(x.astype(mx.float64)), x)


@on("m3-max")
def test_every_activation(target):
    assert len(ACTIVATIONS) > 40
    results, _ = through_a_kernel(target, ACTIVATIONS.values(), REALS)
    # At the edges a formula has float32's own overflows, so MLX in float32 is the reference there.
    usual = abs(REALS) < 50
    expected = [
        np.where(usual, in_float64(f, REALS), on_cpu(f, REALS)) for f in ACTIVATIONS.values()
    ]
    # Formulas such as 1 + erf(x) cancel, which leaves an error relative to x.
    absolute = 2.0**-21 * np.where(usual, np.maximum(abs(REALS), 1), 1)
    assert_all_near(ACTIVATIONS, results, expected, [REALS], RELATIVE, absolute, signs=False)


@on("m3-max", gpu=False)
def test_every_activations_derivative(target):
    derivatives = {
        name: mx.grad(lambda x, f=f: f(x).sum())
        for name, f in ACTIVATIONS.items()
        if name.islower()
    }
    x = REALS[abs(REALS) < 20]
    results, _ = through_a_kernel(target, derivatives.values(), x)
    expected = [in_float64(f, x) for f in derivatives.values()]
    absolute = 2.0**-21 * np.maximum(abs(x), 1)
    assert_all_near(derivatives, results, expected, [x], RELATIVE, absolute, signs=False)


# On small whole numbers these are exact, in any order and with or without fused multiply-adds.
UNARY = named(mx, "negative abs sign floor logical_not stop_gradient") | {
    str(dtype): lambda x, dtype=dtype: x.astype(dtype)
    for dtype in (mx.float32, mx.float16, mx.bfloat16, mx.int32, mx.int8, mx.bool_)
}
BINARY = named(mx, "add subtract multiply maximum minimum less equal logical_or") | {
    "floor_divide": lambda x, z: x // (abs(z.astype(mx.int32)) + 1),
    "remainder": lambda x, z: x % (abs(z.astype(mx.int32)) + 1),
    "look up": lambda x, z: mx.array([3, -1, 0, 2, 1])[x.astype(mx.int32) % 5] + z,
}
EXPRESSIONS = st.recursive(
    st.sampled_from(["y", "y", "row", "column", "full", "flag", -2, 0, 1, 3.0]),
    lambda inner: st.one_of(
        st.tuples(st.sampled_from(list(UNARY)), inner),
        st.tuples(st.sampled_from(list(BINARY)), inner, inner),
        st.tuples(st.just("where"), inner, inner, inner),
    ),
    max_leaves=8,
)


def evaluated(expression, leaves):
    if not isinstance(expression, tuple):
        return leaves[expression] if isinstance(expression, str) else mx.array(expression)
    name, *parts = expression
    args = [evaluated(part, leaves) for part in parts]
    args = [x.astype(mx.int32) if x.dtype == mx.bool_ and name == "negative" else x for x in args]
    return mx.clip((UNARY | BINARY | {"where": mx.where})[name](*args), -11, 11)


@pytest.mark.sweep
@on("m3-max", gpu=False)
def test_random_expressions(target):
    random, count = np.random.default_rng(0), 8
    shapes = {"a": (count, 9, 3), "b": (3, 11), "row": (9, 1), "column": (11,), "full": (9, 11)}
    a, b, row, column, full = (mx.array(random.integers(-2, 3, s)) for s in shapes.values())
    a, b = a.astype(mx.float32), b.astype(mx.float32)
    operands = [row.astype(mx.int8), column.astype(mx.float32), full.astype(mx.int32), full > 0]
    operands.append(mx.arange(count)[:, None, None])

    @seeded("expressions")
    @settings(max_examples=max(6, settings.default.max_examples // 4))
    @given(st.lists(EXPRESSIONS, min_size=count, max_size=count))
    def agree(expressions):
        def epilogue(y, row, column, full, flag, which):
            leaves = {"y": y, "row": row, "column": column, "full": full, "flag": flag}
            for i, expression in enumerate(expressions):
                y = mx.where(which == i, evaluated(expression, leaves).astype(mx.float32), y)
            return y

        with target.kit() as plans:
            result = sk.matmul(a, b, epilogue=epilogue, operands=operands)
        assert plans[0].layer != "stock"
        with mx.stream(mx.cpu):
            np.testing.assert_array_equal(result, epilogue(a @ b, *operands))

    agree()
