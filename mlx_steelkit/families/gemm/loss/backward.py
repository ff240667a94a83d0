"""The loss's gradients. Each block's logits are computed again, as their own gradient G.

Columns are the outer loop, so that a block of the weight's gradient is finished before the next
begins. Only x's gradient is held whole in float32.
"""

from collections.abc import Collection, Sequence

import mlx.core as mx

from mlx_steelkit.core.quirks.cuda import into_float16s_range
from mlx_steelkit.core.quirks.pacing import after, hastened
from mlx_steelkit.core.quirks.residency import resident
from mlx_steelkit.families.gemm.call import Call
from mlx_steelkit.families.gemm.loss import blocks, derivatives
from mlx_steelkit.families.gemm.loss.forward import Logits
from mlx_steelkit.tracer.graph import Unfusable
from mlx_steelkit.tracer.program import Program
from mlx_steelkit.tracer.trace import Trace

_MATMUL = Call("matmul")
_BLOCK_DEPTH = 48  # more ops than lie between one block and the next
_MOST_DEPTH = 12_000  # mx.compile recurses along a graph, and its stack ends at some 40,000 ops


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
        self.inputs = self.of_sums.inputs((*self.rows, *self.arguments))

    def gradients(self) -> dict[int, mx.array]:
        row_cuts, col_cuts = self._cuts()
        dtypes = {role: x.dtype for role, x in zip(self.call.roles, self.own, strict=True)}
        # Each role's float32 sums, and then its finished pieces, by their first row.
        pieces: dict[str, dict[int, mx.array]] = {role: {} for role in self.roles}
        of_arguments = [mx.zeros(self.arguments[i].shape) for i in self.moved]
        of_weight = mx.broadcast_to(mx.array(0, dtypes["b"]), self.own[1].shape)
        lead = min(_BLOCK_DEPTH * len(row_cuts), _MOST_DEPTH // len(col_cuts))
        latest = [self.rows.total] if len(row_cuts + col_cuts) > 2 else []
        own, masks_blocks = list(self.own), bool(self.moved) or "b" in self.roles
        if masks_blocks and len(row_cuts) == 1:
            own[0], masks_blocks = self._masked(own[0], row_cuts[0]), False
        for cols in col_cuts:
            for rows in row_cuts:
                block = blocks.Block(rows, cols)
                x, *weight = after(latest, blocks.factors(self.call, own, block))
                x = (self._masked(x, rows) if masks_blocks else x).astype(self.logits.dtype)
                if self.moved:
                    shares = self._of_arguments(block, x, *weight)
                    of_arguments = list(map(mx.add, of_arguments, shares))
                latest = list(of_arguments)
                if not self.roles:
                    continue
                g, factor = self._of_sums(block, x, *weight)
                for role in sorted(self.roles):
                    run, is_last = cols, rows == row_cuts[-1]
                    if role == "a":
                        run, is_last = rows, cols == col_cuts[-1]
                    call, factors = self._product_for(role, g, x, weight)
                    call = call._replace(out_dtype=dtypes[role] if is_last else mx.float32)
                    latest.append(self._added(pieces[role].get(run.start), factor, call, *factors))
                    pieces[role][run.start] = latest[-1]
            if "b" in self.roles and len(col_cuts) > 1:
                # MLX updates it in place only if nothing else reads it, so no block can wait for
                # this. Left to itself, MLX would keep every piece until the end.
                of_weight[cols] = pieces["b"].pop(cols.start)
                of_weight = hastened(of_weight, lead)

        found = {len(self.own) + i: x for i, x in zip(self.moved, of_arguments, strict=True)}
        for role, each in pieces.items():
            whole = mx.concatenate(list(each.values())) if each else of_weight
            found[self.call.roles.index(role)] = whole
        # Whichever is wanted first, the weight's pieces are put away as they come.
        return {i: mx.depends(x, [found[1]] if 1 in found else []) for i, x in found.items()}

    def _masked(self, x: mx.array, rows: slice) -> mx.array:
        """An ignored row may hold NaN, which a sum over rows would spread."""
        return mx.where(self.weights[rows, None] == 0, 0, x)

    def _cuts(self) -> blocks.Cuts:
        logits, sizes = self.logits, (*self.logits.shape, self.own[0].shape[-1])
        if logits.dtype != mx.bfloat16 or self.moved:  # these store logits in float32
            return blocks.cuts(blocks.SMALL, sizes)
        return blocks.largest(
            blocks.LARGE,
            logits.route,
            sizes,
            lambda block: self._g_product(block, *blocks.factors(self.call, self.own, block)),
        )

    def _g_product(self, block: blocks.Block, *own: mx.array) -> tuple[Call, list[mx.array]]:
        logits, program = self.logits, _program(self.of_sums)
        call = self.call._replace(program=program)
        if logits.dtype != mx.float16:
            call = call._replace(out_dtype=logits.dtype, unrounded=True)
        return call, [*own, *blocks.inputs(program, self.inputs, logits.shape, block)]

    def _of_sums(self, block: blocks.Block, *own: mx.array) -> tuple[mx.array, mx.array | None]:
        """G in the product's dtype, and the factor that it has there, if any."""
        call, arrays = self._g_product(block, *own)
        g = blocks.launch(call, self.logits.route, *arrays)
        if self.logits.dtype != mx.float16:
            return g, None
        # A mean over a thousand tokens, times a probability of 1e-5, is zero in float16.
        factor = into_float16s_range(g)
        return (g * factor).astype(mx.float16), resident(factor)

    def _product_for(
        self, role: str, g: mx.array, x: mx.array, weight: Sequence[mx.array]
    ) -> tuple[Call, list[mx.array]]:
        if role == "b":
            return _MATMUL, [g.T, x]
        if role == "c":
            return _MATMUL, [g.T, mx.ones(len(g), g.dtype)]
        parts = dict(zip(self.call.roles[1:], weight, strict=True))
        parts.pop("c", None)
        op = "quantized_matmul" if self.call.format else "matmul"
        return Call(op, ("a", *parts), format=self.call.format), [g, *parts.values()]

    def _added(
        self, total: mx.array | None, factor: mx.array | None, call: Call, *arrays: mx.array
    ) -> mx.array:
        given = [x for x in (total, factor) if x is not None]
        if not given:  # MLX's quantized products may sum in 16 bits
            call = call._replace(unrounded=bool(call.format))
            return blocks.launch(call, self.logits.route, *arrays)
        adding = derivatives.accumulation(total is not None, factor is not None)
        call = call._replace(program=adding.program, unrounded=True)
        return blocks.launch(call, self.logits.route, *arrays, *adding.inputs(given))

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
