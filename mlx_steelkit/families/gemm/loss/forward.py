"""The loss itself. Each block gives a log-sum-exp for each row, and one of them has the target."""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from mlx_steelkit.core.operands import Shape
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
    row_cuts, col_cuts = blocks.cuts(logits.shape, arrays[0].shape[-1])
    starts = mx.array([cols.start for cols in col_cuts])
    results: list[mx.array] = []
    for rows in row_cuts:
        within = targets[rows] - starts[:, None]
        terms: list[mx.array] = []
        for i, cols in enumerate(col_cuts):
            block = blocks.Block(rows, cols)
            own = blocks.after((terms or results)[-1:], blocks.factors(call, arrays[:count], block))
            others = blocks.inputs(program, inputs, logits.shape, block)
            terms.append(
                _terms(call._replace(program=program), logits.route, own, within[i], others)
            )
        found = mx.stack(terms)
        total = mx.logsumexp(found[..., 0], axis=0)
        picked = mx.take_along_axis(found[..., 1], targets[None, rows] // col_cuts[0].stop, 0)[0]
        results.append(mx.stack([total - picked, total], axis=-1))
    return mx.concatenate(results)


def _terms(
    call: Call, route: Route, own: Sequence[mx.array], targets: mx.array, inputs: Sequence[mx.array]
) -> mx.array:
    reducing = call._replace(roles=(*call.roles, "targets"))
    return blocks.launch(reducing, route, *own, targets, *inputs)
