"""Drop-ins for MLX's masked, gathered and segmented products. Each takes an epilogue too."""

import numbers

import mlx.core as mx

from mlx_steelkit.core.arguments import Operands, Stream
from mlx_steelkit.families.gemm.call import Call, given
from mlx_steelkit.families.gemm.epilogue import run
from mlx_steelkit.families.gemm.product import Epilogue

_SEGMENTED = Call("segmented_mm", ("a", "b", "segments"))


def block_masked_mm(
    a: mx.array,
    b: mx.array,
    /,
    block_size: int = 64,
    mask_out: mx.array | None = None,
    mask_lhs: mx.array | None = None,
    mask_rhs: mx.array | None = None,
    *,
    epilogue: Epilogue | None = None,
    operands: Operands = (),
    out_dtype: mx.Dtype | None = None,
    stream: Stream = None,
) -> mx.array:
    """`a @ b` with each square block of the result, `a` and `b` multiplied by its mask's entry.

    Blocks under False or zero are neither loaded nor multiplied. The epilogue sees a masked block
    of the result as zeros.
    """
    roles, masks = given(mask_out=mask_out, mask_lhs=mask_lhs, mask_rhs=mask_rhs)
    if not isinstance(block_size, numbers.Integral):
        raise TypeError(
            f"[block_masked_mm] block_size must be an int, not {type(block_size).__name__}"
        )
    if masks and block_size not in (32, 64):
        raise ValueError(f"[block_masked_mm] block_size must be 32 or 64, not {block_size!r}")
    call = Call("block_masked_mm", ("a", "b", *roles), block=int(block_size) if masks else 64)
    return run(call, (a, b, *masks), epilogue, operands, out_dtype, stream)


def gather_mm(
    a: mx.array,
    b: mx.array,
    /,
    lhs_indices: mx.array | None = None,
    rhs_indices: mx.array | None = None,
    *,
    sorted_indices: bool = False,
    epilogue: Epilogue | None = None,
    operands: Operands = (),
    out_dtype: mx.Dtype | None = None,
    stream: Stream = None,
) -> mx.array:
    """`a[lhs_indices] @ b[rhs_indices]`, where indices count through each flattened batch.

    `sorted_indices` promises that `rhs_indices`, given alone, never decreases. In a kit kernel an
    index out of range gives NaN rows.
    """
    roles, indices = given(lhs=lhs_indices, rhs=rhs_indices)
    call = Call("gather_mm", ("a", "b", *roles), sorted=bool(sorted_indices))
    return run(call, (a, b, *indices), epilogue, operands, out_dtype, stream)


def segmented_mm(
    a: mx.array,
    b: mx.array,
    /,
    segments: mx.array,
    *,
    epilogue: Epilogue | None = None,
    operands: Operands = (),
    out_dtype: mx.Dtype | None = None,
    stream: Stream = None,
) -> mx.array:
    """`a[:, begin:end] @ b[begin:end]` for each pair in `segments` (..., 2), clamped to K."""
    return run(_SEGMENTED, (a, b, segments), epilogue, operands, out_dtype, stream)
