"""A typical problem for each op, from its sizes alone. The commands plan, check and time these."""

from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx

from mlx_steelkit.core.dtypes import dtype_named
from mlx_steelkit.core.operands import ceil_div
from mlx_steelkit.core.quantized import FORMATS, Format, Quantized
from mlx_steelkit.families.gemm.ops import dense, layers, loss, quantized, sparse
from mlx_steelkit.families.gemm.problem import Gemm
from mlx_steelkit.runtime.context import explain, policy

_LAYER_OPS = ("linear", "gated_linear")
_QUANTIZED_OPS = ("quantized_matmul", "gather_qmm")
_LOSS = "linear_cross_entropy"
OPS = (
    *("matmul", "addmm", *_LAYER_OPS, "block_masked_mm", "gather_mm", "segmented_mm"),
    *_QUANTIZED_OPS,
    _LOSS,
)


def problem(
    op: str,
    sizes: tuple[int, ...],
    dtype: str,
    bias: bool = False,
    epilogue: Callable[..., mx.array] | None = None,
    *,
    format: Format | None = None,
    transposed: bool = True,
    rank: int = 0,
) -> Gemm:
    """`sizes` are M, N and K, perhaps after a count B. `rank` is a LoRA's.

    B is a batch, except that segmented_mm has B segments, and that the gathers have B experts for
    their M sorted rows. block_masked_mm has a boolean mask on its left operand. For
    linear_cross_entropy it is the first block of logits.
    """
    for flags, given, ops in (
        ("--bias goes", bias, (*_LAYER_OPS, _LOSS)),
        ("--lora goes", rank, _LAYER_OPS),
        ("--bits, --group-size and --mode go", format, (*_LAYER_OPS, _LOSS, *_QUANTIZED_OPS)),
        ("--untransposed goes", not transposed, _QUANTIZED_OPS),
    ):
        if given and op not in ops:
            raise ValueError(f"{flags} with {', '.join(ops[:-1])} and {ops[-1]}, not {op}")
    *batch, m, n, k = sizes
    if op in _QUANTIZED_OPS:
        format = format or FORMATS[0]
    axis, length = ("K", k) if transposed else ("N", n)
    if format and length % format.group:
        raise ValueError(f"in {format}, {axis} must be a multiple of {format.group}, not {length}")

    def blank(*shape: int, dtype: str = dtype) -> mx.array:
        return mx.zeros(shape, dtype_named(dtype))

    def packed(*experts: int) -> Quantized:
        assert format is not None
        mode, bits, group = format
        lines = (*experts, n if transposed else k)
        scales = blank(*lines, length // group, dtype=dtype if format.is_affine else "uint8")
        words = blank(*lines, length * bits // 32, dtype="uint32")
        return Quantized(words, scales, scales if format.is_affine else None, group, bits, mode)

    def call() -> mx.array:
        a, b, w = blank(*batch, m, k), blank(*batch, k, n), packed() if format else blank(n, k)
        c = blank(n) if bias else None
        lora = (blank(*batch, m, rank), blank(rank, n)) if rank else None
        rows, indices = blank(m, 1, k), blank(m, dtype="uint32")
        options: dict[str, Any] = {"epilogue": epilogue}
        if format:
            options |= {"mode": format.mode, "bits": format.bits, "group_size": format.group}
            options["transpose"] = transposed
        match op:
            case "matmul":
                return dense.matmul(a, b, **options)
            case "addmm":
                return dense.addmm(blank(*batch, m, n), a, b, **options)
            case "linear":
                return layers.linear(a, w, c, epilogue=epilogue, lora=lora)
            case "gated_linear":
                return layers.gated_linear(
                    a, w, w, gate_bias=c, up_bias=c, gate_lora=lora, up_lora=lora
                )
            case "linear_cross_entropy":
                targets = blank(*batch, m, dtype="int32")
                return loss.linear_cross_entropy(a, w, targets, c, epilogue=epilogue)
            case "block_masked_mm":
                mask = blank(ceil_div(m, 64), ceil_div(k, 64), dtype="bool")
                return sparse.block_masked_mm(a, b, mask_lhs=mask, **options)
            case "gather_mm":
                return sparse.gather_mm(rows, b, None, indices, sorted_indices=True, **options)
            case "quantized_matmul":
                return quantized.quantized_matmul(a, *packed()[:3], **options)
            case "gather_qmm":
                return quantized.gather_qmm(
                    rows, *packed(*batch)[:3], None, indices, sorted_indices=True, **options
                )
        segments = blank(*batch, 2, dtype="uint32")
        return sparse.segmented_mm(blank(m, k), blank(k, n), segments, **options)

    with policy("stock"):
        return explain(call)[0].problem


def every_wiring(dtype: str) -> list[Gemm]:
    """Small and ragged: each wiring beyond the dense ones, for many rows and for one."""
    found = []
    for m in (131, 1):
        found += [
            problem("gated_linear", (m, 131, 131), dtype, bias=True),
            problem("block_masked_mm", (2, m, 131, 195), dtype),
            problem("gather_mm", (3, m, 131, 131), dtype),
            problem("segmented_mm", (3, m, 131, 195), dtype),
        ]
    residual = mx.zeros((131, 136), dtype_named(dtype))
    return [
        *found,
        problem("linear", (131, 131, 131), dtype, True, mx.erf),
        problem("linear", (131, 136, 136), dtype, epilogue=lambda y: y + residual),
    ]


def every_quantized_wiring(dtype: str, formats: Iterator[Format]) -> list[Gemm]:
    """The same for quantized weights, each in the next format, and a LoRA on dense ones."""
    found = []
    for m in (131, 1):
        found += [
            problem("gated_linear", (m, 131, 384), dtype, True, format=next(formats)),
            problem("gather_qmm", (3, m, 131, 384), dtype, format=next(formats)),
            problem("gather_qmm", (3, m, 384, 131), dtype, format=next(formats), transposed=False),
            problem("linear", (m, 131, 384), dtype, format=next(formats), rank=8),
        ]
    return [*found, problem("linear", (131, 131, 131), dtype, rank=8)]
