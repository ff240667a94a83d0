"""A dense product's arguments: checked, and brought to the one form that kernels take."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from mlx_steelkit.dispatch.plan import Addend, Gemm

Shape = tuple[int, ...]


class Call(NamedTuple):
    """What an op asks for, apart from its arrays: alpha * A B + beta * C."""

    op: str
    names: tuple[str, str, str]  # of A, B and C, for error messages
    weight: bool = False  # B is stored (n, k)
    alpha: float = 1.0
    beta: float = 1.0


def describe(call: Call, shapes: Sequence[Shape], dtypes: Sequence[mx.Dtype]) -> tuple[Gemm, Shape]:
    """The problem, and the shape of the result as the caller sees it."""
    a, b = shapes[:2]
    given = ", ".join(f"{name} {shape}" for name, shape in zip(call.names, shapes, strict=False))

    def refuse(problem: str) -> ValueError:
        return ValueError(f"[{call.op}] {problem}: got {given}")

    a_name, b_name, c_name = call.names
    if not a or not b:
        raise refuse(f"{b_name if a else a_name} must have at least one dimension")
    m, k = (1, a[0]) if len(a) == 1 else a[-2:]
    b_k, n = (b[0], 1) if len(b) == 1 else b[:-3:-1] if call.weight else b[-2:]
    if k != b_k:
        axis = "last" if call.weight or len(b) == 1 else "second to last"
        raise refuse(f"the last dimension of {a_name} must match the {axis} of {b_name}")
    batch = _broadcast(a[:-2], b[:-2])
    if batch is None:
        raise refuse(f"the batch dimensions of {a_name} and {b_name} do not broadcast")
    result = batch + ((m,) if len(a) > 1 else ()) + ((n,) if len(b) > 1 else ())

    addend: Addend | None = None
    if len(shapes) == 3:
        c = shapes[2]
        if _broadcast(c, result) != result:
            raise refuse(f"{c_name} must broadcast to the result's shape {result}")
        addend = "column" if math.prod(c[:-1] if len(b) > 1 else c) == 1 else "full"

    dtype = mx.result_type(*dtypes)
    if not mx.issubdtype(dtype, mx.inexact):
        kinds = ", ".join(dtype_name(each) for each in dtypes)
        raise ValueError(f"[{call.op}] needs floating-point or complex input, but got {kinds}")

    problem = Gemm(
        call.op,
        m,
        n,
        k,
        dtype_name(dtype),
        batch,
        shared_b=math.prod(b[:-2]) == 1,
        weight=call.weight,
        addend=addend,
        scaled=addend is not None and (call.alpha, call.beta) != (1.0, 1.0),
    )
    return problem, result


def normalize(
    arrays: Sequence[mx.array], shapes: Sequence[Shape], result: Shape, dtype: mx.Dtype
) -> list[mx.array]:
    """Casts, and views each array as its kernel shape. Only axes of length 1 come and go."""
    a, b, *c = (x if x.dtype == dtype else x.astype(dtype) for x in arrays)
    if b.ndim == 1 or len(shapes[1]) == 2:
        b = b.reshape(shapes[1][-2:])
    if c and len(shapes[2]) == 1:
        c = [c[0].reshape(-1)]
    elif c:
        c = [mx.broadcast_to(c[0], result).reshape(shapes[2])]
    return [mx.broadcast_to(x, shape) for x, shape in zip((a, b, *c), shapes, strict=True)]


def dtype_name(dtype: mx.Dtype) -> str:
    return str(dtype).rpartition(".")[2]


def _broadcast(left: Shape, right: Shape) -> Shape | None:
    try:
        return tuple(mx.broadcast_shapes(left, right))
    except ValueError:
        return None
