"""Cuts the logits into blocks, and runs products on one block after another."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import mlx.core as mx

from mlx_steelkit.core.arguments import Signature, signature_of
from mlx_steelkit.core.operands import Shape, ceil_div
from mlx_steelkit.families.gemm.call import Call
from mlx_steelkit.families.gemm.product import plan_for
from mlx_steelkit.families.gemm.shapes import describe
from mlx_steelkit.runtime import warm
from mlx_steelkit.runtime.calls import current_stream, prepared
from mlx_steelkit.runtime.context import Route
from mlx_steelkit.tracer.program import Program

UNIT = 256  # every tile divides it, so that all blocks but the last share a kernel


class Size(NamedTuple):
    """The most that a block may have."""

    rows: int
    logits: int
    weights: float = math.inf


# Any route can take these. The stock one copies a block's logits and weights to float32.
SMALL = Size(4096, 2**24, 2**24)
# Hopper's kernels finish a small block faster than the host can queue the next.
LARGE = Size(8192, 8192 * 6656, 6656 * 2560)
# Its forward pass stores at most a float for 64 logits of a dense head, or 16 of a quantized one.
REDUCED = Size(8192, 64 * 2**25), Size(8192, 16 * 2**25)


class Block(NamedTuple):
    rows: slice
    cols: slice


Cuts = tuple[list[slice], list[slice]]  # of the rows and of the columns


def cuts(size: Size, sizes: Shape) -> Cuts:
    """`sizes` are the logits' shape and then the depth. Their leading axes count as one."""
    *leading, vocabulary, depth = sizes
    rows = _runs(math.prod(leading), size.rows)
    most = min(size.logits // rows[0].stop, max(size.weights / depth, UNIT))
    return rows, _runs(vocabulary, int(most))


def largest(
    size: Size, route: Route, sizes: Shape, product: Callable[[Block], tuple[Call, list[mx.array]]]
) -> Cuts:
    """Into blocks of `size` if Hopper's kernels take each one's `product`, or else small ones."""
    small, large = cuts(SMALL, sizes), cuts(size, sizes)
    if small == large or not (route.chip and route.chip.is_hopper):
        return small
    for corner in itertools.product(*(runs[:1] + runs[1:][-1:] for runs in large)):
        call, arrays = product(Block(*corner))  # the others are as the first
        if not _has_kernel(call, signature_of(call, arrays), route, str(current_stream())):
            return small
    return large


@functools.lru_cache(maxsize=256)
def _has_kernel(call: Call, signature: Signature, route: Route, stream: str) -> bool:
    return plan_for(call, signature, route).schedule is not None


warm.forgetters.append(_has_kernel.cache_clear)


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


def launch(call: Call, route: Route, *arrays: mx.array) -> mx.array:
    """A product with no derivative rules. The inputs of any program follow its own arrays."""
    form = describe(call, signature_of(call, arrays))
    return form.adapted(prepared(call, route, arrays).kernel)(*arrays)
