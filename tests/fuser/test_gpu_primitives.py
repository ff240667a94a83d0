"""A GPU has primitives that a CPU spells out. Here they are replayed, and read by the rules."""

import mlx.core as mx
import mlx.nn as nn
import pytest

import mlx_steelkit as sk
from mlx_steelkit.tracer.size import drawn
from tests.support.fusing import arrays, assert_close, gradients, name_of
from tests.support.harness import GPU, needs_gpu

pytestmark = [*needs_gpu, pytest.mark.skipif(mx.gpu == mx.cpu, reason="needs a real GPU")]

fast = mx.fast
X, W, G = (2, 3, 64), (32, 64), (64,)
Q, ONE, KV = (2, 4, 32, 64), (2, 4, 1, 64), (2, 2, 48, 64)


def rope(x, dims=64, traditional=False, base=1e4, scale=1.0, offset=0, freqs=None):
    options = {"base": base, "scale": scale, "offset": offset, "freqs": freqs}
    return fast.rope(x, dims, traditional=traditional, **options)


def sdpa(q, k, v, mask=None, **options):
    return fast.scaled_dot_product_attention(q, k, v, scale=0.125, mask=mask, **options)


def layer(x, g, wq, wk, wo):
    h = fast.rms_norm(x, g / 8, 1e-5)
    q, k = (rope((h @ w.T)[:, None], offset=3) for w in (wq, wk))
    return x + sdpa(q, k, k, "causal")[:, 0] @ wo.T


# A function, its arguments' shapes, and the kit's ops that it becomes. They are by the primitive.
CASES = {
    "RMSNorm": {
        "alone": (lambda x, g: fast.rms_norm(x, g, 0.25), [X, G], ""),
        "no weight": (lambda x: fast.rms_norm(x, None, 0.25), [X], ""),
        "a layer's": (lambda x, g, w: fast.rms_norm(x, g, 0.25) @ w.T, [X, G, W], "linear"),
        "unweighted": (lambda x, w: fast.rms_norm(x, None, 0.25) @ w.T, [X, W], "linear"),
        "a gate's": (
            lambda x, g, a, b: nn.silu((h := fast.rms_norm(x, g, 0.25)) @ a.T) * (h @ b.T),
            [X, G, W, W],
            "gated_linear",
        ),
    },
    "LayerNorm": {
        "affine": (lambda x, g, b: fast.layer_norm(x, g, b, 0.25), [X, G, G], ""),
        "no bias": (lambda x, g: fast.layer_norm(x, g, None, 0.25), [X, G], ""),
        "no weight": (lambda x, b: fast.layer_norm(x, None, b, 0.25), [X, G], ""),
        "neither": (lambda x: fast.layer_norm(x, None, None, 0.25), [X], ""),
    },
    "RoPE": {
        "plain": (lambda x: rope(x, offset=5), [Q], ""),
        "three axes": (lambda x: rope(x, offset=5), [X], ""),
        "in part": (lambda x: rope(x, 32, True, 100.0, 0.5), [Q], ""),
        "offsets": (lambda x: rope(x, offset=mx.array([7, 2])), [Q], ""),
        "frequencies": (
            lambda x, f: rope(x, base=None, freqs=1 + abs(f.astype(mx.float32))),
            [Q, (32,)],
            "",
        ),
    },
    "ScaledDotProductAttention": {
        "plain": (sdpa, [Q, KV, KV], "attention"),
        "causal": (lambda *qkv: sdpa(*qkv, "causal"), [Q, KV, KV], "attention"),
        "window": (lambda *qkv: sdpa(*qkv, "causal", window_size=9), [Q, KV, KV], "attention"),
        "additive": (sdpa, [Q, KV, KV, (2, 1, 32, 48)], "attention"),
        "one query": (sdpa, [ONE, KV, KV], "attention"),
        "sinks": (lambda q, k, v, s: sdpa(q, k, v, sinks=s), [ONE, KV, KV, (4,)], "attention"),
        "latent": (
            lambda q, k, v, q2, k2: sdpa(q, k, v, (q2 / 8) @ k2.swapaxes(-1, -2)),
            [Q, KV, KV, Q, (2, 1, 48, 64)],
            "attention",
        ),
        "a layer": (layer, [(2, 2, 64), G, *[(64, 64)] * 3], "linears rope attention linear+"),
    },
}


@pytest.fixture(params=[(kind, name) for kind in CASES for name in CASES[kind]], ids="-".join)
def case(request):
    primitive, name = request.param
    fn, shapes, ops = CASES[primitive][name]
    given = arrays(*shapes, dtype=mx.bfloat16)
    if primitive not in drawn([fn(*given)]):
        pytest.skip(f"MLX spells this {primitive} out on this GPU")
    return fn, given, ops.split()


def test_the_stock_route(case):
    fn, given, _ = case
    with sk.policy("stock"):
        assert_close((compiled := sk.compile(fn))(*given), fn(*given))
    assert compiled.reason is None


def test_kernels(case):
    fn, given, ops = case
    with GPU.kit() as plans:
        assert_close(sk.compile(fn)(*given), fn(*given))
    assert set(ops) <= set(map(name_of, plans))
    with sk.policy("kit"):  # with no session, the kernels are inside a compiled graph
        found = sk.compile(fn)(*given)
    assert drawn([found]).count("CustomKernel") >= len(ops)
    assert_close(found, fn(*given))


def test_gradients(case):
    fn, given, _ = case
    loss = lambda fn: gradients(lambda x: fn(x, *given[1:]), given[0])  # noqa: E731
    with sk.policy("stock"):
        compiled = sk.compile(fn)
        assert_close(loss(compiled), loss(fn))
    assert compiled.reason is None


def test_a_boolean_mask():
    """On CUDA, MLX's op passes it through a primitive that MLX cannot export."""
    *qkv, noise = arrays(Q, KV, KV, (32, 48), dtype=mx.bfloat16)
    compiled, given = sk.compile(sdpa), (*qkv, noise > -1)
    with GPU.kit() as plans:
        assert_close(compiled(*given), sdpa(*given))
    if "Contiguous" in drawn([sdpa(*given)]):
        assert GPU.chip.is_hopper and "Contiguous" in compiled.reason
    else:
        assert list(map(name_of, plans)) == ["attention"]
