"""Every option drawn on its own, on any chip. Nearly each case compiles its own kernels."""

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mlx_steelkit as sk
from tests.support import reference
from tests.support.attention_cases import (
    LAYOUTS,
    arguments,
    assert_gradients,
    form,
    laid_out,
    sized,
)
from tests.support.attention_reference import Reference
from tests.support.formats import EVERY_FORMAT, NVFP4, assert_equal, exact_weight, integers, wide
from tests.support.harness import FLOATS, Target, seeded
from tests.support.strategies import broadcastable, operands

few = settings(max_examples=settings.default.max_examples // 4)
targets = st.builds(
    Target,
    st.sampled_from(["m5-max", "m3-max", "m1", "m2-ultra", "m4-pro", "m5", "a19", "unknown"]),
    st.sampled_from(["m5", "m1-m4"]),
)
formats = st.none() | st.sampled_from(EVERY_FORMAT)


def anyhow(data, values, dtype):
    """The same values, in drawn strides."""
    layout = data.draw(operands(values.shape, dtype).filter(lambda x: all(x.steps)))
    values = np.flip(values, [axis for axis, step in enumerate(layout.steps) if step < 0])
    return layout.holding(values if values.dtype.kind == "u" else values.astype(np.float32))


def side(data, x, n, format, dtype, indices, seed):
    """A layer's weight, bias and LoRA, and its exact sums."""
    experts = () if indices is None else (4,)
    shape = (*experts, n, x.shape[-1])
    if format is None:
        values = integers(shape, seed)
        w = anyhow(data, values, dtype)
    else:
        coded = exact_weight(format, shape, seed, format == NVFP4 and data.draw(st.booleans()))
        values, w = coded.values, coded.quantized(dtype)
        parts = [
            anyhow(data, wide(each) if each.dtype == dtype else np.array(each), each.dtype)
            for each in w[: 2 + format.is_affine]
        ]
        w = sk.Quantized(*parts, *w[len(parts) :])
    bias = integers((*experts, n), seed) if data.draw(st.booleans()) else None
    sums, lora = reference.experts(x, values, bias, indices), None
    if rank := data.draw(st.sampled_from([0, 0, 1, 8])):
        left, right = integers((*sums.shape[:-1], rank), seed), integers((*experts, rank, n), seed)
        lora = [anyhow(data, each, data.draw(st.sampled_from(FLOATS))) for each in (left, right)]
        sums = sums + reference.gathered(left, right, None, indices)
    return w, bias if bias is None else anyhow(data, bias, dtype), lora, sums


@pytest.mark.sweep
@seeded("layers")
@settings(max_examples=settings.default.max_examples // 2)
@given(st.data(), targets, formats, st.sampled_from(FLOATS), st.sampled_from(["26.2", "27.0"]))
def test_layers(data, target, format, dtype, macos):
    """Every sum is exact, so the result is the true one, rounded once."""
    m, n = (data.draw(st.sampled_from([33, 1, 2, 5, 16, 70, 128])) for _ in "mn")
    k = data.draw(st.sampled_from([3, 1, 2, 8])) * (format.group if format else 23)
    routing = data.draw(st.sampled_from([None, None, "any", "sorted"]))
    batch = data.draw(st.sampled_from([(3,), (2, 1), *([(), (1,)] * (routing is None))]))
    x = integers((m + 8, 1, k) if routing == "sorted" else (*batch, m, k))
    indices, options = None, {"out_dtype": data.draw(st.none() | st.sampled_from(FLOATS))}
    if routing:
        picks = np.random.default_rng(m).integers(0, 4, x.shape[:-2], np.uint32)
        indices = np.sort(picks) if routing == "sorted" else picks
        options |= {"indices": mx.array(indices), "sorted_indices": routing == "sorted"}

    w, bias, lora, expected = side(data, x, n, format, dtype, indices, 1)
    shift = integers(data.draw(broadcastable(expected.shape)))
    fused = {"operands": [anyhow(data, shift, data.draw(st.sampled_from(FLOATS)))]}
    kind = data.draw(st.sampled_from(["gated", "epilogue", "bare"]))
    with target.kit(macos=macos) as plans:
        if kind == "gated":
            w_up, up_bias, up_lora, up = side(data, x, n, format, dtype, indices, 2)
            fused |= {"activation": lambda gate, up, s: mx.maximum(gate, s) - up}
            sides = {"gate_bias": bias, "up_bias": up_bias, "gate_lora": lora, "up_lora": up_lora}
            result = sk.gated_linear(anyhow(data, x, dtype), w, w_up, **sides, **fused, **options)
            expected = np.maximum(expected, shift) - up
        else:
            options |= fused | {"epilogue": mx.maximum} if kind == "epilogue" else {}
            result = sk.linear(anyhow(data, x, dtype), w, bias, lora=lora, **options)
            expected = np.maximum(expected, shift) if kind == "epilogue" else expected
    assert [plan.layer != "stock" for plan in plans] == [True]
    assert result.dtype == (options["out_dtype"] or dtype)
    assert_equal(result, expected)


@st.composite
def attentions(draw, formats):
    dtype = draw(st.sampled_from(["bfloat16", "float16", "float32"]))
    key_format, value_format = draw(formats), draw(formats)
    dim, value_dim = (
        step * draw(st.integers(1, 256 // step))
        for step in (each.group if each else 4 for each in (key_format, value_format))
    )
    problem = form(
        *(dtype, dim, value_dim),
        key_format=key_format,
        value_format=value_format,
        extra_dim=draw(st.sampled_from([0, 0, 20, 64])),
        mask=draw(st.sampled_from([None, None, "bool", dtype])),
        softcap=draw(st.sampled_from([0.0, 4.0])),
        sinks=draw(st.booleans()),
        has_lse=draw(st.booleans()),
    )
    kv_heads, group = draw(st.integers(1, 2)), draw(st.integers(1, 5))
    queries = draw(st.sampled_from([37, 1, 2, 8, 9, 64, 70]))
    keys = draw(st.sampled_from([75, 1, 32, 130, 600 if queries < 10 else 5]))
    band = {"causal": draw(st.booleans()), "window": draw(st.sampled_from([0, 0, 1, 40]))}
    sizes = draw(st.integers(1, 2)), kv_heads * group, kv_heads, queries, keys
    found = arguments(sized(problem, *sizes, **band))
    layouts = st.sampled_from(list(LAYOUTS))
    return {role: laid_out(x, draw(layouts)) for role, x in found.items()}, problem.has_lse


@pytest.mark.sweep
@seeded("attention")
@few
@given(targets, attentions(formats))
def test_attention(target, case):
    found, return_lse = case
    with target.kit() as plans:
        result = sk.scaled_dot_product_attention(**found, return_lse=return_lse)
    assert [plan.layer != "stock" for plan in plans] == [True]
    Reference(**found, plans=plans).check(result)


@pytest.mark.sweep
@seeded("gradients")
@few
@given(targets, attentions(st.none()))
def test_attentions_gradients(target, case):
    assert_gradients(target, *case)
