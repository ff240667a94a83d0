"""Quantized weights and LoRA in `linear`, `gated_linear` and `moe`. Every sum here is exact."""

import contextlib
import itertools

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import mlx_steelkit as sk
from mlx_steelkit.core.quantized import Format
from mlx_steelkit.runtime.samples import Storage, stored_as
from tests.support import reference
from tests.support.formats import (
    MXFP4,
    NVFP4,
    Q4,
    Coded,
    assert_equal,
    exact_and_bound,
    exact_weight,
    integers,
    stock_route,
    stored,
    wide,
)
from tests.support.harness import Target, assert_within, on

BF16, F32 = mx.bfloat16, mx.float32
Q2 = Format("affine", 2, 32)
SORTED = np.repeat([0, 2, 3], [33, 1, 6]).astype(np.uint32).reshape(2, 20)
PICKS = np.array([3, 0, 3], np.uint32)


class Side:
    """A weight with a bias and a LoRA, in NumPy and as a layer takes them."""

    def __init__(self, format, x, n, indices=None, seed=0, rank=3, rows=None):
        experts = () if indices is None else (4,)
        shape = (*experts, n, x.shape[-1])
        if format is None:
            values = integers(shape, seed)
            self.w = stored(values, BF16)
        else:
            coded = exact_weight(format, shape, seed, global_scale=format == NVFP4)
            values, self.w = coded.values, coded.quantized(BF16)
        bias = integers((*experts, n), seed)
        self.bias, self.base = stored(bias, BF16), reference.experts(x, values, bias, indices)
        rows = self.base.shape[:-1] if rows is None else rows
        left, right = integers((*rows, rank), seed), integers((*experts, rank, n), seed + 9)
        self.lora = stored(left, BF16), stored_as(right, Storage("columns", 1), F32)
        self.sums = self.base + reference.gathered(left, right, None, indices)


def routing(indices):
    if indices is None:
        return {}
    return {"indices": mx.array(indices), "sorted_indices": indices is SORTED}


def tail(y, residual):
    return mx.maximum(y, 0) + residual


# The kernel on Metal, the format, x's shape and the indices.
LINEAR = {
    "dense": ("fused", None, (2, 35, 72), None),
    "dense gemv": ("gemv", None, (72,), None),
    "dense split": ("split_k", None, (2, 3, 8200), None),
    "dense sorted": ("sorted_gather", None, (2, 20, 2, 24), SORTED),
    "affine": ("fused", Q4, (2, 35, 128), None),
    "gemv": ("gemv", NVFP4, (2, 1, 48), None),
    "split": ("split_k", NVFP4, (2, 5, 8208), None),
    "experts": ("gather", MXFP4, (2, 1, 1, 96), PICKS),
    "sorted": ("sorted_gather", NVFP4, (2, 20, 1, 48), SORTED),
}


def assert_linear(kit, case):
    _, format, shape, indices = LINEAR[case]
    x = integers(shape)
    side = Side(format, x, 37, indices)
    residual = integers(side.sums.shape)
    options = {"epilogue": tail, "operands": (stored(residual, BF16),), "out_dtype": F32}
    with kit() as plans:
        arrays = stored(x, BF16), side.w, side.bias
        result = sk.linear(*arrays, lora=side.lora, **options, **routing(indices))
    assert_equal(result, np.maximum(side.sums, 0) + residual)
    (plan,) = plans
    return plan


def by_target(cases, **chosen):
    """Every case on an M3, and on the others those that reach new code."""
    params = []
    for target in on("m3-max", "m5-max").args[1]:
        for case in chosen.get(target.id.removesuffix("-max"), cases):
            params.append(
                pytest.param(*target.values, case, id=f"{target.id}-{case}", marks=target.marks)
            )
    return pytest.mark.parametrize(("target", "case"), params)


@pytest.mark.sweep(keep=["m3-max-affine", "m5-max-dense"])
@by_target(LINEAR, m5=["dense", "affine", "sorted"], gpu=["dense", "affine", "split", "sorted"])
def test_bias_lora_and_epilogue_join_the_products_launch(target, case):
    plan = assert_linear(target.kit, case)
    assert plan.kernel == LINEAR[case][0] and plan.problem.low_ranks[0].rank == 3


@pytest.mark.parametrize("case", LINEAR)
def test_linear_on_the_stock_route(case):
    assert assert_linear(stock_route, case).layer == "stock"


@pytest.mark.sweep(keep=["m3-max"])
@on("m3-max", gpu=False)
@pytest.mark.parametrize("rows", [(), (2, 1), (5,)], ids=str)
def test_a_lora_that_is_tiny_broadcast_or_strided(target, rows):
    x = integers((2, 5, 64))
    side = Side(Q4, x, 5, rank=1, rows=rows)
    left = stored_as(wide(side.lora[0]), Storage("strided", 1), BF16)
    with target.kit():
        result = sk.linear(stored(x, BF16), side.w, side.bias, lora=(left, side.lora[1]))
    # A float32 factor does not widen the result.
    assert result.dtype == BF16
    assert_equal(result, side.sums if rows else side.base + wide(left) @ wide(side.lora[1]))


def mix(gate, up):
    return mx.maximum(gate, 0) - 3 * up


# As above, and which sides have a LoRA.
GATED = {
    "dense": ("gated_fused", None, (35, 72), None, ["up"]),
    "affine": ("gated_fused", Q2, (2, 35, 96), None, ["gate", "up"]),
    "gemv": ("gated_gemv", Q4, (3, 64), None, ["gate"]),
    "experts": ("gated_gather", NVFP4, (2, 1, 1, 48), PICKS, ["gate", "up"]),
    "sorted": ("gated_sorted_gather", Q2, (2, 20, 1, 96), SORTED, ["gate", "up"]),
}


def assert_gated(kit, case):
    _, format, shape, indices, adapted = GATED[case]
    x = integers(shape)
    sides = {name: Side(format, x, 37, indices, i, 2 + i) for i, name in enumerate(("gate", "up"))}
    options = {f"{name}_bias": side.bias for name, side in sides.items()} | routing(indices)
    options |= {f"{name}_lora": sides[name].lora for name in adapted}
    with kit() as plans:
        weights = (side.w for side in sides.values())
        result = sk.gated_linear(
            stored(x, BF16), *weights, activation=mix, out_dtype=F32, **options
        )
    gate, up = (side.sums if name in adapted else side.base for name, side in sides.items())
    assert_equal(result, np.maximum(gate, 0) - 3 * up)
    (plan,) = plans
    return plan


@pytest.mark.sweep(keep=["m3-max-gemv"])
@by_target(GATED, m5=["affine", "sorted"], gpu=["affine", "sorted"])
def test_both_gated_sides_are_one_product(target, case):
    assert assert_gated(target.kit, case).kernel == GATED[case][0]


@pytest.mark.parametrize("case", GATED)
def test_gated_linear_on_the_stock_route(case):
    assert assert_gated(stock_route, case).layer == "stock"


def test_a_swiglu_of_a_split_weight_is_one_launch():
    w, x = exact_weight(Q4, (74, 128)), integers((3, 128)) / 64
    with sk.simulate() as run:
        result = sk.gated_linear(stored(x, F32), *w.quantized(F32).split(2))
    assert len(run.launches) == 1
    gate, up = np.split(x @ w.values.T, 2, -1)
    np.testing.assert_allclose(wide(result), gate / (1 + np.exp(-gate)) * up, rtol=2.0**-18)


def test_split_gives_views_that_keep_the_format():
    w = exact_weight(NVFP4, (3, 6, 32), global_scale=True)
    for i, part in enumerate(w.quantized(F32).split(3)):
        np.testing.assert_array_equal(Coded.of(part).values, w.values[:, 2 * i : 2 * i + 2])
    large = sk.Quantized(mx.zeros((2, 512, 512), mx.uint32), *[mx.zeros((2, 512, 64))] * 2, 64, 4)
    mx.eval(large[:3])
    before = mx.get_active_memory()
    parts = large.split(2)
    mx.eval([part[:3] for part in parts])
    assert mx.get_active_memory() <= before
    for count in (0, 5, 2.0):
        with pytest.raises(ValueError, match=r"packed \(2, 512, 512\) do not make"):
            large.split(count)


@pytest.mark.sweep
@on("m3-max", "m5-max")
def test_moe_on_quantized_experts(target):
    gate, up, down = (exact_weight(Q2, (4, 32, 32), seed) for seed in range(3))
    # A GPU takes the sorted form alone, which is three kernels.
    for tokens in (40,) if target.name == "gpu" else (2, 40):
        x = np.eye(32)[np.arange(tokens) % 32]
        indices = np.random.default_rng(0).choice(np.array([0, 1, 3], np.uint32), (tokens, 2))
        weights = np.eye(2)[np.arange(tokens) % 2] * integers((tokens, 2))
        with target.kit() as plans:
            arrays = (each.quantized(mx.float16) for each in (gate, up, down))
            routes = mx.array(indices), stored(weights, mx.float16)
            result = sk.moe(stored(x, mx.float16), *arrays, *routes, activation=mix)
        kernel = "sorted_gather" if tokens == 40 else "gather"
        assert [plan.kernel for plan in plans] == [f"gated_{kernel}", kernel]
        g, u = (reference.experts(x[:, None, None], w.values, None, indices) for w in (gate, up))
        y = reference.experts(np.maximum(g, 0) - 3 * u, down.values, None, indices)
        assert_equal(result, (y[:, :, 0] * weights[..., None]).sum(1))


def assert_as_the_module(layer, x, indices=None):
    w, bias = sk.Quantized.from_module(layer), layer.get("bias")
    assert w.packed is layer.weight and not layer.trainable_parameters()
    with Target("m3-max").kit() as plans:
        result = sk.linear(stored(x, F32), w, bias, **routing(indices))

    def product(x, values):
        return reference.experts(x, values, None, indices)

    exact, bound = exact_and_bound(product, x, Coded.of(w), F32, plans[0])
    assert_within(result, exact, bound)
    return result, 2 * bound


@pytest.mark.sweep(keep=["affine"])
@pytest.mark.parametrize("format", [Format("affine", 6, 64), NVFP4], ids=str)
def test_from_mlxs_modules(format):
    mode, bits, group = format
    x = integers((2, 128))
    with mx.stream(mx.cpu):
        linear = nn.QuantizedLinear(128, 9, False, group, bits, mode)
        embedding = nn.QuantizedEmbedding(9, 128, group, bits, mode)
        for layer, own in ((linear, linear), (embedding, embedding.as_linear)):
            result, bound = assert_as_the_module(layer, x)
            assert_within(result, wide(own(stored(x, F32))), bound)


@pytest.mark.sweep(keep=["affine"])
@pytest.mark.parametrize(("format", "scaled"), [(Q4, False), (NVFP4, True)], ids=str)
def test_from_mlx_lms_experts(format, scaled):
    switch_layers = pytest.importorskip("mlx_lm.models.switch_layers")
    mode, bits, group = format
    x = integers((2, 1, 1, 64))
    with mx.stream(mx.cpu):
        layer = switch_layers.QuantizedSwitchLinear(64, 9, 4, False, group, bits, mode, scaled)
        result, bound = assert_as_the_module(layer, x, PICKS)
        assert (sk.Quantized.from_module(layer).global_scale is not None) == scaled
        if not scaled:  # a CPU refuses the other
            assert_within(result, wide(layer(stored(x, F32), mx.array(PICKS))), bound)


def test_a_global_scale_means_what_it_does_to_mlx():
    with mx.stream(mx.cpu):
        values = stored(integers((4, 64)) / 1000, F32)
        factor = mx.abs(values).max()
        packed, scales = mx.quantize(values, mode="nvfp4", global_scale=factor)
        w = sk.Quantized(packed, scales, None, 16, 4, "nvfp4", factor)
    np.testing.assert_allclose(Coded.of(w).values, wide(values), rtol=1e-6)


@contextlib.contextmanager
def auto_route():
    with Target("m3-max").kit() as plans, sk.policy("auto"):
        yield plans


@pytest.mark.sweep(keep=["gemv"])
@pytest.mark.parametrize("case", ["sorted", "gemv"])
def test_auto_checks_and_takes_the_kernel(case):
    assert assert_linear(auto_route, case).layer == assert_gated(auto_route, case).layer == "steel"


def test_auto_is_stock_on_a_cpu_and_kit_says_why():
    w, x = exact_weight(Q4, (4, 64)), integers((2, 64))
    arrays = stored(x, F32), w.quantized(F32)
    with mx.stream(mx.cpu):
        with sk.policy("auto"):
            assert_equal(sk.linear(*arrays), x @ w.values.T)
        with sk.policy("kit"), pytest.raises(sk.UnsupportedError, match=r"CPU|no Apple"):
            sk.linear(*arrays)
    with sk.policy("kit"), pytest.raises(sk.UnsupportedError, match="not float32"):
        sk.explain(sk.linear, *arrays, chip="h100")


def test_a_quantized_passes_through_compile_grad_and_vmap():
    x = integers((2, 64))
    compiled = mx.compile(sk.linear)
    for format, k in ((Q4, 64), (MXFP4, 64), (Format("affine", 8, 32), 32)):
        coded = exact_weight(format, (4, k))
        w, rows, expected = coded.quantized(F32), stored(x[:, :k], F32), x[:, :k] @ coded.values.T
        with stock_route():
            assert_equal(compiled(rows, w), expected)
            assert_equal(mx.vmap(lambda row, w=w: sk.linear(row, w))(rows), expected)
            found = mx.grad(lambda rows, w: sk.linear(rows, w).sum())(rows, w)
        assert_equal(found, np.ones((2, 4)) @ coded.values)


def test_bad_arguments_are_named():
    w, experts = (exact_weight(Q4, shape).quantized(F32) for shape in ((8, 64), (4, 8, 64)))
    x, picks, ones = mx.ones((2, 1, 64)), mx.array([3, 0]), mx.ones
    left, other = ones((2, 1, 3)), exact_weight(MXFP4, (8, 64)).quantized(F32)
    short = w._replace(scales=w.scales[:4])
    for message, call in {
        r"w\.scales must be \(8, 1\)": lambda: sk.linear(x, short),
        r"w_up\.scales must be \(8, 1\)": lambda: sk.gated_linear(x, w, short),
        "are affine4g64 and mxfp4": lambda: sk.gated_linear(x, w, other),
        "are affine4g64 and dense": lambda: sk.gated_linear(x, w, ones((8, 64))),
        "w_up must have the shape of w_gate": lambda: sk.gated_linear(x, w, w.split(2)[0]),
        r"w must be \(out, in\)": lambda: sk.linear(x, experts),
        r"w must be \(experts, out, in\)": lambda: sk.linear(x, w, indices=picks),
        r"w_down \(4, 8, 64\)": lambda: sk.moe(x, *[experts] * 3, picks[:, None, None]),
        "or a Quantized, not QuantizedLinear": lambda: sk.linear(x, nn.QuantizedLinear(64, 8)),
        "Linear does not": lambda: sk.Quantized.from_module(nn.Linear(64, 8)),
        "lora must be a pair": lambda: sk.linear(x, w, lora=left),
        r"lora\[1\] must be an mx.array": lambda: sk.linear(x, w, lora=(left, None)),
        "rank of at least 1": lambda: sk.linear(x, w, lora=(left[..., :0], ones((0, 8)))),
        r"rows, \(2, 1, 3\)": lambda: sk.linear(x, w, lora=(ones((5, 3)), ones((3, 8)))),
        r"up_lora\[1\] must be \(rank, out\), here \(3, 8\)": lambda: sk.gated_linear(
            x, w, w, up_lora=(left, ones((8, 3)))
        ),
        r"\(experts, rank, out\), here \(4, 3, 8\)": lambda: sk.linear(
            x, experts, lora=(left, ones((3, 8))), indices=picks
        ),
        "real floating-point": lambda: sk.linear(x, w, lora=(left, ones((3, 8), mx.int32))),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@pytest.mark.sweep
def test_a_call_fits_metals_buffers_or_is_refused():
    """With each count of operands up to the first that is refused, the source is generated."""
    formats, tight = (None, Q4, NVFP4), 0
    layouts = [
        ((2, 9, 64), None),
        ((2, 3, 8192), None),
        ((3, 1, 64), PICKS),
        ((2, 20, 1, 64), SORTED),
    ]
    for format, (shape, indices), gated, extras in itertools.product(
        formats, layouts, *[(0, 1)] * 2
    ):
        x = integers(shape)
        side = Side(format, x, 8, indices)
        bias, lora = (side.bias, side.lora) if extras else (None, None)
        options = {"bias": bias, "lora": lora} | routing(indices)
        if gated:
            options |= {f"{s}_{k}": options[k] for s in ("gate", "up") for k in ("bias", "lora")}
            del options["bias"], options["lora"]
        options["activation" if gated else "epilogue"] = lambda *xs: sum(xs)
        spreads = itertools.cycle([side.sums.shape, (8,), (*side.sums.shape[:-1], 1), ()])
        operands = []
        op, arrays = (sk.linear, sk.gated_linear)[gated], (stored(x, BF16), *[side.w] * (1 + gated))
        with sk.policy("kit"), pytest.raises(sk.UnsupportedError, match=r"binds 31|12 arrays"):
            for spread in itertools.islice(spreads, 32):
                (plan,) = sk.explain(op, *arrays, operands=operands, chip="m3-max", **options)
                tight += "[[buffer(30)]]" in plan.source
                assert "[[buffer(31)]]" not in plan.source
                operands.append(mx.zeros(spread))
    assert tight
