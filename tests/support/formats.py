"""Quantized weights in NumPy, from the formats' definitions. Nothing here calls MLX's codecs."""

import contextlib
from typing import NamedTuple

import mlx.core as mx
import numpy as np

import mlx_steelkit as sk
from mlx_steelkit.core.quantized import Format
from tests.support.harness import UNIT_ROUNDOFF, Target

AFFINE = [
    Format("affine", bits, group) for bits in (1, 2, 3, 4, 5, 6, 8) for group in (32, 64, 128)
]
MXFP4, MXFP8, NVFP4 = Format("mxfp4", 4, 32), Format("mxfp8", 8, 32), Format("nvfp4", 4, 16)
SMALL_FLOATS = [MXFP4, MXFP8, NVFP4]
EVERY_FORMAT = AFFINE + SMALL_FLOATS
Q4 = Format("affine", 4, 64)


def _small_float(exponent_bits, fraction_bits):
    """The value of each code: a sign, a biased exponent and a fraction, with subnormals."""
    codes = np.arange(2 ** (exponent_bits + fraction_bits))
    exponent, fraction = codes >> fraction_bits, codes % 2**fraction_bits / 2**fraction_bits
    bias = 2 ** (exponent_bits - 1) - 1
    sizes = (fraction + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    return np.concatenate([sizes, -sizes])


E2M1 = _small_float(2, 1)
E4M3 = np.where(np.arange(256) % 128 == 127, np.nan, _small_float(4, 3))
E8M0 = np.append(2.0 ** np.arange(-127, 128), np.nan)


def pack(codes, bits):
    """Each line becomes one little-endian stream of bits."""
    stream = codes.astype(np.uint8)[..., None] >> np.arange(bits, dtype=np.uint8) & 1
    stream = stream.reshape(*codes.shape[:-1], codes.shape[-1] * bits)
    return np.packbits(stream, -1, bitorder="little").view("<u4")


def unpack(words, bits):
    stream = np.unpackbits(np.ascontiguousarray(words, "<u4").view(np.uint8), -1, bitorder="little")
    return stream.reshape(*words.shape[:-1], words.shape[-1] * 32 // bits, bits) @ 2 ** np.arange(
        bits
    )


def stored(values, dtype):
    """As an array, cast on the CPU."""
    values = np.asarray(values)
    array = mx.array(values.astype(np.float32) if values.dtype == np.float64 else values)
    return array.astype(dtype, stream=mx.cpu)


def wide(x):
    """In float64, with no work for a GPU."""
    x = x.astype(mx.float32, stream=mx.cpu)
    mx.eval(x)  # an error raised inside NumPy's conversion would abort the process
    return np.array(x).astype(np.float64)


def rounded(values, dtype):
    with np.errstate(over="ignore"):
        return wide(stored(values, dtype))


class Coded(NamedTuple):
    """A quantized weight before it is packed. Affine scales and biases hold values."""

    format: Format
    codes: np.ndarray
    scales: np.ndarray
    biases: np.ndarray | None = None
    global_scale: np.ndarray | None = None

    @classmethod
    def of(cls, w):
        format = Format(w.mode, w.bits, w.group_size)
        scales = wide(w.scales) if format.is_affine else np.array(w.scales)
        biases, factor = (None if x is None else wide(x) for x in (w.biases, w.global_scale))
        return cls(format, unpack(np.array(w.packed), w.bits), scales, biases, factor)

    @property
    def elements(self):
        if self.format.is_affine:
            return self.codes.astype(np.float64)
        return (E2M1 if self.format.bits == 4 else E4M3)[self.codes]

    @property
    def terms(self):
        """Of each weight: its scaled element, and its bias."""
        scales = self.scales
        if not self.format.is_affine:
            scales = (E4M3 if self.format.mode == "nvfp4" else E8M0)[scales]
        if self.global_scale is not None:
            scales = scales * self.global_scale[..., None, None] / (6 * 448)
        biases = np.zeros(scales.shape) if self.biases is None else self.biases
        scales, biases = (np.repeat(x, self.format.group, -1) for x in (scales, biases))
        return self.elements * scales, biases

    @property
    def values(self):
        return sum(self.terms)

    def quantized(self, dtype):
        mode, bits, group = self.format
        return sk.Quantized(
            mx.array(pack(self.codes, bits)),
            stored(self.scales, dtype if self.format.is_affine else mx.uint8),
            None if self.biases is None else stored(self.biases, dtype),
            group,
            bits,
            mode,
            None if self.global_scale is None else stored(self.global_scale, mx.float32),
        )


def exact_weight(format, shape, seed=0, global_scale=False):
    """Its values are exact in every dtype, and its sums with small integers in float32."""
    random = np.random.default_rng([seed, *shape])
    codes = random.integers(0, 2**format.bits, shape)
    groups = (*shape[:-1], shape[-1] // format.group)
    if format.is_affine:
        scales = random.choice([0.5, 1, -0.5, -1], groups)
        return Coded(format, codes, scales, -scales * random.integers(0, 2**format.bits, groups))
    if format == MXFP8:
        codes = codes & 0x8F | 0x30  # from 0.5 to 1.875
    scales = random.choice([0x30, 0x38, 0x3C] if format == NVFP4 else [126, 127, 128], groups)
    factor = np.asarray(2688 * random.choice([0.5, 2, 4], shape[:-2])) if global_scale else None
    return Coded(format, codes, scales, None, factor)


def integers(shape, seed=0, limit=2):
    """Never zero, so that every weight counts."""
    random = np.random.default_rng([seed, 1, *shape])
    return np.asarray(random.integers(1, limit + 1, shape) * random.choice([-1.0, 1.0], shape))


def multiply(x, w, transpose=True, library=sk, **options):
    """`quantized_matmul` of a Quantized, or `gather_qmm` where only that will do."""
    options |= {"transpose": transpose, "group_size": w.group_size, "bits": w.bits, "mode": w.mode}
    if w.global_scale is None and not options.keys() & {"lhs_indices", "rhs_indices"}:
        return library.quantized_matmul(x, *w[:3], **options)
    return library.gather_qmm(x, *w[:3], global_scale=w.global_scale, **options)


@contextlib.contextmanager
def stock_route():
    """Like a target's `kit`, on the CPU."""
    with Target("m3-max").kit() as plans, sk.policy("stock"), mx.stream(mx.cpu):
        yield plans


def exact_and_bound(product, x, w, dtype, plan):
    """`product(x, weights)` in float64, and how far each element of a kit result may be from it.

    A loop may round each weight to `dtype`, or sum its two terms apart. The rest is as for a dense
    product: a float32 unit for each addition, and one rounding of the result.
    """
    values, sizes = w.values, sum(map(abs, w.terms))
    subnormal = 2.0**-25 if dtype == mx.float16 else 0.0
    errors = (x.shape[-1] + 8) * 2.0**-23 * sizes
    if w.format.is_affine:
        errors += UNIT_ROUNDOFF[dtype] * abs(values) + subnormal
    if "TF32" in plan.reason:
        errors += 2 * 2.0**-10 * sizes
    exact, summing = product(x, values), product(abs(x), errors)
    return exact, summing + UNIT_ROUNDOFF[dtype] * (abs(exact) + summing) + subnormal


def assert_equal(result, expected):
    """To `expected` rounded once. NaNs must match."""
    assert result.shape == expected.shape
    np.testing.assert_array_equal(wide(result), rounded(expected, result.dtype))
