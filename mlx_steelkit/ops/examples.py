"""A typical problem for each op, from its sizes alone. The commands plan, check and time these."""

from collections.abc import Callable

import mlx.core as mx

from mlx_steelkit.dispatch.problem import Gemm, ceil_div
from mlx_steelkit.dtypes import dtype_named
from mlx_steelkit.ops import dense, layers, sparse
from mlx_steelkit.runtime.context import explain, policy

OPS = ("matmul", "addmm", "linear", "gated_linear", "block_masked_mm", "gather_mm", "segmented_mm")


def problem(
    op: str,
    sizes: tuple[int, ...],
    dtype: str,
    bias: bool = False,
    epilogue: Callable[..., mx.array] | None = None,
) -> Gemm:
    """`sizes` are M, N and K, perhaps after a count B.

    B is a batch, except that segmented_mm has B segments, and that gather_mm has B experts for its
    M sorted rows. block_masked_mm has a boolean mask on its left operand.
    """
    if bias and op not in ("linear", "gated_linear"):
        raise ValueError(f"--bias goes with linear and gated_linear, not {op}")
    *batch, m, n, k = sizes

    def blank(*shape: int, dtype: str = dtype) -> mx.array:
        return mx.zeros(shape, dtype_named(dtype))

    def call() -> mx.array:
        a, b, w = blank(*batch, m, k), blank(*batch, k, n), blank(n, k)
        c = blank(n) if bias else None
        match op:
            case "matmul":
                return dense.matmul(a, b, epilogue=epilogue)
            case "addmm":
                return dense.addmm(blank(*batch, m, n), a, b, epilogue=epilogue)
            case "linear":
                return layers.linear(a, w, c, epilogue=epilogue)
            case "gated_linear":
                return layers.gated_linear(a, w, w, gate_bias=c, up_bias=c)
            case "block_masked_mm":
                mask = blank(ceil_div(m, 64), ceil_div(k, 64), dtype="bool")
                return sparse.block_masked_mm(a, b, mask_lhs=mask, epilogue=epilogue)
            case "gather_mm":
                rows, indices = blank(m, 1, k), blank(m, dtype="uint32")
                return sparse.gather_mm(
                    rows, b, None, indices, sorted_indices=True, epilogue=epilogue
                )
        segments = blank(*batch, 2, dtype="uint32")
        return sparse.segmented_mm(blank(m, k), blank(k, n), segments, epilogue=epilogue)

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
    return [*found, problem("linear", (131, 131, 131), dtype, True, mx.erf)]
