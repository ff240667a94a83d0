"""Cuts the logits into blocks, and runs products on one block after another."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from mlx_steelkit.core.arguments import signature_of
from mlx_steelkit.core.operands import Shape, ceil_div
from mlx_steelkit.families.gemm.call import Call
from mlx_steelkit.families.gemm.forms import normalizing
from mlx_steelkit.families.gemm.shapes import describe
from mlx_steelkit.runtime.calls import prepared
from mlx_steelkit.runtime.context import Route
from mlx_steelkit.tracer.program import Program

# The most logits in a block, and the most rows. MLX keeps a few blocks in flight.
LOGITS = 2**24
ROWS = 4096
WEIGHTS = 2**24  # the most that a block may have, as the stock route copies them to float32
UNIT = 256  # every tile divides it, so that all blocks but the last share a kernel


class Block(NamedTuple):
    rows: slice
    cols: slice


def cuts(shape: Shape, depth: int) -> tuple[list[slice], list[slice]]:
    """Of the rows and of the columns, for logits of `shape` with their leading axes flattened."""
    rows = _runs(math.prod(shape[:-1]), ROWS)
    most = min(LOGITS // rows[0].stop, max(WEIGHTS // depth, UNIT))
    return rows, _runs(shape[-1], most)


def _runs(length: int, most: int) -> list[slice]:
    """As few as can be, and nearly equal."""
    count = ceil_div(length, most - most % UNIT)
    step = ceil_div(length, count * UNIT) * UNIT
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def factors(call: Call, arrays: Sequence[mx.array], block: Block) -> list[mx.array]:
    """The block's rows of x, and its part of the weight's arrays and the bias. They are views."""
    return [
        x if role == "b_global" else x[block.rows if role == "a" else block.cols]
        for role, x in zip(call.roles, arrays, strict=True)
    ]


def inputs(
    program: Program | None, arrays: Sequence[mx.array], shape: Shape, block: Block
) -> list[mx.array]:
    """A program has no shapes in it, so it gives the same on any block as on the whole."""
    kinds = program.inputs if program else ()
    return [
        x if kind.is_table else field(x, shape, block)
        for kind, x in zip(kinds, arrays, strict=True)
    ]


def field(x: mx.array, shape: Shape, block: Block) -> mx.array:
    """The block of an array that broadcasts to `shape`, as a matrix that broadcasts to that."""
    *leading, cols = x.shape or (1,)
    x = x.reshape(-1, cols)
    x = x if cols == 1 else x[:, block.cols]
    if len(x) == 1:
        return x
    if len(x) == math.prod(shape[:-1]):
        return x[block.rows]
    return x[mx.broadcast_to(mx.arange(len(x)).reshape(leading), shape[:-1]).flatten()[block.rows]]


def after(earlier: Sequence[mx.array], arrays: Sequence[mx.array]) -> list[mx.array]:
    """MLX would otherwise start on many blocks at once, and hold them all."""
    return list(mx.depends(list(arrays), list(earlier)) if earlier else arrays)


def launch(call: Call, route: Route, *arrays: mx.array) -> mx.array:
    """A product with no derivative rules. The inputs of any program follow its own arrays."""
    form = describe(call, signature_of(call, arrays))
    return normalizing(prepared(call, route, arrays).kernel, form)(*arrays)
