"""Hopper's loops on more than the first-use check's small problems: many tiles and long rings."""

import functools

import mlx.core as mx
import numpy as np
import pytest

import mlx_steelkit as sk
from mlx_steelkit.core.quantized import Format
from mlx_steelkit.core.schedule import Schedule, Tile
from tests.support.attention_cases import arguments, attend, form, laid_out, sized
from tests.support.attention_reference import Reference
from tests.support.formats import (
    EVERY_FORMAT,
    Q4,
    SMALL_FLOATS,
    assert_equal,
    exact_weight,
    integers,
    multiply,
    stored,
    wide,
)
from tests.support.harness import GPU, UNIT_ROUNDOFF

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not (GPU.chip and GPU.chip.is_hopper), reason="needs a Hopper GPU"),
]


def on_schedule(loop, tile, call, parts=1):
    schedule = Schedule("hopper", loop, Tile(*tile), parts)
    with GPU.kit(schedule) as plans:
        result = call()
    assert [plan.schedule for plan in plans] == [schedule]
    return result


def operands(*shapes):
    """Small integers, whose sums are exact, and the same in bfloat16."""
    values = [integers(shape, seed) for seed, shape in enumerate(shapes)]
    return values, [stored(each, mx.bfloat16) for each in values]


@pytest.mark.parametrize("k", [328, 324, 322, 321, 336])
@pytest.mark.parametrize("loop", ["unaligned", "tma"])
def test_rows_of_every_alignment(loop, k):
    (x, w), arrays = operands((2100, k), (4504, k))
    assert_equal(on_schedule(loop, (128, 256, 64, 8, 1), lambda: sk.linear(*arrays)), x @ w.T)


@pytest.mark.parametrize("width", [112, 160, 192, 224, 256])
def test_a_bias_and_a_lora_at_every_width(width):
    (x, w, bias, left, right), (*arrays, a, b) = operands(
        (2100, 336), (4504, 336), (4504,), (2100, 19), (19, 4504)
    )
    result = on_schedule("tma", (128, width, 64, 8, 1), lambda: sk.linear(*arrays, lora=(a, b)))
    assert_equal(result, x @ w.T + bias + left @ right)


@pytest.mark.parametrize(("loop", "width"), [("tma", 256), ("tma", 224), ("unaligned", 256)])
def test_an_epilogue_that_waits_for_the_next_tile(loop, width):
    """One block of K leaves it no time to wait, and thirteen leave plenty."""

    def bump(y):
        return mx.sigmoid(y / 32) * mx.sigmoid(-y / 16)

    for k in (64, 784):
        (x, w, bias), arrays = operands((2100, k), (4509, k), (4509,))
        result = on_schedule(
            loop, (128, width, 64, 8, 1), lambda given=arrays: sk.linear(*given, epilogue=bump)
        )
        assert (
            "kIsPure = true" in sk.explain(sk.linear, *arrays, epilogue=bump, chip="h100")[0].source
        )
        y = x @ w.T + bias
        expected = 1 / (1 + np.exp(-y / 32)) / (1 + np.exp(y / 16))
        np.testing.assert_allclose(wide(result), expected, UNIT_ROUNDOFF[mx.bfloat16] + 1e-4, 1e-6)


def test_consumers_that_take_turns():
    """Up to three blocks of K are too few for a turn. The last K is copied, and not mapped."""
    for k in (64, 192, 200, 784, 321):
        (x, w, scales), (*arrays, s) = operands((4300, k), (2244, k), (2244,))
        call = functools.partial(sk.linear, *arrays, epilogue=mx.multiply, operands=(s,))
        assert_equal(on_schedule("tma", (128, 256, 64, 8, 1), call), x @ w.T * scales)


def test_a_turn_ends_only_a_tiles_last_span():
    (a, b), arrays = operands((2100, 1280), (1280, 2304))
    live = np.random.default_rng(0).random((20, 36)) < 0.8
    call = functools.partial(
        sk.block_masked_mm, *arrays, mask_rhs=mx.array(live), epilogue=mx.negative
    )
    result = on_schedule("tma", (128, 64, 64, 8, 1), call)
    assert_equal(result, -(a @ (b * np.kron(live, np.ones((64, 64))))))


@pytest.mark.parametrize(
    ("loop", "tile", "dtype"),
    [
        ("tma", (128, 256, 64, 8, 1), "bfloat16"),
        ("tma", (128, 256, 64, 8, 1), "float32"),
        ("tma", (128, 160, 64, 8, 1), "float32"),
        ("tma", (128, 112, 64, 8, 1), "float16"),
        ("cp_async", (16, 32, 256, 4, 1), "float32"),
    ],
)
def test_a_residual_in_every_layout(loop, tile, dtype):
    def gated_residual(y, residual, gate):
        return residual + gate * y

    (x, w, bias, gate), (*arrays, g) = operands((3, 701, 272), (2243, 272), (2243,), (2243,))
    values = integers((3, 2248, 2248), 9, 100)
    whole = stored(values, getattr(mx, dtype))
    for view in (
        lambda r: r[:, :701, :2243],
        lambda r: r[:, :701, 1:2244],
        lambda r: r.swapaxes(1, 2)[:, :701, :2243],
        lambda r: r[:, :1, :2243],
    ):
        options = {"epilogue": gated_residual, "operands": (view(whole), g)}
        call = functools.partial(sk.linear, *arrays, **options)
        assert "WithSource" in sk.explain(call, chip="h100")[0].kernels[0].config
        assert_equal(on_schedule(loop, tile, call), view(values) + gate * (x @ w.T + bias))


@pytest.mark.parametrize(
    ("width", "has_operand"), [(256, False), (192, False), (32, False), (256, True)]
)
def test_the_loss_over_many_tiles(width, has_operand):
    """The bias hides a whole tile's words, and targets fall in every column of a tile."""
    (x, w, bias), (a, b, _) = operands((2100, 328), (4509, 328), (4509,))
    bias[768:1536] = -np.inf
    targets = 4508 - np.arange(2100)
    options = {"epilogue": mx.multiply, "operands": (mx.array(1 / 32),)}
    options = options if has_operand else {"epilogue": lambda y: y / 32}
    call = functools.partial(
        sk.linear_cross_entropy, a, b, mx.array(targets), stored(bias, mx.bfloat16), **options
    )
    assert ("ReduceTile" in sk.explain(call, chip="h100")[0].kernels[0].config) != has_operand
    logits = (x @ w.T + bias) / 32
    expected = np.log(np.exp(logits).sum(1)) - logits[np.arange(2100), targets]
    result = on_schedule("tma", (128, width, 64, 8, 1), call)
    np.testing.assert_allclose(wide(result), expected, 2e-6)


@pytest.mark.parametrize(
    ("loop", "tile"),
    [
        ("tma", (128, 256, 64, 8, 1)),
        ("tma", (128, 160, 64, 8, 1)),
        ("cp_async", (64, 32, 128, 4, 1)),
    ],
)
def test_float32_sums_of_a_split_k(loop, tile):
    """The last tile ends in each quarter of the widest, on 16 bytes or not."""
    for n in (2308, 2401, 2480, 2558):
        (x, w), arrays = operands((2100, 528), (n, 528))
        result = on_schedule(loop, tile, functools.partial(sk.linear, *arrays), parts=2)
        assert_equal(result, x @ w.T)


@pytest.mark.parametrize(
    ("dtype", "tile", "parts"),
    [
        ("bfloat16", (16, 128, 512, 1, 8), 1),
        ("bfloat16", (16, 128, 512, 1, 8), 3),
        ("float16", (16, 112, 512, 1, 8), 1),
        ("bfloat16", (16, 160, 512, 1, 8), 1),
        ("bfloat16", (8, 112, 1024, 1, 8), 2),
        ("float16", (8, 32, 256, 1, 4), 1),
    ],
)
def test_streaming(dtype, tile, parts):
    """The second K is no multiple of a block, so its scales are copied one by one.

    The last rows come as a batch, as they do when decoding. In two tiles, only some producers have
    scales to copy in the last round.
    """
    for *rows, k in ((16, 7168), (11, 2688), (12, 1, 4096)):
        w, x = exact_weight(Q4, (1003, k)), integers((*rows, k))
        arrays = stored(x, getattr(mx, dtype)), w.quantized(getattr(mx, dtype))
        result = on_schedule("streaming", tile, lambda given=arrays: multiply(*given), parts)
        assert_equal(result, x @ w.values.T)


@pytest.mark.parametrize("format", [Q4, *EVERY_FORMAT[3:21:4], *SMALL_FLOATS], ids=str)
def test_two_rows_in_slices(format):
    """K leaves one warp a ragged turn. A lane's run has several groups, one, or half of one."""
    k, dtype = 2304 + max(32, format.group), (mx.bfloat16, mx.float16)[format.group == 32]
    gate, up = (exact_weight(format, (75, k), seed) for seed in range(2))
    for rows in (1, 2, 5):
        x = integers((rows, k))
        arrays = stored(x, dtype), gate.quantized(dtype), up.quantized(dtype)
        plain = functools.partial(sk.linear, *arrays[:2])
        gated = functools.partial(sk.gated_linear, *arrays, activation=mx.subtract)
        assert_equal(on_schedule("gemv", (2, 16, 256, 1, 4), plain), x @ gate.values.T)
        assert_equal(on_schedule("gemv", (2, 8, 256, 1, 2), gated), x @ (gate.values - up.values).T)


@pytest.mark.parametrize("width", [112, 128])
def test_each_gated_side_has_its_own_addends(width):
    def mix(gate, up):
        return mx.maximum(gate, 0) - 3 * up

    (x, gate, up, bias, left, right), (*arrays, c, a, b) = operands(
        (2100, 328), (2244, 328), (2244, 328), (2244,), (2100, 8), (8, 2244)
    )
    options = {"gate_bias": c, "up_lora": (a, b), "activation": mix}
    result = on_schedule("tma", (128, width, 64, 8, 1), lambda: sk.gated_linear(*arrays, **options))
    assert_equal(result, np.maximum(x @ gate.T + bias, 0) - 3 * (x @ up.T + left @ right))


def test_experts_on_both_sides_of_a_tall_tiles_height():
    counts = [160, 0, 161, 1, 159, 330, 96, 117]
    w, x = exact_weight(Q4, (len(counts), 2243, 1088)), integers((sum(counts), 1088))
    options = {"rhs_indices": mx.array(np.repeat(np.arange(len(counts), dtype=np.uint32), counts))}
    arrays = stored(x[:, None], mx.bfloat16), w.quantized(mx.bfloat16)
    result = on_schedule(
        "tma", (160, 128, 128, 1, 8), lambda: multiply(*arrays, sorted_indices=True, **options)
    )
    shares = zip(np.split(x, np.cumsum(counts)[:-1]), w.values, strict=True)
    assert_equal(result, np.concatenate([rows @ expert.T for rows, expert in shares])[:, None])


@pytest.mark.parametrize(
    ("dtype", "dim", "group", "options"),
    [
        pytest.param("bfloat16", 128, 64, {"causal": True}, id="plain"),
        pytest.param("bfloat16", 64, 64, {"causal": True, "window": 1500}, id="window"),
        pytest.param("float16", 128, 32, {"mask": "bool", "sinks": True}, id="masked"),
        pytest.param("bfloat16", 128, 128, {"softcap": 5.0, "has_lse": True}, id="capped"),
    ],
)
def test_a_cache_that_stays_packed(dtype, dim, group, options):
    """Few heads split their keys. Many do not, and so go round the ring."""
    formats = dict.fromkeys(("key_format", "value_format"), Format("affine", 4, group))
    problem = form(dtype, dim, **formats, **options)
    for sizes, is_split in (((1, 6, 2, 2, 4101), True), ((17, 4, 4, 2, 1301), False)):
        given = arguments(sized(problem, *sizes))
        for layout in ("contiguous", "odd offset")[: 1 + is_split]:
            strided = {role: laid_out(x, layout) for role, x in given.items()}
            result, plan = attend(GPU, strided, problem.has_lse)
            assert (plan.tile.bm, plan.parts > 1) == (8, is_split)
            Reference(**given, plans=[plan]).check(result)
