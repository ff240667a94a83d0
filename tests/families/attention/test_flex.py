"""flex_attention and block masks, against the same functions written in NumPy."""

import functools
import runpy
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mlx_steelkit as sk
from mlx_steelkit.families.attention import gradients
from mlx_steelkit.families.attention.flex import block_mask
from tests.support.attention_cases import (
    PLAIN,
    QUANTIZED,
    WITH_LSE,
    arguments,
    assert_backward_ran,
    assert_gradients,
    assert_ran,
    each_layer,
    every_layer,
    forward_kernel,
    lazily,
    on_stock,
    sized,
)
from tests.support.attention_reference import Reference
from tests.support.formats import wide
from tests.support.harness import GPU, Target, needs_gpu, normal, on, seeded

EXAMPLES = runpy.run_path(str(Path(__file__).parents[3] / "examples/attention_variants.py"))
causal = EXAMPLES["causal"]
IDS = np.stack([np.arange(150) // 40, np.arange(150) // 97])
PREFIXES = np.array([70, 3])
SLOPES = 2.0 ** (-4 * np.arange(1, 3))


def same_document(b, h, i, j):
    return (i >= j) & (IDS[b, i] == IDS[b, j])


# Each example's arguments, and then its functions in NumPy.
VARIANTS = {
    "ALiBi": lambda: (
        {"score_mod": EXAMPLES["alibi"](2), "mask_mod": causal},
        {"score_mod": lambda s, b, h, i, j: s + SLOPES[h] * (j - i)},
    ),
    "softcap": lambda: (
        {"score_mod": EXAMPLES["softcap"](2.0), "mask_mod": causal},
        {"score_mod": lambda s, b, h, i, j: 2 * np.tanh(s / 2)},
    ),
    "relative bias": lambda: (
        {"score_mod": EXAMPLES["relative_bias"], "operands": (normal((2, 7), mx.float16),)},
        {"score_mod": lambda s, b, h, i, j, t: s + t[h, np.clip(j - i, -3, 3) + 3]},
    ),
    "sliding window": lambda: (
        {"mask_mod": EXAMPLES["sliding_window"](37)},
        {"mask_mod": lambda b, h, i, j: (i >= j) & (i - j < 37)},
    ),
    "prefix-LM": lambda: (
        {"mask_mod": EXAMPLES["prefix_lm"](mx.array(PREFIXES, mx.int32))},
        {"mask_mod": lambda b, h, i, j: (i >= j) | (j < PREFIXES[b])},
    ),
    "packed documents": lambda: (
        {"mask_mod": EXAMPLES["packed_documents"](mx.array(IDS, mx.int32))},
        {"mask_mod": same_document},
    ),
    "neighbourhood": lambda: (
        {"mask_mod": EXAMPLES["neighbourhood"](15, 1)},
        {"mask_mod": lambda b, h, i, j: (abs(i // 15 - j // 15) < 2) & (abs(i % 15 - j % 15) < 2)},
    ),
}


def factors(problem, *sizes):
    found = arguments(sized(problem, *sizes))
    return {role: found[role] for role in ("q", "k", "v", "scale")}


def blocked(options, batch, queries, keys, heads=None, **more):
    """The same options with a block mask in place of the mask function."""
    options = dict(options)
    if mask_mod := options.pop("mask_mod", None):
        options["block_mask"] = sk.create_block_mask(mask_mod, batch, heads, queries, keys, **more)
    return options


def assert_flex(target, given, options, written, **simulation):
    with target.kit(**simulation) if target else on_stock() as plans:
        result = sk.flex_attention(**given, **options, return_lse=True)
    if target:
        assert_ran(target, *plans, forward_kernel(target, given["q"]))
    known = {role: x for role, x in options.items() if role != "block_mask"}
    Reference(**given, **known | written, plans=plans).check(result)


@pytest.mark.sweep(keep=["relative bias-m3-max"])
@every_layer
@pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
def test_examples_forward_and_backward(target, variant):
    options, written = variant()
    written = {"mask_mod": options.get("mask_mod")} | written
    given = factors(WITH_LSE, 2, 2, 1, 131, 150) | blocked(options, 2, 131, 150, block_size=32)
    assert_gradients(target, given, True, sk.flex_attention, **written)


@pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
def test_examples_on_stock(variant):
    options, written = variant()
    given = factors(WITH_LSE, 2, 2, 1, 31, 150) | options
    assert_gradients(None, given, True, sk.flex_attention, **written)


@pytest.mark.sweep(keep=["dense"])
@on("m3-max")
@pytest.mark.parametrize("problem", [WITH_LSE, QUANTIZED], ids=["dense", "4 bits"])
@pytest.mark.parametrize(("heads", "queries"), [(2, 1), (6, 5)])
def test_decoding_with_each_batch_at_its_own_place(target, problem, heads, queries):
    def leaning(s, b, h, i, j):
        return s + 0.01 * (h + 1) * (j - i)

    def by_head(b, h, i, j):
        return (i >= j) & (j >= 150 * h)

    offset, given = mx.array([1090, 130]), factors(problem, 2, heads, 1, queries, 1100)
    options = blocked({"mask_mod": by_head}, 2, queries, 1100, heads, q_offset=offset)
    written = {"mask_mod": by_head, "q_offset": offset}
    assert_flex(target, given, options | {"score_mod": leaning}, written)


@pytest.mark.sweep(keep=["m5-max"])
@each_layer
def test_a_mask_function_alone_with_sinks_and_a_quantized_cache(target):
    given = factors(QUANTIZED, 1, 2, 1, 70, 50) | {"sinks": normal((2,), mx.bfloat16)}
    assert_flex(target, given, {"mask_mod": causal, "q_offset": -7}, {})


@pytest.mark.sweep(keep=["m3-max"])
@each_layer
@pytest.mark.parametrize("size", [8, 64, 4096])
def test_block_sizes(target, size):
    options, written = VARIANTS["packed documents"]()
    options = blocked(options, 2, 131, 150, block_size=size)
    assert_flex(target, factors(WITH_LSE, 2, 2, 1, 131, 150), options, written)


@pytest.mark.sweep
@pytest.mark.parametrize("chip", ["m3-max", "m5-max"])
def test_empty_blocks_are_skipped_in_both_passes_and_full_ones_read_no_mask(chip):
    given = factors(WITH_LSE, 1, 1, 1, 512, 512)

    def counted(length):
        ids = mx.arange(512) // length
        mask = sk.create_block_mask(lambda b, h, i, j: ids[i] == ids[j], None, None, 512, 512)
        with sk.simulate(chip) as run:
            mx.grad(lambda q: sk.flex_attention(**given | {"q": q}, block_mask=mask).sum())(
                given["q"]
            )
        return [each.counters for each in run.launches if each.counters.mma_flops]

    whole, quarter = counted(512), counted(128)
    assert len(whole) == 3
    assert [x.mma_flops for x in whole] == [4 * x.mma_flops for x in quarter]

    # Its blocks are all full, so it goes unnoticed that its function now hides everything.
    mask = sk.create_block_mask(
        lambda b, h, i, j, t: t[j], 1, 1, 512, 512, operands=(mx.ones(512, mx.bool_),)
    )
    mask._test.arguments[0][:] = False
    with sk.simulate(chip):
        result = sk.flex_attention(**given, block_mask=mask)
    Reference(**given).check(result)


@pytest.mark.sweep(keep=["m3-max"])
@on("m3-max", "m5-max")
def test_an_index_outside_an_operand_is_clamped(target):
    def far(s, b, h, i, j, t):
        return s + t[(j - 20) * 3] + t[i * 100000]

    def written(s, b, h, i, j, t):
        at = (j - 20) * 3
        return s + t[np.clip(np.where(at < 0, at + 9, at), 0, 8)] + t[np.minimum(i * 100000, 8)]

    options = {"score_mod": far, "operands": (normal((9,), mx.float32),)}
    for where in (target, None):
        assert_flex(where, factors(WITH_LSE, 1, 2, 1, 66, 70), options, {"score_mod": written})


@pytest.mark.sweep
@each_layer
def test_a_logit_of_minus_infinity_hides_its_key_and_a_nan_slope_there_is_harmless(target):
    def hiding(xp):
        return lambda s, b, h, i, j: xp.where(i >= j, s + xp.log((i - j) * 1.0 + 1), -np.inf)

    given = factors(WITH_LSE, 1, 2, 1, 70, 50) | {"score_mod": hiding(mx)}
    with np.errstate(all="ignore"):
        assert_gradients(target, given, True, sk.flex_attention, score_mod=hiding(np))


def root(xp, i, j):
    """NaN above the diagonal."""
    return xp.sqrt((i - j) * 1.0)


# Each is given MLX or NumPy, and takes a table and a number as operands.
NOT_FINITE_WHERE_HIDDEN = {
    "traced": lambda xp: (
        lambda s, b, h, i, j, t, c: s * xp.exp(t)[h] * root(xp, i, j) / 4 + c * root(xp, i, j)
    ),
    "hides by itself": lambda xp: (
        lambda s, b, h, i, j, t, c: xp.where(
            (i >= j) & (i - j != 3), s * t[h] / 4 + c * xp.sqrt(abs(i - j - 3) - 1.0), -np.inf
        )
    ),
    "stops a gradient": lambda xp: (
        lambda s, b, h, i, j, t, c: (
            (s * xp.exp(t)[h] / 4 + c) * (mx.stop_gradient if xp is mx else abs)(root(xp, i, j))
        )
    ),
}


@pytest.mark.sweep(keep=["traced-None", "hides.*None", "stops.*None"])
@pytest.mark.parametrize(
    "target", [None, Target("m3-max"), pytest.param(GPU, marks=needs_gpu)], ids=str
)
@pytest.mark.parametrize("name", NOT_FINITE_WHERE_HIDDEN)
def test_hidden_positions_add_nothing_to_any_gradient(target, name, monkeypatch):
    """No query of the first chunk sees a key."""
    monkeypatch.setattr(gradients, "_CHUNK_SCORES", 1)
    function = NOT_FINITE_WHERE_HIDDEN[name]
    given = factors(WITH_LSE, 1, 2, 1, 90, 20) | {"score_mod": function(mx)}
    given["operands"] = (mx.array([0.5, -0.25]), mx.array(0.25))
    if name != "hides by itself":
        given["mask_mod"] = lambda b, h, i, j, *_: i >= j
    with np.errstate(all="ignore"):
        assert_gradients(target, given, True, sk.flex_attention, score_mod=function(np))


@pytest.mark.parametrize("unfusable", [False, True])
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: lambda t: mx.jvp(f, [t], [t])[1][0],
        lambda f: mx.grad(lambda t: mx.grad(f)(t).sum()),
        lambda f: mx.grad(lambda t: mx.vmap(f)(mx.stack([t, 2 * t])).sum()),
    ],
    ids=["jvp", "second", "vmap"],
)
def test_hidden_positions_add_nothing_to_other_derivatives_on_stock(transform, unfusable):
    q, k, v = (normal((1, 2, 9, 8), mx.float32, seed) for seed in range(3))

    def loss(table, distance):
        def score_mod(s, b, h, i, j, t):
            return s * (t.sum() if unfusable else t[h]) * mx.sqrt(distance(i - j) * 1.0)

        options = {"score_mod": score_mod, "mask_mod": lambda b, h, i, j, t: i >= j}
        return mx.square(sk.flex_attention(q, k, v, operands=(table,), **options)).sum()

    with sk.policy("stock"), mx.stream(mx.cpu):
        found, finite = (
            wide(transform(functools.partial(loss, distance=each))(mx.array([0.5, -0.25])))
            for each in (lambda x: x, mx.abs)
        )
    assert np.isfinite(finite).all() and finite.all()
    np.testing.assert_allclose(found, finite, rtol=1e-5)


@pytest.mark.parametrize("options", [{}, {"mask_mod": causal}], ids=["no function", "a mask"])
def test_scores_are_float32_on_stock_too(options):
    q = normal((1, 2, 40, 64), mx.float16)
    with sk.policy("stock"):  # each query's own key takes all the weight
        assert mx.array_equal(sk.flex_attention(q * 200, q * 200, q, **options), q)


@pytest.mark.sweep
@each_layer
def test_captured_arrays_have_gradients_over_several_chunks(target, monkeypatch):
    monkeypatch.setattr(gradients, "_CHUNK_SCORES", 1)
    given, gains = factors(WITH_LSE, 1, 2, 1, 150, 40), mx.array([0.5, 1.5])

    def captured(gains):
        return sk.flex_attention(**given, score_mod=lambda s, b, h, i, j: s * gains[h])

    options = {"score_mod": lambda s, b, h, i, j, t: s * t[h], "operands": (gains,)}
    expected = assert_gradients(target, given | options, False, sk.flex_attention)[0]
    with target.kit():
        (found,) = mx.vjp(captured, [gains], [normal((1, 2, 150, 64), mx.float16, 9)])[1]
    np.testing.assert_allclose(wide(found), wide(expected), rtol=1e-5)


@on()
def test_the_gpu_holds_few_chunks_at_once(target):
    """MLX would queue many. Every score is zero, so a key's weight is 1 / length."""
    length = 8192
    q, table = mx.zeros((1, 4, length, 64), mx.float16), mx.zeros(1024)

    def total(table):
        def biased(s, b, h, i, j):
            return s + table[(i - j) & 1023]

        return sk.flex_attention(q, q, q, score_mod=biased, return_lse=True)[1].sum()

    mx.eval(q, table)
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    with target.kit():
        mx.eval(found := mx.grad(total)(table))
    assert mx.get_peak_memory() - before < 1.5 * 2**30
    np.testing.assert_allclose(wide(found), 4 * length / 1024, rtol=0.02)


@pytest.mark.sweep
@each_layer
def test_stop_gradient_is_honoured(target):
    given = factors(WITH_LSE, 1, 2, 1, 66, 40)

    def loss(q):
        frozen = {"score_mod": lambda s, b, h, i, j: mx.stop_gradient(s)}
        return sk.flex_attention(**given | {"q": q}, **frozen).sum()

    with target.kit() as plans:
        assert not wide(mx.grad(loss)(given["q"])).any()
    assert_backward_ran(target, plans)


@pytest.mark.sweep(keep=["checkpoint"])
@lazily
@pytest.mark.parametrize(
    "transform",
    [lambda f: mx.compile(mx.grad(f)), lambda f: mx.grad(mx.checkpoint(f))],
    ids=["compile", "checkpoint"],
)
def test_a_mask_that_is_made_inside_a_transform(target, transform):
    given, ids = factors(WITH_LSE, 2, 2, 1, 131, 150), mx.array(IDS, mx.int32)

    def loss(q, ids):
        mask_mod = EXAMPLES["packed_documents"](ids)
        mask = sk.create_block_mask(mask_mod, 2, None, 131, 150, block_size=32)
        return sk.flex_attention(**given | {"q": q}, block_mask=mask, return_lse=True)[0].sum()

    with target.kit() as plans:
        expected = mx.grad(loss)(given["q"], ids)
        found = transform(loss)(given["q"], ids)
        assert mx.array_equal(found, expected)
    assert_backward_ran(target, plans)


@lazily
def test_vmap_over_an_operand(target):
    given, tables = factors(WITH_LSE, 2, 2, 1, 66, 40), normal((2, 2, 7), mx.float16)

    def attend(table):
        return sk.flex_attention(**given, score_mod=EXAMPLES["relative_bias"], operands=(table,))

    with target.kit():
        assert mx.array_equal(mx.vmap(attend)(tables), mx.stack([attend(x) for x in tables]))


def test_new_contents_lengths_and_offsets_need_no_new_kernel():
    sources = set()
    for length in (65, 100, 333):
        mask_mod = EXAMPLES["packed_documents"](mx.arange(length)[None] // (length // 3))
        options = blocked({"mask_mod": mask_mod}, None, 65, length)
        given = factors(PLAIN, 1, 2, 1, 65, length)
        sources |= {
            x.source for x in sk.explain(sk.flex_attention, **given, **options, chip="m3-max")
        }
    assert len(sources) == 1 and None not in sources


def test_a_function_that_cannot_be_fused_is_stocks_or_is_refused():
    def noisy(s, b, h, i, j):
        return s + 0 * mx.random.uniform(shape=s.shape, key=mx.random.key(0))

    given = factors(WITH_LSE, 1, 2, 1, 9, 20)
    with sk.simulate() as run:
        with pytest.raises(sk.UnsupportedError, match="score_mod"):
            sk.flex_attention(**given, score_mod=noisy)
        with sk.policy("auto"):
            result = sk.flex_attention(**given, score_mod=noisy)
    assert not run.launches
    Reference(**given).check(result)


@pytest.mark.sweep
@pytest.mark.filterwarnings("error::mlx_steelkit.FallbackWarning")
@pytest.mark.parametrize("name", ["ALiBi", "relative bias", "packed documents"])
def test_the_first_use_check_passes(name):
    options = blocked(VARIANTS[name]()[0], 2, 131, 150, block_size=32)
    given = factors(WITH_LSE, 2, 2, 1, 131, 150)
    with sk.simulate() as run, sk.policy("auto"):
        mx.grad(lambda q: sk.flex_attention(**given | {"q": q}, **options).sum())(given["q"])
    kernels = ["attention", *["attention_dq"] * 2, "attention_dkv"]  # dQ's plan makes the record
    assert [x.plan.kernel for x in run.launches] == kernels


@seeded(0)
@given(st.integers(0, 70), st.integers(0, 70), st.sampled_from([8, 16]), st.integers(-9, 40))
def test_blocks_are_sorted_as_the_whole_mask_says(queries, keys, size, offset):
    def mask_mod(b, h, i, j):
        return (i - 9 * b >= j) & (i - j < 30 + 5 * h)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(block_mask, "_CHUNK", 1)
        mask = sk.create_block_mask(mask_mod, 2, 3, queries, keys, q_offset=offset, block_size=size)
    b, h, i, j = np.ogrid[:2, :3, :queries, :keys]
    seen, kinds = mask_mod(b, h, i + offset, j), np.array(mask.kinds)
    assert kinds.shape == (2, 3, -(-queries // size), -(-keys // size))
    for b, h, row, column in np.ndindex(kinds.shape):
        block = seen[b, h, row * size :, column * size :][:size, :size]
        assert kinds[b, h, row, column] == int(block.any()) + block.all()


def test_a_block_mask_never_holds_the_whole_mask():
    length = 2**14
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    mask = sk.create_block_mask(causal, None, None, length, length)
    assert mask.density == 129 / 256
    assert mx.get_peak_memory() - before < length**2 / 8
    assert mask.picture().splitlines()[1].startswith("# + . ")


def test_joined_masks():
    def odd(b, h, i, j):
        return j % 16 >= 8

    masks = [sk.and_masks(causal, odd), sk.or_masks(causal, odd), sk.and_masks(), sk.or_masks()]
    pictures = [sk.create_block_mask(x, 1, 1, 16, 16, block_size=8).picture() for x in masks]
    assert pictures == [". .\n. +", "+ #\n# #", "# #\n# #", ". .\n. ."]


MASK = sk.create_block_mask(causal, None, None, 9, 20)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"score_mod": 3}, TypeError, "score_mod must be a function"),
        ({"score_mod": lambda s: s}, TypeError, "must take score, b, h, q_idx, kv_idx and 0"),
        ({"score_mod": lambda s, *_: s - s.max(-1, keepdims=True)}, ValueError, "element-wise"),
        ({"score_mod": lambda s, *_: s > 0}, TypeError, "must return scores"),
        ({"score_mod": lambda s, *_: s + mx.ones(5)}, ValueError, "one score at a time"),
        ({"mask_mod": lambda b, h, i, j: i - j}, TypeError, "must return booleans"),
        ({"mask_mod": causal, "block_mask": MASK}, ValueError, "not both"),
        ({"block_mask": mx.ones(3)}, TypeError, "must come from create_block_mask"),
        ({"block_mask": sk.create_block_mask(causal, 3, 1, 9, 20)}, ValueError, "has shape"),
        ({"block_mask": sk.create_block_mask(causal, 1, 1, 9, 21)}, ValueError, "has shape"),
        ({"block_mask": MASK, "q_offset": 0}, ValueError, "q_offset=11, not 0"),
        ({"mask_mod": causal, "q_offset": mx.array([1, 2])}, ValueError, "q_offset must have"),
        ({"operands": (1.0,)}, ValueError, "there is neither"),
    ],
)
def test_bad_arguments(options, error, message):
    with sk.simulate(), pytest.raises(error, match=message):
        sk.flex_attention(**factors(PLAIN, 1, 2, 1, 9, 20), **options)
