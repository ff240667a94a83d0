"""linear_cross_entropy against float64: its losses and gradients, on every route."""

from unittest import mock

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given as drawn
from hypothesis import strategies as st

import mlx_steelkit as sk
from mlx_steelkit.core.quantized import Format, dequantized
from mlx_steelkit.core.quirks.pacing import hastened
from mlx_steelkit.families.gemm import catalogue
from mlx_steelkit.families.gemm.loss import blocks
from mlx_steelkit.families.gemm.loss.backward import Backward
from mlx_steelkit.runtime.check import check, first_failure
from mlx_steelkit.runtime.registry import family_of
from mlx_steelkit.tracer.graph import Unfusable
from tests.support.harness import M5, UNIT_ROUNDOFF, Target, f64, needs_gpu, normal, on, seeded
from tests.support.machines import a_mac, kit_wins

loss = sk.linear_cross_entropy
sweep = pytest.mark.sweep


@pytest.fixture
def small_blocks(monkeypatch):
    """Of 16 rows and 48 columns."""
    monkeypatch.setattr(blocks, "SMALL", blocks.Size(16, 16 * 48))
    monkeypatch.setattr(blocks, "UNIT", 8)


@pytest.fixture
def stock(small_blocks):
    with sk.policy("stock"), mx.stream(mx.cpu):  # a GPU's float32 products may be TF32
        yield


def inputs(rows=(3, 9), vocabulary=101, depth=64, dtype=mx.float32):
    x, w = normal((*rows, depth), dtype), (normal((vocabulary, depth), dtype, 1) / 4)
    targets = np.random.default_rng(0).integers(0, vocabulary, rows)
    targets.flat[:3] = vocabulary - 1, -100, 0
    return x, w, mx.array(targets), normal((vocabulary,), dtype, 2)


def quantized(w, mode="affine"):
    parts = mx.quantize(w, mode=mode)
    format = Format(mode, 4, {"affine": 64, "mxfp4": 32, "nvfp4": 16}[mode])
    head = sk.Quantized(*(*parts, None)[:3], format.group, 4, mode)
    return head, dequantized(format, *parts)


def softcap(y, cap):
    return cap * mx.tanh(y / cap)


def exact(x, w, targets, bias=None, cap=None, weights=1.0):
    """The losses, and the gradients of their weighted sum in x, w, the bias and the cap."""
    x, w, targets = f64(x), f64(w), np.array(targets)
    y = z = x @ w.T + (0 if bias is None else f64(bias))
    slope, by_cap = 1, 0
    if cap:
        t = np.tanh(y / cap)
        z, slope, by_cap = cap * t, 1 - t**2, t - y / cap * (1 - t**2)
    total = np.logaddexp.reduce(z, -1, keepdims=True)
    hot, live = np.arange(len(w)) == targets[..., None], targets != -100
    of_z = (np.exp(z - total) - hot) * (live * weights)[..., None]
    g = (of_z * slope).reshape(-1, len(w))
    gradients = (g @ w).reshape(x.shape), g.T @ x.reshape(len(g), -1), g.sum(0)
    return (total[..., 0] - (z * hot).sum(-1)) * live, (*gradients, (of_z * by_cap).sum())


def assert_near(result, expected, tolerance=1e-5):
    """Every element, against the size of the largest."""
    assert result.shape == np.shape(expected)
    np.testing.assert_allclose(f64(result), expected, 0, tolerance * np.abs(expected).max())


def with_gradients(function, arrays, weights):
    (losses,), gradients = mx.vjp(function, list(arrays), [weights])
    return losses, gradients


def assert_all_gradients(dtype, **sizes):
    x, w, targets, bias = inputs(dtype=dtype, **sizes)
    weights = normal(targets.shape, mx.float32, 3)
    losses, gradients = with_gradients(
        lambda x, w, bias, cap: loss(x, w, targets, bias, epilogue=softcap, operands=(cap,)),
        (x, w, bias, mx.array(3.0)),
        weights,
    )
    wanted, wanted_gradients = exact(x, w, targets, bias, 3.0, f64(weights))
    assert losses.dtype == mx.float32
    assert_near(losses, wanted)
    # G is rounded once, and so is each gradient.
    for found, expected in zip(gradients, wanted_gradients, strict=True):
        assert_near(found, expected, 1e-5 + 2 * UNIT_ROUNDOFF[found.dtype])
    assert [each.dtype for each in gradients] == [dtype] * 3 + [mx.float32]


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16, mx.float16], ids=str)
def test_the_stock_route_in_blocks(stock, dtype):
    assert_all_gradients(dtype)


@on("m3-max", *M5)
@pytest.mark.parametrize("bits", [0, pytest.param(4, marks=sweep)])
def test_kernels_reduce_and_store_no_logits(target, bits):
    x, w, targets, bias = inputs((70,), 301, dtype=mx.bfloat16)
    head, w = quantized(w) if bits else (w, w)
    with target.kit() as plans:
        losses, again = (loss(x, head, targets, bias) for _ in range(2))
    assert {plan.kernel for plan in plans} == {"fused_loss"}
    assert_near(losses, exact(x, w.astype(x.dtype), targets, bias)[0])
    assert mx.array_equal(losses, again)


@sweep
@on("m3-max", "m5-max")
def test_any_rows_vocabulary_and_targets(target):
    @seeded(str(target))
    @drawn(st.integers(3, 80), st.integers(2, 400), st.integers(1, 4), st.randoms())
    def holds(rows, vocabulary, steps, random):
        x, w, _, bias = inputs((rows,), vocabulary, 64 * steps, mx.bfloat16)
        choices = [-100, *range(vocabulary)]
        targets = mx.array([0, *(random.choice(choices) for _ in range(rows - 1))])
        with target.kit() as plans:
            losses = loss(x, w, targets, bias)
        assert {plan.kernel for plan in plans} == {"fused_loss"}
        largest = np.abs(f64(x) @ f64(w).T + f64(bias)).max()
        np.testing.assert_allclose(f64(losses), exact(x, w, targets, bias)[0], 0, 1e-5 * largest)

    holds()


def test_a_kernel_writes_one_value_for_32_logits():
    x, w, targets, bias = inputs((70,), 301, dtype=mx.bfloat16)
    with sk.simulate() as run:
        loss(x, w, targets, bias)
    (launch,) = run.launches
    assert launch.counters.device_written == 4 * 70 * (10 + 1)


@sweep
@on("m3-max", "m5-max")
def test_kernels_gradients_in_blocks(target, small_blocks):
    with target.kit() as plans:
        assert_all_gradients(mx.bfloat16, rows=(2, 15), vocabulary=90)
    assert "stock" not in {plan.layer for plan in plans}


@on("m3-max")
def test_kernels_gradient_through_a_quantized_head(target):
    x, w, targets, _ = inputs((40,), dtype=mx.bfloat16)
    head, w = quantized(w)
    with target.kit() as plans:
        gradient = mx.grad(lambda x: loss(x, head, targets, reduction="sum"))(x)
    assert [plan.op for plan in plans] == ["linear_cross_entropy"] * 2 + ["quantized_matmul"]
    assert_near(gradient, exact(x, w.astype(x.dtype), targets)[1][0], 2**-7)


@pytest.mark.parametrize("mode", ["affine", "mxfp4", "nvfp4"])
def test_quantized_heads(stock, mode):
    x, w, targets, bias = inputs()
    head, w = quantized(w, mode)
    if mode == "nvfp4":
        head, w = head._replace(global_scale=mx.array(3.0 * 448)), w / 2
    losses, gradients = with_gradients(
        lambda x, bias: loss(x, head, targets, bias), (x, bias), mx.ones(targets.shape)
    )
    wanted, (of_x, _, of_bias, _) = exact(x, w, targets, bias)
    for found, expected in zip((losses, *gradients), (wanted, of_x, of_bias), strict=True):
        assert_near(found, expected)


def test_a_tied_head_gets_both_gradients(stock):
    _, w, targets, _ = inputs()
    tokens = mx.arange(27).reshape(3, 9)
    of_x, of_w, *_ = exact(w[tokens], w, targets)[1]
    of_w[:27] += of_x.reshape(27, -1)
    assert_near(mx.grad(lambda w: loss(w[tokens], w, targets, reduction="sum"))(w), of_w)


@pytest.mark.parametrize(
    "route", [None, pytest.param("m3-max", marks=sweep), pytest.param("gpu", marks=needs_gpu)]
)
def test_float16_does_not_underflow(route):
    """Each probability, over the mean's count, is under float16's smallest number."""
    x, w, targets, _ = inputs((8,), 2000, dtype=mx.float16)
    x, w = x / 1024, 1024 * w
    with Target(route).kit() if route else sk.policy("stock"):
        gradient = mx.grad(lambda x: loss(x, w, targets).sum() * 2**-20)(x)
    assert_near(gradient, exact(x, w, targets, weights=2**-20)[1][0], 2**-9)


def test_a_confident_target_keeps_its_gradient(stock):
    x, w = mx.array([[1.0]], mx.bfloat16), mx.array([[8.0], [0.0]], mx.bfloat16)
    gradient = mx.grad(lambda x: loss(x, w, mx.array([0])).sum())(x)
    assert_near(gradient, exact(x, w, [0])[1][0], 2**-7)


def test_ignored_targets_give_nothing_whatever_their_rows_hold(stock):
    x, w, targets, bias = inputs()
    wanted, wanted_gradients = exact(x, w, targets, bias, 3.0, 1 / 26)
    x[0, 1] = float("nan")
    mean, gradients = mx.value_and_grad(
        lambda x, w, bias, cap: loss(
            x, w, targets, bias, epilogue=softcap, operands=(cap,), reduction="mean"
        ),
        (0, 1, 2, 3),
    )(x, w, bias, mx.array(3.0))
    for found, each in zip((mean, *gradients), (wanted.sum() / 26, *wanted_gradients), strict=True):
        assert_near(found, each)
    assert not gradients[0][0, 1].any()
    assert loss(x, w, mx.full(targets.shape, 7), ignore_index=7, reduction="mean").item() == 0


def test_an_ignored_row_gives_nothing_when_the_epilogue_cannot_be_fused(stock):
    x, w, targets, _ = inputs()
    _, (*wanted, _, _) = exact(x, w, targets, None, 3.0)
    x[0, 1], caps = float("nan"), mx.array([2.0, 4.0])

    def total(x, w):
        return loss(x, w, targets, epilogue=lambda y: softcap(y, caps.mean()), reduction="sum")

    for found, each in zip(mx.grad(total, (0, 1))(x, w), wanted, strict=True):
        assert_near(found, each)


def test_an_ignored_row_gives_nothing_when_the_derivative_cannot_be_fused(stock):
    x, w, targets, _ = inputs()
    _, (*wanted, _, _) = exact(x, w, targets)
    x[0, 1] = float("nan")
    with mock.patch.object(Backward, "gradients", side_effect=Unfusable("too long")) as refused:
        gradients = mx.grad(lambda x, w: loss(x, w, targets, reduction="sum"), (0, 1))(x, w)
    assert refused.called
    for found, each in zip(gradients, wanted, strict=True):
        assert_near(found, each)


@pytest.mark.parametrize(
    ("dtype", "bad"),
    [(mx.int32, -1), (mx.int32, 101), (mx.int64, 2**32), (mx.uint8, 156), (mx.uint32, 2**32 - 100)],
    ids=str,
)
def test_a_target_outside_the_vocabulary_gives_nan(stock, dtype, bad):
    x, w, *_ = inputs((3,))
    targets = mx.array([5, bad, 100], dtype)
    losses, (gradient,) = with_gradients(lambda x: loss(x, w, targets), [x], mx.ones(3))
    assert mx.isnan(losses).tolist() == mx.isnan(gradient).all(-1).tolist() == [False, True, False]


@on("m3-max", *M5)
def test_kernels_take_extreme_logits(target):
    """A whole part of each row is hidden, and the rest would overflow exp."""
    x, w, _, bias = inputs((70,), 301, dtype=mx.bfloat16)
    x, bias = 64 * x, mx.where(mx.arange(301) < 130, -mx.inf, bias)
    x[3, 0], targets = float("nan"), mx.arange(200, 270)
    with target.kit():
        losses = loss(x, w, targets, bias)
    rows = [i for i in range(70) if i != 3]
    assert_near(losses[rows], exact(x[rows], w[130:], targets[rows] - 130, bias[130:])[0])
    assert mx.isnan(losses[3])


@sweep
@on("m3-max", "m5-max")
@pytest.mark.parametrize(
    ("rows", "vocabulary", "bits"), [((), 3, 0), ((2, 3), 70, 4), ((64,), 128, 0)], ids=str
)
def test_kernels_take_few_rows_and_any_strides(target, rows, vocabulary, bits):
    x, w = normal((*rows, 128), mx.float16)[..., ::2], normal((64, vocabulary), mx.float16).T / 4
    targets = (mx.arange(x.size // 64) * 13 % vocabulary).reshape(rows)
    head, w = quantized(w) if bits else (w, w)
    with target.kit():
        losses = loss(x, head, targets)
    assert_near(losses, exact(x, w.astype(x.dtype), targets)[0])


TABLE = mx.array([0.5, 1.0, 2.0])
EPILOGUES = {
    "its own shape": (lambda y, s: y * s / y.shape[-1] + mx.arange(y.shape[-1]) / 50, ()),
    "a column's scale": (lambda y, s: y * s, (101,)),
    "a row's scale": (lambda y, s: y * s, (3, 9, 1)),
    "a sequence's mask": (lambda y, s: y + s, (3, 1, 101)),
    "a position's scale": (lambda y, s: y * s, (9, 1)),
    "stop_gradient": (lambda y, s: y * mx.stop_gradient(mx.sigmoid(y * s)) + s * y, ()),
    "a table": (lambda y, s: y * s * TABLE[mx.arange(101) % 3], ()),
    "no program": (lambda y, s: y * mx.cumsum(s) / 9, (101,)),
}


@pytest.mark.parametrize("name", EPILOGUES)
def test_an_epilogue_sees_the_whole_logits(stock, name):
    (epilogue, shape), (x, w, targets, _) = EPILOGUES[name], inputs()
    targets, operand = mx.maximum(targets, 0), normal(shape, mx.float32, 4)

    def plain(x, w, s):
        z = epilogue(x @ w.T, s)
        return mx.logsumexp(z, -1) - mx.take_along_axis(z, targets[..., None], -1)[..., 0]

    found, wanted = (
        with_gradients(function, (x, w, operand), mx.ones(targets.shape))
        for function in (
            lambda x, w, s: loss(x, w, targets, epilogue=epilogue, operands=[s]),
            plain,
        )
    )
    for ours, theirs in zip((found[0], *found[1]), (wanted[0], *wanted[1]), strict=True):
        assert_near(ours, f64(theirs))


def test_a_captured_array_gets_its_gradient(stock):
    x, w, targets, _ = inputs()
    gradient = mx.grad(lambda cap: loss(x, w, targets, epilogue=lambda y: softcap(y, cap)).sum())
    assert_near(gradient(mx.array(3.0)), exact(x, w, targets, cap=3.0)[1][3])


@pytest.mark.parametrize("wrap", [lambda f: f, mx.compile, mx.checkpoint])
def test_only_wanted_gradients_are_computed(small_blocks, wrap):
    x, w, targets, bias = inputs((16,), 96)

    def products(places):
        step = wrap(mx.grad(lambda x, w, b: loss(x, w, targets, b).sum(), places))
        return sum(plan.op == "matmul" for plan in sk.explain(step, x, w, bias, chip="m3-max"))

    assert [products(places) for places in ((0,), (1,), (0, 1), (0, 1, 2))] == [2, 2, 4, 6]


def test_transforms(stock):
    x, w, targets, _ = inputs()
    losses, (of_x, of_w, *_) = exact(x, w, targets)

    def total(x, w, targets):
        return loss(x, w, targets, reduction="sum")

    mapped = mx.vmap(total, (0, None, 0))
    assert_near(mx.grad(mx.compile(total), 1)(x, w, targets), of_w)
    assert_near(mx.grad(mx.checkpoint(total))(x, w, targets), of_x)
    assert_near(mx.vmap(loss, (1, None, 1), 1)(x, w, targets), losses)
    assert_near(mx.vmap(loss, (None, 0, None))(x, mx.stack([w, w]), targets)[1], losses)
    assert_near(mx.vmap(loss, (None, None, 0))(x, w, mx.stack([targets] * 2))[1], losses)
    assert_near(mx.vmap(mx.grad(total), (0, None, 0))(x, w, targets), of_x)
    assert_near(mx.grad(lambda w: mapped(x, w, targets).sum())(w), of_w)
    (change,) = mx.jvp(lambda x: total(x, w, targets), [x], [x])[1]
    assert_near(change, (of_x * f64(x)).sum())


@sweep
def test_compile(stock):
    x, w, targets, _ = inputs((32,), 96)
    losses, (_, of_w, *_) = exact(x, w, targets)
    step = mx.compile(mx.value_and_grad(lambda w, x, targets: loss(x, w, targets).sum()))
    mx.eval(step(2 * w, x, mx.zeros_like(targets)))
    total, gradient = step(w, x, targets)
    assert_near(total, losses.sum())
    assert_near(gradient, of_w)


@sweep
def test_auto_checks_its_kernels_in_a_gradient():
    x, w, targets, _ = inputs((40,), dtype=mx.bfloat16)
    step = mx.value_and_grad(lambda x: loss(x, w, targets, reduction="sum"))
    with a_mac("m3-max"), kit_wins(), sk.policy("auto"):
        total, gradient = step(x)
        assert [plan.kernel for plan in sk.explain(step, x)] == ["fused_loss", "fused", "fused"]
    losses, gradients = exact(x, w, targets)
    assert_near(total, losses.sum())
    assert_near(gradient, gradients[0], 2**-7)


def test_derivatives_that_it_lacks_are_refused(stock):
    x, w, targets, _ = inputs()
    head = quantized(w)[0]
    with pytest.raises(ValueError, match=r"no gradient in w\.scales"):
        mx.grad(lambda s: loss(x, head._replace(scales=s), targets).sum())(head.scales)
    with pytest.raises(ValueError, match="no second derivative"):
        mx.grad(lambda x: mx.grad(lambda x: loss(x, w, targets).sum())(x).sum())(x)


@pytest.mark.parametrize("rows", [(), (0,), (2, 0)])
def test_one_row_or_none(stock, rows):
    x, w, targets = (
        normal((*rows, 8), mx.float32),
        normal((5, 8), mx.float32),
        mx.ones(rows, mx.int32),
    )
    losses, gradients = with_gradients(lambda x, w: loss(x, w, targets), (x, w), mx.ones(rows))
    assert losses.shape == rows and gradients[0].shape == x.shape
    if x.size:
        assert_near(gradients[1], exact(x, w, targets)[1][1])
    else:
        assert not gradients[1].any()


@pytest.mark.parametrize("wrap", [lambda f: f, pytest.param(mx.compile, marks=sweep)])
def test_memory_does_not_grow_with_the_logits(monkeypatch, wrap):
    monkeypatch.setattr(blocks, "SMALL", blocks.Size(256, 2**16))
    x, w, targets, _ = inputs((1024,), 8192, 4)
    mx.eval(x, w)
    with sk.policy("stock"), mx.stream(mx.cpu):
        step = mx.value_and_grad(lambda x, w: loss(x, w, targets, reduction="mean"), (0, 1))
        mx.synchronize()
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        mx.eval(wrap(step)(x, w))
    assert mx.get_peak_memory() - before < 4 * 1024 * 8192 / 8  # an eighth of the logits


def test_few_tokens_do_not_copy_the_whole_head_to_float32(monkeypatch):
    monkeypatch.setattr(blocks, "SMALL", blocks.SMALL._replace(weights=2**14))
    x, w, targets, _ = inputs((2,), 16384, 64, mx.bfloat16)
    mx.eval(x, w)
    with sk.policy("stock"), mx.stream(mx.cpu):
        mx.synchronize()
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        mx.eval(mx.grad(lambda x: loss(x, w, targets, reduction="mean"))(x))
    assert mx.get_peak_memory() - before < w.nbytes


@pytest.mark.parametrize("wrap", [lambda f: f, pytest.param(mx.compile, marks=sweep)])
@pytest.mark.parametrize("tokens", [8, 24])
def test_a_trained_head_holds_its_gradient_once(monkeypatch, wrap, tokens):
    """Even if, as in a model, much more has to be done with the gradient of x."""
    monkeypatch.setattr(blocks, "SMALL", blocks.Size(8, 8 * 256))
    monkeypatch.setattr(blocks, "UNIT", 8)
    x, w, targets, _ = inputs((tokens,), 16384, 64)
    mx.eval(x, w)

    def step(x, w):
        of_x, of_w = mx.grad(lambda x, w: loss(x, w, targets).sum(), (0, 1))(x, w)
        return hastened(of_x, 3000), of_w

    with sk.policy("stock"), mx.stream(mx.cpu):
        mx.synchronize()
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        mx.eval(gradients := wrap(step)(x, w))
    assert mx.get_peak_memory() - before < 1.3 * w.nbytes
    assert_near(gradients[1], exact(x, w, targets)[1][1])


@pytest.mark.parametrize("target", [pytest.param(Target("gpu"), marks=needs_gpu)], ids=str)
@pytest.mark.parametrize("bits", [0, 4])
def test_the_gpu_holds_few_blocks_at_once(target, bits):
    """MLX would queue them all. Each row of x is alike, so one row is the reference."""
    tokens, (x, w, targets, _) = 9000, inputs((3,), 100_001, 512, mx.bfloat16)
    x, targets, (head, w) = x[:1], targets[:1], quantized(w) if bits else (w, w)
    losses, (of_x, of_w, *_) = exact(x, w.astype(x.dtype), targets)
    mx.eval(x := mx.repeat(x, tokens, 0), targets := mx.repeat(targets, tokens), head[:3])
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    with target.kit():
        found, gradients = with_gradients(
            lambda x, w=head: loss(x, w, targets), [x] if bits else [x, w], mx.ones(tokens)
        )
        mx.eval(found, gradients)
    assert mx.get_peak_memory() - before < 2 * tokens * len(w) / 3  # a third of the logits
    assert_near(found, losses.repeat(tokens))
    for each, wanted in zip(gradients, (of_x.repeat(tokens, 0), tokens * of_w), strict=False):
        assert_near(each, wanted, 2**-7)


def test_explain_lists_each_block():
    x, w, targets = (
        mx.zeros((8192, 64), mx.bfloat16),
        mx.zeros((8000, 64)),
        mx.zeros(8192, mx.int32),
    )
    w = w.astype(x.dtype)
    for chip, head, count in (
        ("m3-max", w, 4),
        ("m5-max", quantized(w)[0], 4),
        ("h100", w, 1),
        ("h100", quantized(w)[0], 1),
    ):
        with sk.policy("kit"):
            plans = sk.explain(loss, x, head, targets, chip=chip)
        assert [(x.op, x.kernel) for x in plans] == [("linear_cross_entropy", "fused_loss")] * count
    with sk.policy("stock"):  # it stores its logits, so its blocks are small on Hopper too
        assert len(sk.explain(loss, x, w, targets, chip="h100")) == 4


@sweep
@on("m3-max", *M5)
def test_first_use_check(target):
    run = sk.sim.Run(chip=target.name, fragment_layout=target.fragment_layout)
    for plan in catalogue.every_reduction(target.chip):
        assert check(plan, None if target.name == "gpu" else run) is None


@sweep
@on("m3-max")
@pytest.mark.parametrize("bits", [0, 4])
def test_the_backward_kernels_pass_their_check(target, bits):
    """Their exponentials overflow on the check's operands, and must do so as the reference's do."""
    x, w, targets, _ = inputs((512,), 1024, 256, mx.bfloat16)
    w, epilogue = (quantized(w)[0], None) if bits else (w, lambda y: softcap(y, 30))
    step = mx.grad(lambda x: loss(x, w, targets, epilogue=epilogue).sum())
    with target.kit():
        plans = sk.explain(step, x)
    assert len(plans) == 3
    for plan in plans:
        assert check(plan, None if target.name == "gpu" else sk.sim.Run(chip=target.name)) is None


def test_the_check_notices_one_missing_logit():
    plan = catalogue.every_reduction(Target("m3-max").chip)[0]
    case = next(iter(family_of(plan.problem).cases(plan, None)))
    stock, (a, b, c, targets) = case.plan.as_stock("a reference"), case.operands
    assert first_failure([case._replace(plan=stock)]) is None
    spare = next(i for i in range(len(c)) if i not in mx.clip(targets, 0, len(c) - 1).tolist())
    hidden = mx.where(mx.arange(len(c)) == spare, -mx.inf, c)
    assert first_failure([case._replace(plan=stock, operands=(a, b, hidden, targets))])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"targets": [1, 2]}, TypeError, "targets must be an mx.array"),
        ({"targets": mx.zeros((3, 9))}, ValueError, "targets must hold integers"),
        ({"targets": mx.zeros(27, mx.int32)}, ValueError, r"in shape \(3, 9\)"),
        ({"w": mx.zeros((64, 101))}, ValueError, "last dimension of x must match"),
        ({"w": mx.zeros((2, 101, 64))}, ValueError, r"w must be \(out, in\)"),
        ({"w": mx.zeros((0, 64))}, ValueError, "at least one row"),
        ({"w": None}, TypeError, "w must be an mx.array or a Quantized"),
        ({"x": mx.zeros((3, 9, 64), mx.complex64)}, ValueError, "real floating-point"),
        (dict.fromkeys("xw", mx.zeros((9, 64), mx.int32)), ValueError, "real floating-point"),
        ({"bias": mx.zeros((9, 101))}, ValueError, r"bias must have shape \(101,\)"),
        ({"reduction": "avg"}, ValueError, "reduction must be"),
        ({"ignore_index": 1.5}, TypeError, "ignore_index must be an int"),
        ({"operands": (1.0,)}, ValueError, "there is none"),
        ({"epilogue": lambda y: y - y.max(-1, keepdims=True)}, ValueError, "element-wise"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = dict(zip(("x", "w", "targets"), inputs(), strict=False)) | change
    with pytest.raises(error, match=rf"\[linear_cross_entropy\].*{message}"):
        loss(**arguments)
