"""Each primitive's replay gives the same bits, and a wrong replay is caught before it is used."""

import mlx.core as mx
import pytest

import mlx_steelkit as sk
from mlx_steelkit.fuser import primitives
from tests.support.fusing import arrays, assert_close, uncompiled


def assigned(x, index, value):
    x[index] = value
    return x


UNARY = """abs arccos arccosh arcsin arcsinh arctan arctanh ceil cos cosh erf erfinv exp expm1 floor
    log log2 log10 log1p logical_not negative round rsqrt sigmoid sign sin sinh sqrt square tan tanh
    all any sum prod min max mean var argmin argmax sort argsort cumsum cumprod cummin
    cummax logsumexp softmax zeros_like triu transpose isnan isinf"""
BINARY = """add subtract multiply divide floor_divide remainder divmod power maximum minimum
    logaddexp arctan2 equal not_equal less less_equal greater greater_equal logical_and
    logical_or"""
BITWISE = "bitwise_and bitwise_or bitwise_xor left_shift right_shift"
# Of x (4, 6), and of i, which is [2, 0, -1].
FUNCTIONS = {
    "unary": lambda x, i: [getattr(mx, name)(x) for name in UNARY.split()],
    "binary": lambda x, i: [getattr(mx, name)(x, x[1]) for name in BINARY.split()],
    "bitwise": lambda x, i: [getattr(mx, name)(i, abs(i[::-1])) for name in BITWISE.split()],
    "along an axis": lambda x, i: [
        *(f(x, axis) for f in (mx.sum, mx.argmax, mx.sort, mx.softmax) for axis in (0, -1)),
        mx.logsumexp(x, -1),
        mx.cumsum(x, 1, reverse=True, inclusive=False),
        mx.topk(x, 2),
        mx.argpartition(x, -2, 0),
    ],
    "slices": lambda x, i: [x[1:, ::2], x[::-1, 4:0:-2], x[-1:, 3:99], x[2:2], x[1]],
    "from the end": lambda x, i: [x[:-1], x[:, -2:-5:-1], assigned(x * 1, slice(-1), 7)],
    "pieces": lambda x, i: [*x.split(3, -1), *x.split([1], 0), mx.stack([x, -x], 1), x.T.flatten()],
    "gathers": lambda x, i: [
        *(x[i], x[:, i], x[i, i], x[i[:, None], i], x[i[0]], x[1:, i], mx.take(x, i, -1)),
        x.reshape(4, 2, 3)[i, :, i],
        x.reshape(2, 4, 3)[:, i, i],
        mx.take_along_axis(x, i[None], -1),
    ],
    "scatters": lambda x, i: [
        *(x.at[i].add(x[0]), x.at[:, i].maximum(0), x.at[i, i].multiply(2), x.at[1:3].add(1)),
        assigned(x * 1, i, x[:3]),
        assigned(x * 2, (slice(1, 3), slice(None, None, -2)), 7),
        mx.put_along_axis(x, i[None], x[:, :3], 1),
    ],
    "dynamic": lambda x, i: [
        mx.slice(x, i[:1], (1,), (4, 2)),
        mx.slice_update(x, x[:1], i[:1], (0,)),
    ],
    "made": lambda x, i: [mx.arange(0.5, 2, 0.3), mx.arange(2**25 + 1, 2**25 + 3), mx.eye(3)],
    "layouts": lambda x, i: [
        *(x.view(mx.uint8), mx.as_strided(x, (3, 2), (2, 5), 1), mx.pad(x, ((1, 0), (2, 3)))),
        mx.hadamard_transform(x.T),
    ],
    "fast": lambda x, i: [
        mx.fast.rms_norm(x, None, 1e-3),
        mx.fast.layer_norm(x, x[0], None, 1e-3),
        mx.fast.rope(x[None], 4, traditional=True, base=100.0, scale=1.0, offset=i[0]),
    ],
    "quantization": lambda x, i: [w := mx.quantize(mx.tile(x[:, :4], 16)), mx.dequantize(*w)],
    "random": lambda x, i: mx.random.normal((2, 3), key=i[:2].astype(mx.uint32)),
    "gradients": lambda x, i: mx.grad(lambda x: (x[i, 1:] * x[:3, i[0], None]).max())(x),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_replays(name):
    fast, given = sk.compile(FUNCTIONS[name]), (*arrays((4, 6)), mx.array([2, 0, -1]))
    with uncompiled():
        assert_close(fast(*given), FUNCTIONS[name](*given))
    assert fast.reason is None


@pytest.mark.parametrize(
    ("name", "fn", "wrong"),
    [
        ("Sort", mx.sort, lambda node, x: mx.sort(x, 0)),
        ("Sort", mx.sort, lambda node, x: mx.sort(-x)),
        ("Sort", mx.sort, lambda node, x: mx.sort(x).T),
        ("Sort", mx.sort, lambda node, x: x),
        ("Sort", mx.sort, lambda node, x: mx.sort(x, node.arguments[3])),
        ("Concatenate", lambda x: mx.concatenate([x, -x]), lambda _, a, b: mx.concatenate([b, a])),
        ("Split", lambda x: x.split(2), lambda node, x: x.split(2)[::-1]),
        ("Split", lambda x: x.split(2), lambda node, x: x.split(2)[:1]),
    ],
)
def test_a_wrong_replay_is_never_used(name, fn, wrong, monkeypatch, request):
    monkeypatch.setitem(primitives.REPLAYS, name, wrong)
    primitives._results.cache_clear()
    request.addfinalizer(primitives._results.cache_clear)
    fast, (x,) = sk.compile(fn), arrays((4, 4))
    assert_close(fast(x), fn(x))
    assert name in fast.reason


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (mx.fft.rfft, "FFT"),
        (lambda x: x.astype(mx.float64, mx.cpu).astype(mx.float32, mx.cpu), "float64"),
        (mx.checkpoint(mx.negative), "cannot export"),
        (lambda x: mx.random.uniform(shape=(3,), key=mx.random.key(0)), "RandomBits"),
        (lambda x: mx.array_equal(x / 0 * 0, x * mx.nan, equal_nan=True), "Equal"),
    ],
)
def test_a_function_that_cannot_be_replayed_still_runs(fn, reason):
    whole = lambda x: (x @ x, fn(x))  # noqa: E731
    fast, (x,) = sk.compile(whole), arrays((4, 4))
    for found, expected in zip(fast(x), whole(x), strict=True):
        assert mx.allclose(found, expected)
    assert reason in fast.reason
    assert sk.explain(fast, x, chip="m3-max") == []
