"""Drop-ins for `mx.matmul` and `mx.addmm`.

Every product takes three more keywords. `epilogue(y, *operands)` is an element-wise MLX function
that the kernel applies to each float32 sum. `operands` broadcast to the result. `out_dtype` is the
result's dtype, which is otherwise the product's own.
"""

import mlx.core as mx

from mlx_steelkit.core.arguments import Operands, Stream, number
from mlx_steelkit.families.gemm.call import Call
from mlx_steelkit.families.gemm.epilogue import run
from mlx_steelkit.families.gemm.product import Epilogue

_MATMUL = Call("matmul")


def matmul(
    a: mx.array,
    b: mx.array,
    /,
    *,
    epilogue: Epilogue | None = None,
    operands: Operands = (),
    out_dtype: mx.Dtype | None = None,
    stream: Stream = None,
) -> mx.array:
    """`epilogue(a @ b, *operands)`, with the broadcasting, promotion and 1-d rules of `mx.matmul`.

    Arrays of any strides are read in place. Sums are float32.
    """
    return run(_MATMUL, (a, b), epilogue, operands, out_dtype, stream)


def addmm(
    c: mx.array,
    a: mx.array,
    b: mx.array,
    /,
    alpha: float = 1.0,
    beta: float = 1.0,
    *,
    epilogue: Epilogue | None = None,
    operands: Operands = (),
    out_dtype: mx.Dtype | None = None,
    stream: Stream = None,
) -> mx.array:
    """`alpha * (a @ b) + beta * c`, like `mx.addmm`, and then the epilogue."""
    alpha, beta = number("addmm", "alpha", alpha), number("addmm", "beta", beta)
    call = Call("addmm", ("a", "b", "c"), False, alpha, beta)
    return run(call, (a, b, c), epilogue, operands, out_dtype, stream)
