"""A repeated call takes a short cut, which must never serve another call than its own."""

import weakref

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import mlx_steelkit as sk
from mlx_steelkit.core.chips import local_chip, parse_chip
from mlx_steelkit.core.quirks.tracers import final_graph
from mlx_steelkit.runtime import warm
from mlx_steelkit.runtime.context import Route, Session, routed
from mlx_steelkit.runtime.warm import forget_plans
from tests.support.harness import f64, needs_gpu, normal

BF16 = mx.bfloat16


def test_a_table_tells_shapes_dtypes_and_streams_apart():
    table, x = warm.Table(), mx.zeros((2, 3))
    table.add([x], "known")
    assert table.get([mx.ones((2, 3))]) == "known"
    for others in ([x.T], [x.astype(BF16)], [x, x], [[x]], [None], [object()]):
        assert table.get(others) is None
    with mx.stream(mx.new_stream(mx.default_device())):
        assert table.get([x]) is None


@pytest.mark.parametrize("transform", [mx.grad, mx.vmap, mx.compile])
def test_a_table_serves_no_call_in_a_transform(transform):
    table, found = warm.Table(), []
    for shape in ((2, 3), (3,)):
        table.add([mx.zeros(shape)], "known")

    def function(x):
        table.add([mx.zeros(5)], "constant")
        table.add([x], "traced")
        found.extend([table.get([mx.zeros(x.shape)]), table.get([x]), len(table._known)])
        return x.sum()

    transform(function)(mx.zeros((2, 3)))
    assert found == [None, None, 2] and table.get([mx.zeros((2, 3))]) == "known"


def test_a_table_stays_small_and_right():
    table = warm.Table()
    for size in [*range(300), *range(300)]:
        x = mx.zeros(size)
        assert table.get([x]) in (None, [size])
        table.add([x], [size])
        assert table.get([x]) == [size]
    assert len(table._known) <= 64


def test_look_ups_alone_do_not_fill_a_table():
    """`linears` asks about every prompt, and adds none. MLX's entry for each is its number."""
    table, x = warm.Table(), mx.zeros(1)
    first = table._number(x)
    for size in range(2, 600):
        assert table.get([mx.zeros(size)]) is None
    assert table._number(x) != first


def test_a_warm_call_still_has_its_rules():
    """MLX's own jvp would forget alpha."""
    a, c = mx.ones((2, 2)), mx.zeros((2, 2))
    with sk.policy("stock"):
        for _ in range(3):
            assert (sk.addmm(c, a, a, 3.0) == 6).all()
            assert (mx.jvp(lambda x: sk.addmm(c, x, a, 3.0), [a], [a])[1][0] == 6).all()


def test_long_decoding_keeps_few_functions(monkeypatch):
    """Each would hold a graph with some 100 KB of source."""
    kept = weakref.WeakSet()

    def executor(*_):
        kept.add(kernel := lambda q, k, v: [q])
        return kernel

    monkeypatch.setattr("mlx_steelkit.runtime.calls.executor", executor)
    q = mx.zeros((1, 1, 1, 64), BF16)
    with routed(Route("kit", Session(parse_chip("m3-max")))):
        for length in range(1, 400):
            cache = mx.zeros((1, 1, length, 64), BF16)
            sk.scaled_dot_product_attention(q, cache, cache, scale=1.0)
    assert 0 < len(kept) <= 256


def calls():
    x, w, deep = (normal(shape, BF16) for shape in ((2, 1, 256), (96, 256), (64, 8192)))
    q, cache = normal((1, 4, 1, 64), BF16), normal((1, 2, 2000, 64), BF16)
    packed = sk.Quantized(*mx.quantize(w), 64, 4)
    blocks = sk.create_block_mask(lambda b, h, q, k: k % 256 < 100, None, None, 1, 2000)
    return {
        "linear": (sk.linear, x, w),
        "split": (lambda a: sk.matmul(a, a.T, epilogue=nn.relu), deep),
        "gated": (lambda x: sk.gated_linear(x, packed, packed), x),
        "lambda": (lambda x, w: sk.linear(x, w, epilogue=lambda y: 2 * y), x, w),
        "decoding": (lambda q, k: sk.scaled_dot_product_attention(q, k, k, scale=0.1), q, cache),
        "flex": (lambda q, k: sk.flex_attention(q, k, k, block_mask=blocks), q, cache),
    }


NAMES = ["linear", "split", "gated", "lambda", "decoding", "flex"]


@pytest.mark.skipif(local_chip() is not None, reason="this is the way without a GPU")
@pytest.mark.parametrize("name", NAMES[:-1])  # a block mask's lists cannot be exported
def test_a_replay_holds_the_metal_kernels_of_a_direct_call(name, monkeypatch):
    """An export is the one place where MLX builds a Metal kernel's node without Metal."""
    function, *arrays = calls()[name]

    def kernels():
        seen = []
        with routed(Route("kit", Session(parse_chip("m3-max")))), final_graph():
            mx.export_function(
                seen.append, lambda _: [function(*arrays) for _ in "12"][1], mx.zeros(1)
            )
        nodes = [each for each in seen if each.get("name") == "CustomKernel"]
        return [(each["arguments"], [x[1:] for x in each["inputs"]]) for each in nodes]

    replayed = kernels()
    monkeypatch.setattr("mlx_steelkit.runtime.launchers.compiled", lambda function: function)
    assert replayed and replayed == kernels()


@pytest.mark.parametrize("name", [pytest.param(name, marks=needs_gpu) for name in NAMES])
def test_a_replay_reads_its_own_arrays(name):
    function, *arrays = calls()[name]
    for scale in (1, -1, 0.5):
        given = [scale * x for x in arrays]
        with sk.policy("kit"):
            result = f64(function(*given))
        with sk.policy("stock"), mx.stream(mx.cpu):
            expected = f64(function(*(x.astype(mx.float32) for x in given)))
        np.testing.assert_allclose(result, expected, rtol=0, atol=2**-6 * abs(expected).max())


@pytest.mark.parametrize("name", [pytest.param(name, marks=needs_gpu) for name in NAMES])
def test_a_compiled_call_outlives_its_plan(name):
    function, *arrays = calls()[name]
    step = mx.compile(lambda *arrays: function(*arrays))
    with sk.policy("kit"):
        expected = f64(function(*arrays))
        step(*arrays)
    forget_plans()
    np.testing.assert_array_equal(f64(step(*arrays)), expected)
    del step  # MLX aborts here if this frees one of the kit's compiled functions
