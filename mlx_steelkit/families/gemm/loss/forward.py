"""The loss itself. Each block gives a log-sum-exp for each row, and one of them has the target."""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from mlx_steelkit.core.operands import Shape
from mlx_steelkit.core.quirks.pacing import after
from mlx_steelkit.families.gemm.call import Call
from mlx_steelkit.families.gemm.loss import blocks
from mlx_steelkit.runtime.context import Route
from mlx_steelkit.tracer.trace import Trace


class Logits(NamedTuple):
    """What makes them. Arrays come as the call's own, with x flat, and then the trace's."""

    call: Call
    route: Route
    shape: Shape  # as the epilogue sees them
    dtype: mx.Dtype  # of the product's factors
    epilogue: Trace | None


def forward(logits: Logits, targets: mx.array, *arrays: mx.array) -> mx.array:
    """(rows, 2): each row's loss and its log-sum-exp. Targets are int32, and in range."""
    call, traced, count = logits.call, logits.epilogue, len(logits.call.roles)
    program, inputs = (traced.program, traced.inputs(arrays[count:])) if traced else (None, [])
    reducing = call._replace(roles=(*call.roles, "targets"), program=program)

    def given(block: blocks.Block, earlier: Sequence[mx.array] = ()) -> list[mx.array]:
        within = targets[block.rows]
        return [
            *after(earlier, blocks.factors(call, arrays[:count], block)),
            within - block.cols.start if block.cols.start else within,
            *blocks.inputs(program, inputs, logits.shape, block),
        ]

    row_cuts, col_cuts = blocks.largest(
        blocks.REDUCED[bool(call.format)],
        logits.route,
        (*logits.shape, arrays[0].shape[-1]),
        lambda block: (reducing, given(block)),
    )
    results: list[mx.array] = []
    for rows in row_cuts:
        terms: list[mx.array] = []
        for cols in col_cuts:
            own = given(blocks.Block(rows, cols), (terms or results)[-1:])
            terms.append(blocks.launch(reducing, logits.route, *own))
        total, picked = _merged(terms, targets[rows] // col_cuts[0].stop)
        results.append(mx.stack([total - picked, total], axis=-1))
    return mx.concatenate(results)


def _merged(terms: list[mx.array], owners: mx.array) -> tuple[mx.array, mx.array]:
    """`owners` says which block has each row's target."""
    if len(terms) == 1:
        return terms[0][:, 0], terms[0][:, 1]
    found = mx.stack(terms)
    is_owner = mx.arange(len(terms))[:, None] == owners  # CUDA is slow to compile a gather
    return mx.logsumexp(found[..., 0], 0), mx.where(is_owner, found[..., 1], 0).sum(0)
