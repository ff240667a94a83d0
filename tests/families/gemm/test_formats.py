"""Every code point of every format, through each main loop, against the formats' definitions."""

import mlx.core as mx
import numpy as np
import pytest

import mlx_steelkit as sk
from mlx_steelkit.core.quantized import FORMATS, Format, dequantized
from tests.support.formats import (
    AFFINE,
    E2M1,
    E4M3,
    E8M0,
    EVERY_FORMAT,
    NVFP4,
    SMALL_FLOATS,
    Coded,
    assert_equal,
    exact_weight,
    integers,
    multiply,
    pack,
    rounded,
    stored,
    wide,
)
from tests.support.harness import GPU, Target, needs_gpu, on

# The target, its rows and whether the weight is transposed.
LOOPS = {
    "gemv": (Target("m3-max"), 1, True),
    "gemv-4": (Target("m3-max"), 4, True),
    "strided-gemv": (Target("m3-max"), 1, True),
    "fragments": (Target("m3-max"), 9, True),
    "staged": (Target("m3-max"), 33, True),
    "staged-n": (Target("m3-max"), 9, False),
    "m5": (Target("m5-max"), 9, True),
    "m5-n": (Target("m5-max", "m1-m4"), 9, False),
    "gpu": (GPU, 9, True),
    "gpu-n": (GPU, 9, False),
    "gpu-gemv": (GPU, 3, True),
}
HALVES = (mx.bfloat16, mx.float16)
# A GPU's loops take each width once, and between them each width in each group.
TURNS = {"gpu": 0, "gpu-gemv": 1, "gpu-n": 2, "m5-n": 0, "gemv-4": 1, "strided-gemv": 2}


def case(loop, format, dtype):
    marks = needs_gpu if "gpu" in loop else ()
    return pytest.param(loop, format, dtype, id=f"{loop}-{format}-{str(dtype)[9:]}", marks=marks)


def decoded(loop, x, w, dtype, **options):
    target, _, transpose = LOOPS[loop]
    x = mx.repeat(stored(x, dtype), 2, -1)[:, ::2] if "strided" in loop else stored(x, dtype)
    with target.kit() as plans:
        result = multiply(x, w.quantized(dtype), transpose, **options)
    (plan,) = plans
    assert plan.layer != "stock" and plan.problem.format == w.format
    assert (plan.loop == "gemv") == ("gemv" in loop)
    assert plan.loop in loop or "m5" in loop or target is GPU
    assert (plan.layer == "nax") == ("m5" in loop) or target is GPU
    return result


def test_the_definitions():
    assert E2M1.tolist() == [sign * x for sign in (1, -1) for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
    assert E4M3[[1, 7, 8, 0x38, 0x7E, 0xFE]].tolist() == [2**-9, 7 / 512, 2**-6, 1, 448, -448]
    assert E8M0[[0, 127, 254]].tolist() == [2.0**-127, 1, 2.0**127]
    assert pack(np.array([5, 3] + [0] * 8 + [6] + [0] * 21), 3).tolist() == [0x8000001D, 1, 0]
    assert set(EVERY_FORMAT) == set(FORMATS)


@pytest.mark.parametrize("format", EVERY_FORMAT, ids=str)
def test_mlx_packs_the_same_way(format):
    w = exact_weight(format, (5, 256))
    arrays = w.quantized(mx.float32)
    assert_equal(mx.dequantize(*arrays[:6], dtype=mx.float32, stream=mx.cpu), w.values)


@pytest.mark.sweep(
    keep=[
        "^gemv-affine1",
        "^strided-gemv-affine2",
        "^fragments-affine3",
        "^staged-affine5",
        "^staged-n-affine6",
        "^m5-affine8",
    ]
)
@pytest.mark.parametrize(
    ("loop", "format", "dtype"),
    [
        case(loop, format, HALVES[(i // 3 + ("-" in loop)) % 2])
        for loop in LOOPS
        for i, format in enumerate(AFFINE)
        if loop not in TURNS or i % 3 == (i // 3 + TURNS[loop]) % 3
    ],
)
def test_every_affine_code_in_every_place(loop, format, dtype):
    _, rows, transpose = LOOPS[loop]
    lines, length = 259, 384
    shuffled = np.random.default_rng(0).integers(0, 256, length)
    codes = (np.arange(lines)[:, None] + shuffled) % 2**format.bits
    w = exact_weight(format, (lines, length))._replace(codes=codes)
    x = integers((rows, length if transpose else lines), limit=9)
    result = decoded(loop, x, w, dtype, out_dtype=mx.float32)
    assert_equal(result, x @ (w.values.T if transpose else w.values))


def lone_weights(format, transpose):
    """A result has one term, so that a NaN spoils no other."""
    count = 2**format.bits
    if transpose:
        # Every pair of an element and a scale; of mxfp8's, every seventh.
        line = np.arange(0, 256 * count, 7 if count == 256 else 1)
        codes = np.zeros((len(line), format.group), np.uint8)
        codes[range(len(line)), (line + line // count) % format.group] = line % count
        return Coded(format, codes, line[:, None] // count)
    length = max(32, count)
    codes = (np.arange(256)[:, None] + np.arange(length)) % count
    return Coded(format, codes.reshape(1, -1), np.arange(256).repeat(length // format.group)[None])


@pytest.mark.sweep(keep=["^gemv-mxfp4", "^fragments-mxfp8", "^staged-nvfp4"])
@pytest.mark.parametrize(
    ("loop", "format", "dtype"),
    [
        case(loop, format, dtype)
        for loop in LOOPS
        for format in SMALL_FLOATS
        for dtype in (HALVES if loop == "gpu" else [HALVES["-" in loop]])
    ],
)
def test_every_small_float_as_element_and_as_scale(loop, format, dtype):
    target, rows, transpose = LOOPS[loop]
    w = lone_weights(format, transpose)
    values = w.values.sum(int(transpose))
    if loop == "fragments" and format == NVFP4:  # it takes 64 steps or more
        codes, scales = np.pad(w.codes, ((0, 0), (0, 48))), np.pad(w.scales, ((0, 0), (0, 3)))
        w = w._replace(codes=codes, scales=scales)
    x = np.ones((rows, w.codes.shape[int(transpose)]))
    result, expected = wide(decoded(loop, x, w, dtype)), rounded(np.tile(values, (rows, 1)), dtype)
    if target is GPU:
        # A GPU may flush subnormal floats, and E8M0's lowest scale is one.
        tiny = abs(values) < 2.0 ** (-126 if target.chip.is_hopper else -118)
        expected = np.where(tiny & (result == 0), 0, expected)
    np.testing.assert_array_equal(result, expected)


@pytest.mark.sweep(keep=["gemv"])
@pytest.mark.parametrize(
    ("loop", "format", "dtype"),
    [case(loop, NVFP4, mx.float16) for loop in ("gemv", "staged-n", "m5", "gpu")],
)
def test_each_matrix_has_its_own_global_scale(loop, format, dtype):
    """In float32: times its scale, the last matrix is past float16's range."""
    _, rows, transpose = LOOPS[loop]
    factors = 2688 * np.array([2.0**-30, -3, 2.0**20])
    w = exact_weight(format, (3, 64, 64))._replace(global_scale=factors)
    x, values = integers((rows, 64)), w.values.swapaxes(1, 2) if transpose else w.values
    assert_equal(decoded(loop, x, w, dtype, out_dtype=mx.float32), x @ values)


@on("m3-max")
def test_one_bit_codes_on_the_stock_route(target):
    """MLX's CUDA back end can neither multiply nor dequantize them."""
    words = np.array([[0x0000FFFF, 1], [0x80000001, 0xFFFFFFFF]], np.uint32)
    scales, biases = mx.array([[2, 4], [1, -1]], mx.float16), mx.array([[0, 1], [3, 0]], mx.float16)
    x = mx.ones((1, 64), mx.float16)
    with target.kit(), sk.policy("stock"):
        result = sk.quantized_matmul(x, mx.array(words), scales, biases, True, 32, 1)
    assert result.tolist() == [[2 * 16 + 4 + 32, 2 + 3 * 32 - 32]]
    weights = dequantized(Format("affine", 1, 32), mx.array(words), scales, biases)
    assert weights.sum(-1).tolist() == result[0].tolist() and weights[1, 30:33].tolist() == [
        3,
        4,
        -1,
    ]
