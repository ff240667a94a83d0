"""The loss's gradients. Each block's logits are computed again, as their own gradient G.

Columns are the outer loop, so that a block of the weight's gradient is finished before the next
begins. Only x's gradient is held whole in float32.
"""

from collections.abc import Collection, Sequence

import mlx.core as mx

from mlx_steelkit.core.operands import Shape
from mlx_steelkit.core.quirks.cuda import into_float16s_range
from mlx_steelkit.core.quirks.residency import resident
from mlx_steelkit.families.gemm.call import Call
from mlx_steelkit.families.gemm.loss import blocks, derivatives
from mlx_steelkit.families.gemm.loss.forward import Logits
from mlx_steelkit.tracer.graph import Unfusable
from mlx_steelkit.tracer.program import Program
from mlx_steelkit.tracer.trace import Trace

_MATMUL = Call("matmul")


class Backward:
    """`wanted` are places among `arrays`. Raises Unfusable if a derivative has no program."""

    def __init__(
        self,
        logits: Logits,
        targets: mx.array,
        arrays: Sequence[mx.array],
        result: mx.array,
        weights: mx.array,
        wanted: Collection[int],
    ) -> None:
        self.logits, self.call, self.weights = logits, logits.call, weights
        count, shape, traced = len(self.call.roles), logits.shape, logits.epilogue
        self.own, self.arguments = arrays[:count], arrays[count:]
        self.roles = {role for i, role in enumerate(self.call.roles) if i in wanted}
        self.moved = sorted(i - count for i in wanted if i >= count)
        self.zero, self.one = resident(mx.zeros(())), resident(mx.ones(()))

        # Taken from the loss, a confident target's p - 1 keeps its digits.
        by_row = (weights, result[:, 1], weights * mx.expm1(-result[:, 0]), targets)
        weight, total, at_target, target = (x.reshape(*shape[:-1], 1) for x in by_row)
        self.rows = derivatives.Rows(weight, total, at_target, target, mx.arange(shape[-1]))
        self.of_sums = derivatives.of_sums(traced, shape, self.rows, self.arguments)
        self.of_arguments = self.of_sums
        if traced and self.moved:
            self.of_arguments = derivatives.along_arguments(
                traced, shape, self.rows, self.arguments, self.moved
            )
        if obstacle := self.of_sums.obstacle or self.of_arguments.obstacle:
            raise Unfusable(obstacle)

    def gradients(self) -> dict[int, mx.array]:
        row_cuts, col_cuts = blocks.cuts(self.logits.shape, self.own[0].shape[-1])
        dtypes = {role: x.dtype for role, x in zip(self.call.roles, self.own, strict=True)}
        inputs = self.of_sums.inputs((*self.rows, *self.arguments))
        # Each role's float32 sums, and then its finished pieces, by their first row.
        pieces: dict[str, dict[int, mx.array]] = {role: {} for role in self.roles}
        of_arguments = [mx.zeros(self.arguments[i].shape) for i in self.moved]
        latest: list[mx.array] = []
        for block in (blocks.Block(rows, cols) for cols in col_cuts for rows in row_cuts):
            x, *weight = blocks.after(latest, blocks.factors(self.call, self.own, block))
            x = mx.where(self.weights[block.rows, None] == 0, 0, x).astype(self.logits.dtype)
            if self.moved:
                shares = self._of_arguments(block, x, *weight)
                of_arguments = list(map(mx.add, of_arguments, shares))
            latest = list(of_arguments)
            if not self.roles:
                continue
            g, factor = self._of_sums(block, inputs, x, *weight)
            for role in sorted(self.roles):
                run, is_last = block.cols, block.rows == row_cuts[-1]
                if role == "a":
                    run, is_last = block.rows, block.cols == col_cuts[-1]
                call, factors, shape = self._product_for(role, g, x, weight)
                call = call._replace(out_dtype=dtypes[role] if is_last else mx.float32)
                total = pieces[role].get(run.start, mx.broadcast_to(self.zero, shape))
                latest.append(self._added(total, factor, call, *factors))
                pieces[role][run.start] = latest[-1]

        found = {len(self.own) + i: x for i, x in zip(self.moved, of_arguments, strict=True)}
        for role, each in pieces.items():
            found[self.call.roles.index(role)] = mx.concatenate(list(each.values()))
        return found

    def _of_sums(
        self, block: blocks.Block, inputs: Sequence[mx.array], *own: mx.array
    ) -> tuple[mx.array, mx.array]:
        """G times a factor, in the product's dtype, and that factor."""
        logits, program = self.logits, _program(self.of_sums)
        arrays = (*own, *blocks.inputs(program, inputs, logits.shape, block))
        if logits.dtype != mx.float16:
            call = self.call._replace(program=program, out_dtype=logits.dtype, unrounded=True)
            return blocks.launch(call, logits.route, *arrays), self.one
        # A mean over a thousand tokens, times a probability of 1e-5, is zero in float16.
        g = blocks.launch(self.call._replace(program=program), logits.route, *arrays)
        factor = into_float16s_range(g)
        return (g * factor).astype(mx.float16), resident(factor)

    def _product_for(
        self, role: str, g: mx.array, x: mx.array, weight: Sequence[mx.array]
    ) -> tuple[Call, list[mx.array], Shape]:
        """And its shape."""
        if role == "b":
            return _MATMUL, [g.T, x], (g.shape[1], x.shape[1])
        if role == "c":
            return _MATMUL, [g.T, mx.ones(len(g), g.dtype)], g.shape[1:]
        parts = dict(zip(self.call.roles[1:], weight, strict=True))
        parts.pop("c", None)
        op = "quantized_matmul" if self.call.format else "matmul"
        return Call(op, ("a", *parts), format=self.call.format), [g, *parts.values()], x.shape

    def _added(self, total: mx.array, factor: mx.array, call: Call, *arrays: mx.array) -> mx.array:
        adding = derivatives.accumulation()
        call = call._replace(program=adding.program, unrounded=True)
        return blocks.launch(call, self.logits.route, *arrays, *adding.inputs((total, factor)))

    def _of_arguments(self, block: blocks.Block, *own: mx.array) -> list[mx.array]:
        program, logits = _program(self.of_arguments), self.logits
        y = blocks.launch(self.call, logits.route, *own)

        def change(*tangents: mx.array) -> mx.array:
            inputs = self.of_arguments.inputs((*self.rows, *self.arguments, *tangents))
            return program.evaluate([y], blocks.inputs(program, inputs, logits.shape, block)).sum()

        zeros = [mx.zeros(self.arguments[i].shape) for i in self.moved]
        return mx.vjp(change, zeros, [mx.ones(())])[1]


def _program(traced: Trace) -> Program:
    assert traced.program is not None
    return traced.program
