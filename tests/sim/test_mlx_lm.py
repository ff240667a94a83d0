"""The custom kernels of the installed mlx-lm run unmodified, and match their references."""

import importlib
import math
import sys

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

from mlx_steelkit import sim

EPS = 1e-5
each_dtype = pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=["f32", "bf16"])


@pytest.fixture(scope="module", autouse=True)
def as_on_a_mac():
    """mlx-lm builds its kernels on import, so these tests get a copy of it to themselves."""

    def unload():
        names = [name for name in sys.modules if name.partition(".")[0] == "mlx_lm"]
        return {name: sys.modules.pop(name) for name in names}

    loaded = unload()
    sim.install(metal_available=True)
    yield
    sim.uninstall()
    unload()
    sys.modules.update(loaded)


def find(path):
    """A name in mlx-lm, whose older releases lack some kernels."""
    module, _, name = f"mlx_lm.{path}".rpartition(".")
    try:
        return getattr(importlib.import_module(module), name)
    except (ModuleNotFoundError, AttributeError):
        if sys.version_info >= (3, 11):
            raise
        pytest.skip(f"the mlx-lm for Python 3.10 has no {path}")


def normal(*shape, dtype=mx.float32, scale=1.0):
    return (scale * mx.random.normal(shape)).astype(dtype)


def simulated(kernels, function, *arguments, checked=True, **keywords):
    """Calls `function`, and makes sure that it launched exactly the named kernels."""
    with sim.Run(checked=checked) as run:
        result = function(*arguments, **keywords)
    assert [launch.kernel for launch in run.launches] == kernels.split()
    return result


def assert_close(results, references, roundings=1):
    """Within float32's summing error, or `roundings` to bfloat16, of the largest reference."""
    if isinstance(results, mx.array):
        results, references = [results], [references]
    for result, reference in zip(results, references, strict=True):
        relative = 1e-5 + (roundings * 2**-8 if result.dtype == mx.bfloat16 else 0)
        got, wanted = (np.array(x.astype(mx.float32)) for x in (result, reference))
        assert got.shape == wanted.shape
        np.testing.assert_array_less(abs(got - wanted), relative * abs(wanted).max())


def wide(*arrays):
    return [array.astype(mx.float32) for array in arrays]


def rms(x):
    x = x.astype(mx.float32)
    return x * mx.rsqrt((x * x).mean(-1, keepdims=True) + EPS)


@pytest.mark.sweep(keep=["step-bf16"])
@each_dtype
@pytest.mark.parametrize(
    "kernel", ["step", "step_mask", "step_vec", "step_vec_mask", "step_xtree", "step_packed"]
)
def test_gated_delta(kernel, dtype):
    width = 128 if kernel == "step_packed" else 64
    q, k = (normal(2, 3, 1, width, dtype=dtype, scale=width**-0.5) for _ in "qk")
    v, beta = normal(2, 3, 2, 8, dtype=dtype), mx.sigmoid(normal(2, 3, 2, dtype=dtype))
    g = mx.sigmoid(normal(2, 3, 2, width) if "vec" in kernel else normal(2, 3, 2))
    mask = mx.array([[True] * 3, [False, True, True]]) if "mask" in kernel else None
    operands = q, k, v, g, beta, normal(2, 2, 8, width)

    entry = {"step_xtree": "gated_delta_kernel_xtree"}.get(kernel, "gated_delta_kernel")
    if kernel == "step_packed":
        find("models.gated_delta._gated_delta_kernel_packed")
        kernel += "_btree"
    step = find(f"models.gated_delta.{entry}")
    if mask is not None:
        # At a masked step all 32 lanes store the same zero: a race, though a harmless one.
        with pytest.raises(sim.KernelFault, match=r"thread 1 writes y\[48\], which thread 0 wrote"):
            step(*operands, mask)
    y, state = simulated(f"gated_delta_{kernel}", step, *operands, mask, checked=mask is None)
    wanted, wanted_state = find("models.gated_delta.gated_delta_ops")(*wide(*operands), mask)
    if mask is not None:  # the kernel writes zeros at masked steps, and the reference does not
        wanted *= mask[..., None, None]
    assert_close([y, state], [wanted, wanted_state])


@pytest.mark.sweep(keep=["bf16"])
@each_dtype
def test_ssm(dtype):
    x, b, c = (normal(2, 1, *shape, dtype=dtype) for shape in [(4, 8), (2, 64), (2, 64)])
    operands = x, normal(4), b, c, normal(4), normal(2, 1, 4), normal(4), normal(2, 4, 8, 64)
    results = simulated("ssm_kernel", find("models.ssm.ssm_update"), *operands)
    assert_close(results, find("models.ssm.ssm_attn")(*wide(*operands)))


@pytest.mark.sweep
@each_dtype
def test_rwkv7(dtype):
    operands = [normal(1, 3, 2, 32, dtype=dtype, scale=0.3) for _ in "rwkvab"]
    start = normal(1, 2, 32, 32, dtype=dtype)
    results = simulated("wkv7_kernel", find("models.rwkv7.wkv7_kernel"), *operands, start)
    steps, (state,) = [], wide(start)
    for time in range(3):
        y, state = find("models.rwkv7._wkv7_step_ops")(
            *(x[:, time] for x in wide(*operands)), state
        )
        steps.append(y[..., 0])
    assert_close(results, [mx.stack(steps, 1), state])


@pytest.mark.sweep
@each_dtype
def test_bitlinear(dtype):
    layer = find("models.bitlinear_layers.BitLinear")(160, 16, bias=False)
    codes = mx.random.randint(0, 3, (4, 4, 160))
    layer.weight = sum(codes[part] << 2 * part for part in range(4)).astype(mx.uint8)
    layer.weight_scale = mx.array([0.5], dtype)
    x = normal(3, 160, dtype=dtype)
    wanted = 0.5 * wide(x)[0] @ (codes.reshape(16, 160) - 1.0).T
    assert_close(simulated("bitlinear_matmul", layer, x), wanted)


@pytest.mark.sweep
@each_dtype
def test_attention_residuals(dtype):
    blocks = find("models.kimi_k3.ResidualBlocks")(EPS)
    for _ in range(2):
        blocks.append(normal(1, 3, 600, dtype=dtype))
    partial, weight = normal(1, 3, 600, dtype=dtype), normal(600, scale=0.04)
    mix = find("models.kimi_k3._attn_res_mix")
    result = simulated("attnres_mix", mix, blocks, partial, weight, EPS)
    assert_close(result, mix(blocks, *wide(partial), weight, EPS, use_kernel=False))


def test_sinkhorn():
    wanted = matrices = mx.softmax(normal(5, 4, 4), -1)
    sinkhorn = find("models.deepseek_v41._sinkhorn")
    result = simulated("deepseek_v41_sinkhorn", sinkhorn, matrices, iters=3, eps=mx.array([EPS]))
    for axis in (1, 2, 1, 2, 1):
        wanted = wanted / (wanted.sum(axis, keepdims=True) + EPS)
    assert_close(result, wanted)


@pytest.mark.sweep(keep=["rope-bf16"])
@each_dtype
@pytest.mark.parametrize("kernel", ["qk_norm", "qk_norm_rope"])
def test_head_norms(kernel, dtype):
    qkvg = normal(2, 3, 2 * 3 * 48, dtype=dtype)
    settings = {"n_heads": 2, "n_kv_heads": 1, "head_dim": 48, "eps": EPS, "query_scale": 0.25}
    heads = rms(qkvg.reshape(2, 3, 6, 48))
    if kernel == "qk_norm_rope":
        settings |= {"rope_base": 100.0, "offset": 5}
        turned = mx.fast.rope(
            heads.swapaxes(1, 2), 48, traditional=True, base=100.0, scale=1.0, offset=5
        )
        heads = turned.swapaxes(1, 2)
    results = simulated(kernel, find(f"kernels.{kernel}"), qkvg, **settings)
    assert_close(results, [0.25 * heads[:, :, :2], heads[:, :, 2:3]], roundings=3)


@pytest.mark.sweep
@each_dtype
def test_gated_norm(dtype):
    x, gate = normal(2, 3, 2, 48, dtype=dtype), normal(2, 3, 96, dtype=dtype)
    norm = find("kernels.rms_norm_sigmoid_gate")
    result = simulated("rms_norm_sigmoid_gate", norm, x.swapaxes(1, 2), gate, eps=EPS)
    assert_close(result, rms(x).reshape(2, 3, 96) * mx.sigmoid(*wide(gate)))


@pytest.mark.sweep
@each_dtype
def test_residual_norms(dtype):
    branch, stream, norm = normal(3, 520, dtype=dtype), normal(3, 520), nn.RMSNorm(520, EPS)
    alpha, beta, norm.weight = (mx.random.uniform(0.5, 1, (520,)) for _ in range(3))
    settings = {"alpha": alpha, "beta": beta, "post_weight": None, "post_eps": EPS}
    fused, pre_norm = find("kernels.norm_add_norm"), find("kernels.pre_norm")
    wanted = alpha * stream + beta * rms(branch).astype(dtype)

    results = simulated("norm_add_norm", fused, branch, stream, next_norm=norm, **settings)
    assert_close(results, [wanted, norm(wanted)])
    added, _ = simulated("norm_add", fused, branch, stream, next_norm=None, **settings)
    assert_close(added, wanted)
    normed = simulated("norm_add_norm_pre_norm", pre_norm, stream, norm, dtype=dtype)
    assert_close(normed, norm(stream))


@pytest.mark.sweep
@each_dtype
def test_expert_combine(dtype):
    experts, weights = normal(3, 2, 200, dtype=dtype), mx.softmax(normal(3, 2), -1)
    combine, scale = find("kernels.post_expert_norm_combine"), normal(200)
    result = simulated(
        "post_expert_norm_combine", combine, experts, weights, norm_weight=scale, eps=EPS
    )
    assert_close(result, (rms(experts * scale) * weights[..., None]).sum(1), roundings=3)


@pytest.mark.sweep(keep=["bf16"])
@each_dtype
def test_expert_routing(dtype):
    logits, bias = normal(9, 40, dtype=dtype), normal(40, scale=0.1)
    settings = {"top_k": 3, "multiplier": 0.5, "score_eps": EPS, "route_scale": 2.0}
    route = find("kernels.expert_routing")
    experts, weights = simulated("expert_routing", route, logits, bias, **settings)
    scores = mx.sigmoid(0.5 * wide(logits)[0])
    assert experts.tolist() == mx.argsort(-(scores + bias))[:, :3].tolist()
    chosen = mx.take_along_axis(scores, experts, -1)
    assert_close(weights, 2 * chosen / (chosen.sum(-1, keepdims=True) + EPS))


def kl(log_q, log_p):
    return (mx.exp(log_p) * (log_p - log_q)).sum(-1)


def js(log_q, log_p):
    middle = mx.logaddexp(log_q, log_p) - math.log(2)
    return (kl(middle, log_q) + kl(middle, log_p)) / 2


@pytest.mark.sweep
@pytest.mark.parametrize("reference", [kl, js])
def test_losses_match_when_simdgroups_keep_pace(reference):
    name, q, p = reference.__name__, normal(2, 4200, scale=2), normal(2, 4200, scale=2)
    loss, cotangent = find(f"tuner.losses.{name}_div_loss"), normal(2)

    def value_and_gradient(function):
        (value,), (gradient,) = mx.vjp(function, [q], [cotangent])
        return value, gradient

    kernels = f"{name}_forward {name}_backward"
    results = simulated(kernels, value_and_gradient, lambda q: loss(q, p), checked=False)
    assert_close(results, value_and_gradient(lambda q: reference(*map(nn.log_softmax, (q, p)))))


@pytest.mark.sweep(keep=["kl_forward"])
@pytest.mark.parametrize("kernel", ["kl_forward", "kl_backward", "js_forward", "js_backward"])
def test_losses_have_a_real_race(kernel):
    """One array carries the maxima and then the sums, with no barrier between the two uses."""
    extras = {"kl_backward": 1, "js_backward": 2}.get(kernel, 0)
    outputs = 2 if kernel == "js_forward" else 1
    with pytest.raises(sim.KernelFault, match=r"reads shared\[0\], which thread 0 wrote") as caught:
        find(f"tuner.losses._{kernel}_kernel")(
            inputs=[normal(1, 4200), normal(1, 4200), *[normal(1)] * extras],
            template=[("T", mx.float32), ("V", 4200)],
            output_shapes=[(1, 4200) if extras else (1,)] * outputs,
            output_dtypes=[mx.float32] * outputs,
            grid=(1024, 1, 1),
            threadgroup=(1024, 1, 1),
        )
    assert caught.value.kind == "race" and caught.value.file.endswith("losses.py")
