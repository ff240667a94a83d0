"""Quantized weights: how callers hold them, and what makes their arrays agree."""

import math
from collections.abc import Mapping
from numbers import Integral
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_steelkit.core.dtypes import dtype_name
from mlx_steelkit.core.operands import Shape

# nvfp4's global scale is what E2M1's largest value times E4M3's stands for.
NVFP4_RANGE = 6 * 448


class Format(NamedTuple):
    """Of a quantized B."""

    mode: str
    bits: int
    group: int

    @property
    def is_affine(self) -> bool:
        return self.mode == "affine"

    def __str__(self) -> str:
        return f"affine{self.bits}g{self.group}" if self.is_affine else self.mode


# Each mode's bits and group sizes, the default first.
_MODES: dict[str, tuple[tuple[int, ...], tuple[int, ...]]] = {
    "affine": ((4, 1, 2, 3, 5, 6, 8), (64, 32, 128)),
    "mxfp4": ((4,), (32,)),
    "mxfp8": ((8,), (32,)),
    "nvfp4": ((4,), (16,)),
}
FORMATS = tuple(
    Format(mode, bits, group)
    for mode, (widths, groups) in _MODES.items()
    for bits in widths
    for group in groups
)
# By a call's mode, bits and group_size, where None stands for the default.
_KNOWN = {
    (mode, bits, group): Format(mode, bits or widths[0], group or groups[0])
    for mode, (widths, groups) in _MODES.items()
    for bits in (None, *widths)
    for group in (None, *groups)
}


class Quantized(NamedTuple):
    """A weight as `mx.quantize` packs it: (out, in), or (experts, out, in), grouped along `in`.

    It is a view for passing to `linear`, `gated_linear` and `moe`: keep the arrays in the module.
    """

    packed: mx.array
    scales: mx.array
    biases: mx.array | None
    group_size: int
    bits: int
    mode: str = "affine"
    global_scale: mx.array | None = None

    @classmethod
    def from_module(cls, layer: Any) -> "Quantized":
        """Of an `nn.QuantizedLinear` or `QuantizedEmbedding`, or mlx-lm's quantized experts."""
        try:
            fields = layer["weight"], layer["scales"], layer.get("biases")
            return cls(*fields, layer.group_size, layer.bits, layer.mode, layer.get("global_scale"))
        except (AttributeError, IndexError, KeyError, TypeError, ValueError):
            raise TypeError(
                "[Quantized.from_module] layer must have weight, scales, group_size, bits and "
                f"mode, and {type(layer).__name__} does not"
            ) from None

    def split(self, parts: int) -> "list[Quantized]":
        """Equal views along `out`, as for a fused gate and up projection. Nothing is copied."""
        shape = self.packed.shape
        if not isinstance(parts, int) or parts < 1 or len(shape) < 2 or shape[-2] % parts:
            raise ValueError(
                f"[Quantized.split] the outputs of packed {shape} do not make {parts!r} equal parts"
            )
        packed, scales = mx.split(self.packed, parts, -2), mx.split(self.scales, parts, -2)
        biases = [None] * parts if self.biases is None else mx.split(self.biases, parts, -2)
        return [Quantized(packed[i], scales[i], biases[i], *self[3:]) for i in range(parts)]


def format_of(op: str, mode: str, bits: int | None, group_size: int | None) -> Format:
    try:
        return _KNOWN[mode, bits, group_size]
    except (KeyError, TypeError):
        raise ValueError(f"[{op}] {_why_unknown(mode, bits, group_size)}") from None


def _why_unknown(mode: object, bits: object, group_size: object) -> str:
    if not isinstance(mode, str) or mode not in _MODES:
        return f"mode must be {_one_of(tuple(map(repr, _MODES)))}, not {mode!r}"
    widths, groups = _MODES[mode]
    name, value, allowed = "bits", bits, widths
    if bits is None or (isinstance(bits, Integral) and bits in widths):
        name, value, allowed = "group_size", group_size, groups
    choices = _one_of(tuple(map(str, sorted(allowed))))
    return f"{name} must be {choices} in {mode} mode, not {value!r}"


def _one_of(choices: tuple[str, ...]) -> str:
    return " or ".join(filter(None, (", ".join(choices[:-1]), choices[-1])))


def mismatch(
    side: str, format: Format, shapes: Mapping[str, Shape], dtypes: Mapping[str, mx.Dtype]
) -> str | None:
    """What is wrong with a side's arrays, naming them by their roles in braces."""
    scales, biases, global_scale = (f"{side}_{part}" for part in ("scales", "biases", "global"))
    packed, mode = shapes[side], format.mode
    if dtypes[side] != mx.uint32:
        return f"{{{side}}} must be packed in uint32, not {dtype_name(dtypes[side])}"
    if len(packed) < 2:
        return f"{{{side}}} must have at least two dimensions"
    if format.is_affine != (biases in shapes):
        return f"{mode} mode {'needs' if format.is_affine else 'takes no'} biases"
    if format.is_affine:
        if not mx.issubdtype(mx.result_type(dtypes[scales], dtypes[biases]), mx.floating):
            return f"{{{scales}}} must be floating-point in affine mode"
    elif dtypes[scales] != mx.uint8:
        return f"{{{scales}}} must be uint8 in {mode} mode, not {dtype_name(dtypes[scales])}"

    groups, rest = divmod(packed[-1] * 32, format.bits * format.group)
    if rest or shapes[scales] != (*packed[:-1], groups):
        wanted = f"{{{scales}}} must be {(*packed[:-1], groups)}"
        if rest:
            wanted = f"the {packed[-1]} words in a row of {{{side}}} are not whole groups"
        return f"with bits={format.bits} and group_size={format.group}, {wanted}"
    if shapes.get(biases, shapes[scales]) != shapes[scales]:
        return f"{{{biases}}} must have the shape of {{{scales}}}"

    if global_scale not in shapes:
        return None
    if mode != "nvfp4":
        return f"{{{global_scale}}} goes with nvfp4 mode, not {mode}"
    if dtypes[global_scale] != mx.float32:
        return f"{{{global_scale}}} must be float32, not {dtype_name(dtypes[global_scale])}"
    if shapes[global_scale] not in (packed[:-2], (math.prod(packed[:-2]),)):
        return f"{{{global_scale}}} must have one entry for each matrix, in shape {packed[:-2]}"
    return None


def dequantized(
    format: Format, packed: mx.array, scales: mx.array, biases: mx.array | None = None
) -> mx.array:
    """In float32, without a global scale."""
    if scales.size * format.group % 32:
        # On a CPU, mx.dequantize takes only whole runs of 32 codes.
        return dequantized(format, mx.stack([packed] * 2), mx.stack([scales] * 2))[0]
    if biases is not None:
        scales, biases = scales.astype(mx.float32), biases.astype(mx.float32)
        if format.bits == 1:
            # On CUDA, mx.dequantize gives wrong values for these.
            codes = (packed[..., None] >> mx.arange(32, dtype=mx.uint32)) & 1
            groups = codes.reshape(*scales.shape, format.group) * scales[..., None]
            return (groups + biases[..., None]).flatten(-2)
    return mx.dequantize(
        packed, scales, biases, format.group, format.bits, format.mode, dtype=mx.float32
    )
