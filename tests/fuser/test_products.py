"""The rules for products: tails, gates, LoRA, experts and convolutions."""

import mlx.core as mx
import mlx.nn as nn
import pytest

import mlx_steelkit as sk
from tests.support.fusing import arrays, check, check_gradients, check_kernels, plans_of, uncompiled

X, W, BIAS, Y = (2, 3, 64), (32, 64), (32,), (2, 3, 32)


# mlx.nn's are compiled, which on a CPU takes a second for each layout.
def silu(x):
    return x * mx.sigmoid(x)


def relu(x):
    return mx.maximum(x, 0)


def qmm(x, w, **format):
    return mx.quantized_matmul(x, *w, **format)


TAILS = {
    "bare": (lambda x, w: x @ w.T, [X, W], "linear"),
    "bias": (lambda x, w, b: mx.addmm(b, x, w.T), [X, W, BIAS], "linear"),
    "activation": (lambda x, w, b: nn.gelu(mx.addmm(b, x, w.T)), [X, W, BIAS], "linear+"),
    "residual": (lambda x, w, r: r + x @ w.T, [X, W, Y], "linear+"),
    "modulation": (lambda x, w, r, g: r + g[:, None] * (x @ w.T), [X, W, Y, (2, 32)], "linear+"),
    "untransposed": (lambda x, w: silu(x @ w), [X, (64, 32)], "matmul+"),
    "batched": (lambda a, b: mx.tanh(a @ b), [(2, 1, 3, 8), (4, 8, 5)], "matmul+"),
    "vector": (lambda x, w, b: relu(x @ w.T + b), [(64,), W, BIAS], "linear+"),
    "dot": (lambda a, b: mx.exp(a @ b / 8), [(8,), (8,)], "matmul+"),
    "scaled": (lambda x, w, c: abs(mx.addmm(c, x, w.T, 0.5, 2)), [X, W, Y], "addmm+"),
    "column addend": (lambda x, w, c: mx.addmm(c, x, w.T), [(32, 64), W, (32, 1)], "addmm"),
    "heads": (lambda x, w, s: (x @ w.T).reshape(2, 3, 4, 8) * s, [X, W, (4, 8)], "linear+"),
    "half an axis": (lambda x, w, s: (x @ w.T).reshape(2, 3, 4, 8) * s, [X, W, (8,)], "linear"),
    "transposed": (lambda x, w, s: (x @ w.T).T * s, [(32, 64), W, BIAS], "linear"),
    "enlarged": (lambda x, w, r: x @ w.T + r, [(3, 64), W, Y], "linear"),
    "reduced": (lambda x, w: (y := x @ w.T) - y.mean(), [X, W], "linear"),
    "returned": (lambda x, w: (y := x @ w.T, relu(y)), [X, W], "linear"),
    "shared later": (lambda x, w: (y := 2 * (x @ w.T), relu(y)), [X, W], "linear+"),
    "two inputs": (lambda x, z, w: x @ w.T + z @ w.T, [X, X, W], "linear linear+"),
    "chained": (lambda x, w: (y := x @ w.T) + y @ w[:, :32].T, [X, W], "linear linear+"),
    "many operands": (lambda x, w, *r: sum(r, x @ w.T), [X, W, *[Y] * 14], "linear+"),
    "swiglu": (lambda x, g, u: silu(x @ g.T) * (x @ u.T), [X, W, W], "gated_linear"),
    "geglu with biases": (
        lambda x, g, u, b, c: nn.gelu(mx.addmm(b, x, g.T)) * (x @ u.T + c),
        [X, W, W, BIAS, BIAS],
        "gated_linear",
    ),
    "one weight for both": (
        lambda x, w, b: (y := mx.split(mx.addmm(b, x, w.T), 2, -1))[1] * silu(y[0]),
        [X, W, BIAS],
        "gated_linear",
    ),
    "sliced halves": (
        lambda x, w: silu((y := x @ w.T)[..., (n := len(w) // 2) :]) * y[..., :n],
        [X, W],
        "gated_linear",
    ),
    "alternate columns": (
        lambda x, w, b: silu((y := mx.addmm(b, x, w.T))[..., ::2]) * y[..., 1::2],
        [X, W, BIAS],
        "gated_linear",
    ),
    "halves from the end": (
        lambda x, w: silu((y := x @ w.T)[..., -(n := len(w) // 2) :]) * y[..., :-n],
        [X, W],
        "gated_linear",
    ),
    "the whole returned": (
        lambda x, w: (y := x @ w.T, y[..., ::2] * y[..., 1::2]),
        [X, W],
        "linear",
    ),
    "a half reversed": (lambda x, w: (y := x @ w.T)[..., ::2] * y[..., ::-2], [X, W], "linear"),
    "rows reversed": (lambda x, w: (y := x @ w.T)[..., ::2] * y[::-1, :, 1::2], [X, W], "linear"),
    "one half": (lambda x, w: silu(mx.split(x @ w.T, 2, -1)[0]), [X, W], "linear"),
    "rows split": (lambda x, w: mx.multiply(*mx.split(x @ w.T, 2, 0)), [X, W], "linear"),
    "gate returned": (
        lambda x, g, u: (y := x @ g.T, y * (x @ u.T)),
        [X, W, W],
        "linear linear+",
    ),
    "unequal widths": (lambda x, g, u: (x @ g.T) * (x @ u.T), [X, (1, 64), W], "linear linear+"),
    "gates of two inputs": (lambda x, z, w: (x @ w.T) * (z @ w.T), [X, X, W], "linear linear+"),
}


@pytest.mark.parametrize("name", TAILS)
def test_tails_and_gates(name):
    fn, shapes, ops = TAILS[name]
    check(fn, *arrays(*shapes), ops=ops)
    check(fn, *arrays(*shapes, dtype=mx.bfloat16), ops=ops)
    check_gradients(fn, *arrays(*shapes))


def test_promotion_is_mlxs():
    (x, w), (r,) = arrays(X, W, dtype=mx.float16), arrays(Y)
    check(lambda x, w, r: 2 * (x @ w.T) + r, x, w, r, ops="linear+", precision=mx.float16)
    check(lambda r, w: r @ w[:, :32].T, r, w, ops="linear")
    check(lambda x, w: x.astype(mx.int32) @ w.T, x, w, ops=None)
    check(lambda x, w: (x @ w.T) * 1j, x.astype(mx.float32), w, ops=None)
    check(lambda x, w: relu(x[:0] @ w.T), x, w, ops="")


def steps(x, w):
    """Its sums are 257, which bfloat16 rounds to 256."""
    y = x @ w.T
    return mx.where(y > 256, -1, y.astype(mx.int32) % 2 + 5).astype(y.dtype) + ((y + 1) - y)


def test_a_tail_rounds_where_the_plain_graph_does():
    x, w = mx.ones((4, 2), mx.bfloat16), mx.array([[256, 1]] * 8, mx.bfloat16)
    assert steps(x, w).tolist() == [[5] * 8] * 4
    check_kernels(steps, x, w, ops="linear+")


def test_a_quotient_is_rounded_before_its_floor():
    x, w = mx.array([[-1, -0.5, -2.5, 1]], mx.float16), mx.eye(4, dtype=mx.float16)
    check_kernels(lambda x, w: (x @ w.T) // 0.1, x, w, ops="linear+")
    with sk.simulate() as run:
        found = sk.linear(x, w, epilogue=lambda y: y.astype(mx.float16) // 0.1)
    assert run.launches and found.tolist() == (x // 0.1).tolist()


@pytest.mark.parametrize("format", [{"bits": 4}, {"bits": 8, "group_size": 32}, {"mode": "mxfp4"}])
def test_quantized(format):
    x, g, u, r = arrays(X, W, W, Y)
    g, u = mx.quantize(g, **format), mx.quantize(u, **format)
    check(lambda x, w, r: r + qmm(x, w, **format), x, g, r, ops="linear+")
    check(lambda x, w: relu(qmm(x[None], w, **format)), x, g, ops="linear+")
    check(lambda x, w: -qmm(x, w, transpose=False, **format), r, g, ops="quantized_matmul+")
    gated = lambda x, g, u: silu(qmm(x, g, **format)) * qmm(x, u, **format)  # noqa: E731
    check(gated, x, g, u, ops="gated_linear")
    check(lambda x, w: mx.multiply(*qmm(x, w, **format).split(2, -1)), x, g, ops="gated_linear")
    check_gradients(lambda x: gated(x, g, u), x)


def test_a_quantized_layers_bias_blocks_no_rule():
    x, w, bias, a, b = arrays((1, 1, 64), W, (32,), (64, 4), (4, 32))
    w = mx.quantize(w)

    def layer(x, w, bias):
        return qmm(x, w) + bias

    def shared(x, w, first, second):
        return layer(x, w, first), layer(x, [w[0], -w[1], w[2]], second)

    def halves(x, w, bias):
        return mx.multiply(*layer(x, w, bias).split(2, -1))

    check_kernels(shared, x, w, bias, -bias, ops="linears")
    check_kernels(halves, x, w, bias, ops="gated_linear")
    check(lambda x, w, c, a, b: layer(x, w, c) + x @ a @ b, x, w, bias, a, b, ops="matmul linear")
    check_gradients(lambda x, bias: shared(x, w, bias, 2 * bias), x, bias)
    # A residual of one token is no bias, and nor is a single number.
    check(layer, x, w, bias[None, None], ops="linear+")
    check(layer, x, w, bias[:1], ops="linear+")


def test_weights_of_two_formats_do_not_share_a_kernel():
    x, g, u = arrays(X, W, W)
    weights = mx.quantize(g, 32, 8), mx.quantize(u, 64, 8)
    fn = lambda x, g, u: qmm(x, g, group_size=32, bits=8) * qmm(x, u, bits=8)  # noqa: E731
    check(fn, x, *weights, ops="linear linear+")


def adapted(x, w, a, b):
    return x @ w.T + (3.0 * ((x @ a) @ b)).astype(x.dtype)


def test_lora():
    x, w, a, b = arrays(X, W, (64, 4), (4, 32))
    for dtype in (mx.float32, mx.float16):
        given = x.astype(dtype), w.astype(dtype), a, b
        plans = check(adapted, *given, ops="matmul+ linear")
        assert any(plans[-1].problem.low_ranks)
    check_gradients(adapted, x, w, a, b)
    check(lambda x, w, a, b: x @ w.T + x @ a.T @ b.T, x, w, a.T, b.T, ops="linear linear")

    def mlp(x, w, a, b):
        return silu(adapted(x, w, a, b)) * adapted(x, -w, a, 2 * b)

    check(mlp, x, w, a, b, ops="matmul gated_linear")


@pytest.mark.parametrize(("a", "b", "scale"), [(2.5e-4, 1e4, 1e-5), (1e3, 1e-4, 20)])
def test_a_scaled_float16_factor_stays_in_range(a, b, scale):
    def fn(x, w, a, b):
        return x @ w.T + (x @ a) @ b * scale

    values = {(1, 8): 1, (4, 8): 0, (8, 2): a, (2, 4): b}
    given = [mx.full(shape, value, mx.float16) for shape, value in values.items()]
    assert any(plans_of(sk.compile(fn), *given)[-1].problem.low_ranks)
    with uncompiled():
        assert mx.allclose(sk.compile(fn)(*given), fn(*given), rtol=0.01)


def test_lora_on_many_rows_is_added_by_an_epilogue():
    plans = check(adapted, *arrays((40, 64), W, (64, 4), (4, 32)), ops=None)
    assert not any(each for plan in plans for each in plan.problem.low_ranks)


def experts(x, indices, weights, gate, up, down, sort=False, bias=None):
    """As mlx-lm writes it."""

    def layer(x, w):
        return product(x, w) if bias is None else product(x, w) + bias[routed][..., None, :]

    def product(x, w):
        if isinstance(w, list):
            return mx.gather_qmm(x, *w, rhs_indices=routed, sorted_indices=sort)
        return mx.gather_mm(x, w.swapaxes(-1, -2), rhs_indices=routed, sorted_indices=sort)

    rows, routed = x[:, None, None], indices
    if sort:
        order = mx.argsort(indices.flatten())
        rows, routed = x[:, None][order // indices.shape[1]], indices.flatten()[order]
    y = layer(silu(layer(rows, gate)) * layer(rows, up), down)
    if sort:
        y = mx.unflatten(y[mx.argsort(order)], 0, indices.shape)
    return (y.squeeze(-2) * weights[..., None]).sum(-2)


def routed_arrays():
    x, weights, *layers = arrays((5, 64), (5, 2), *[(3, 64, 64)] * 3)
    return x, mx.array([[2, 0], [1, 2], [0, 1], [2, 1], [1, 0]]), weights, *layers


@pytest.mark.parametrize("sort", [False, True])
def test_experts(sort):
    few = routed_arrays()
    given = *(mx.tile(x, (7, 1)) for x in few[:3]), *few[3:]
    fn = lambda *given: experts(*given, sort)  # noqa: E731
    check(fn, *few, ops="gated_linear linear weighted_sum")
    check_gradients(fn, *few)
    plans = check(fn, *given, ops="gated_linear linear+")
    assert all(plan.problem.wiring.sorted == sort for plan in plans)
    check(fn, *given[:3], *[list(mx.quantize(w)) for w in given[3:]], ops="gated_linear linear+")
    check_gradients(fn, *given)


@pytest.mark.sweep(keep=["True"])
@pytest.mark.parametrize("sort", [False, True])
def test_experts_find_their_own_biases(sort):
    def fn(*given):
        return experts(*given[:-1], sort, given[-1])

    x, indices, weights, *dense = routed_arrays()
    (bias,), ops = arrays((3, 64), seed=9), "gated_linear linear weighted_sum"
    for layers in (dense, [list(mx.quantize(w)) for w in dense]):
        check(fn, x, indices, weights, *layers, bias, ops=ops)
        check_kernels(fn, x, indices, weights, *layers, bias, ops=ops)
    check_gradients(fn, x, indices, weights, *dense, bias)


OTHER_ROWS = {
    "its own": lambda b, i: b[i][:, None],
    "by other indices": lambda b, i: b[i[::-1]][:, None],
    "for each row": lambda b, i: b[i],
    "of a longer table": lambda b, i: mx.tile(b, (2, 1))[i][:, None],
    "of one number": lambda b, i: b[:, :1][i][:, None],
    "of columns": lambda b, i: b.reshape(8, 4)[:, i].reshape(3, 1, 8),
}


@pytest.mark.parametrize("name", OTHER_ROWS)
def test_only_an_experts_own_row_is_its_bias(name):
    def fn(x, w, b, i):
        return mx.gather_mm(x, w.swapaxes(1, 2), rhs_indices=i) + OTHER_ROWS[name](b, i)

    given = *arrays((3, 3, 16), (4, 8, 16), (4, 8)), mx.array([3, 0, 1])
    check(fn, *given, ops="linear" if name == "its own" else "linear+")


def test_other_gathers():
    x, w = arrays((3, 2, 16), (4, 8, 16))
    i, j = mx.array([2, 0, 1]), mx.array([3, 3, 1])
    check(lambda x, w, i, j: -mx.gather_mm(x, w.swapaxes(1, 2), i, j), x, w, i, j, ops="gather_mm+")
    check(
        lambda x, w, j: mx.gather_mm(x, w, rhs_indices=j), x, w.swapaxes(1, 2), j, ops="gather_mm"
    )

    check(lambda x, w, j: mx.gather_mm(x[0], w.swapaxes(1, 2), None, j), x, w, j, ops="gather_mm")

    def two_routes(x, w, i, j):
        first, second = (mx.gather_mm(x, w.swapaxes(1, 2), rhs_indices=each) for each in (i, j))
        return first * second

    check(two_routes, x, w, i, j, ops="linear linear+")
    # With ties, this order is no permutation, and has no inverse.
    check(lambda x, w, j: (x @ w[0].T)[mx.argsort(j)] * x[:, :1, :1], x, w, j, ops="linear")


@pytest.mark.parametrize(
    ("x", "w", "options", "ops"),
    [
        ((2, 5, 4, 8), (6, 1, 1, 8), {}, "linear+"),
        ((2, 5, 4, 8), (6, 1, 1, 8), {"stride": 2}, "linear+"),
        ((2, 9, 7, 3), (6, 4, 2, 3), {"stride": (4, 2)}, "linear+"),
        ((2, 9, 3), (6, 3, 3), {"stride": 3}, "linear+"),
        ((1, 2, 4, 4, 3), (6, 2, 2, 2, 3), {"stride": 2}, "linear+"),
        ((2, 8, 8, 3), (6, 2, 2, 3), {}, ""),
        ((2, 8, 8, 3), (6, 2, 2, 3), {"stride": 3}, ""),
        ((2, 8, 8, 3), (6, 2, 2, 3), {"stride": 2, "padding": 1}, ""),
        ((2, 8, 8, 3), (6, 2, 2, 3), {"stride": 2, "flip": True}, ""),
        ((2, 8, 8, 3), (6, 2, 2, 3), {"stride": 2, "kernel_dilation": 2}, ""),
        ((2, 8, 8, 4), (6, 1, 1, 2), {"groups": 2}, ""),
    ],
)
def test_convolutions(x, w, options, ops):
    fn = lambda x, w, b: mx.conv_general(x, w, **options) + b  # noqa: E731
    check(fn, *arrays(x, w, (6,)), ops=ops)
    check_gradients(fn, *arrays(x, w, (6,)))


def test_layers_of_a_kind_share_a_kernel():
    def two(x, w, scale):
        return relu((relu(x @ w.T * scale)) @ w.T * 0.25)

    first, second = plans_of(sk.compile(two), *arrays(X, (64, 64)), 0.5)
    assert first.source == second.source


@pytest.mark.sweep
def test_a_gate_with_lora_on_kernels():
    def mlp(x, w, a, b, r):
        return r + nn.gelu(adapted(x, w, a, b)) * adapted(x, -w, a, 2 * b)

    check_kernels(mlp, *arrays(X, W, (64, 4), (4, 32), Y), ops="matmul gated_linear")


@pytest.mark.sweep
def test_experts_on_kernels():
    check_kernels(
        lambda *given: experts(*given, True),
        *routed_arrays(),
        ops="gated_linear linear weighted_sum",
    )


@pytest.mark.sweep
def test_patches_on_a_kernel():
    fn = lambda x, w, b: mx.conv2d(x, w, stride=2) + b  # noqa: E731
    check_kernels(fn, *arrays((2, 5, 6, 4), (8, 2, 2, 4), (8,)), ops="linear+")


@pytest.mark.parametrize(
    ("chip", "rows", "is_fused"), [("m3-max", 33, False), ("m3-max", 32, True), ("h100", 33, True)]
)
def test_a_large_product_leaves_its_residual_to_mlx_on_metal(chip, rows, is_fused):
    def plain(x, w, residual):
        return residual + x @ w.T

    found, given = [], arrays((rows, 4096), (8, 4096), (rows, 8), dtype=mx.bfloat16)
    (plan,) = sk.explain(lambda: found.append(sk.compile(plain)(*given)), chip=chip)
    assert bool(plan.problem.program) == is_fused
    assert mx.allclose(found[0], plain(*given), rtol=0.02, atol=0.02)
