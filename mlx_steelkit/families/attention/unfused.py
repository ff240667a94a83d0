"""Attention in MLX's element-wise operations and products, with the scores written out.

It serves where neither the kit nor MLX has a kernel, and is the reference for the kit's.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import mlx.core as mx

from mlx_steelkit.core.quantized import dequantized
from mlx_steelkit.core.quirks.tracers import in_transform
from mlx_steelkit.families.attention.flex.functions import Bound, Places, ScoreTrace, program_values
from mlx_steelkit.families.attention.hiding import masked
from mlx_steelkit.families.attention.problem import MAX_LENGTH, Attention

Arrays = Mapping[str, mx.array]

_BY_QUERY = ("q", "q_extra", "mask", "cotangent", "row_stats")


@dataclass(frozen=True)
class Unfused:
    """Of the queries from `first` on, as many as `arrays["q"]` has. A mask has four axes.

    A function that is in `traces` has its arrays as `Bound.named` gives them. Any other has the
    problem's operands.
    """

    problem: Attention
    arrays: Arrays
    traces: Mapping[str, ScoreTrace] = field(default_factory=dict)
    first: int = 0

    def having(self, **arrays: mx.array) -> "Unfused":
        return Unfused(self.problem, {**self.arrays, **arrays}, self.traces, self.first)

    def has(self, function: str) -> bool:
        return f"{function}_offset" in self.arrays

    def operands(self) -> list[mx.array]:
        """What the problem's kernels take."""
        found = dict(self.arrays)
        for role, traced in self.traces.items():
            arrays = Bound.among(self.arrays, role, traced).arrays
            found |= zip(self.problem.functions[role].operands(role), arrays, strict=True)
        return [found[role] for role in self.problem.roles]

    def joined(self) -> "Unfused":
        """With a dense K and V, and with the extra dims at the ends of Q and K."""
        problem = self.problem
        whole = self.densified(self.arrays["q"].dtype) if problem.is_quantized else self
        if not problem.extra_dim:
            return whole
        arrays = dict(whole.arrays)
        for role in "qk":
            arrays[role] = mx.concatenate([arrays[role], arrays.pop(f"{role}_extra")], 3)
        problem = replace(whole.problem, dim=problem.dim + problem.extra_dim, extra_dim=0)
        return replace(whole, problem=problem, arrays=arrays)

    @staticmethod
    def of(problem: Attention, operands: Sequence[mx.array]) -> "Unfused":
        return Unfused(problem, dict(zip(problem.roles, operands, strict=True)))

    @property
    def by_query(self) -> list[str]:
        """The arrays that have a row for each query."""
        return [role for role, x in self.arrays.items() if role in _BY_QUERY and x.shape[2] > 1]

    def rows(self, first: int, count: int) -> "Unfused":
        cut = {role: self.arrays[role][:, :, first : first + count] for role in self.by_query}
        return replace(self.having(**cut), first=first)

    def densified(self, dtype: mx.Dtype) -> "Unfused":
        """With q, k and v, and their extra dims, as arrays of this dtype."""
        arrays, problem = dict(self.arrays), self.problem
        for role, format in (("k", problem.key_format), ("v", problem.value_format)):
            if format:
                parts = arrays.pop(f"{role}_scales"), arrays.pop(f"{role}_biases", None)
                arrays[role] = dequantized(format, arrays[role], *parts)
        for role in arrays.keys() & {"q", "k", "v", "q_extra", "k_extra"}:
            arrays[role] = arrays[role].astype(dtype)
        dense = replace(problem, key_format=None, value_format=None)
        return replace(self, problem=dense, arrays=arrays)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.arrays["q"].shape[:3], self.problem.keys)

    @property
    def places(self) -> Places:
        batch, heads, count, keys = self.shape
        rows = mx.arange(self.first, self.first + count)
        return Places(mx.arange(batch), mx.arange(heads), rows, mx.arange(keys))

    def _evaluate(
        self, role: str, places: Places, *score: mx.array, seen: mx.array | None = None
    ) -> mx.array:
        """Positions that are not `seen` add nothing to its arguments' gradients."""
        if role in self.traces:
            bound = Bound.among(self.arrays, role, self.traces[role])
            return bound.evaluate(places, *score, seen=seen)
        function = self.problem.functions[role]
        offset, *inputs = (self.arrays[each] for each in function.operands(role))
        values = program_values(function.program, [*score, *places.indices(offset)], inputs, seen)
        has_slope = role == "score" and self.problem.goal != "result"
        return values[-1 - has_slope]

    def sees(self, places: Places) -> mx.array:
        return mx.stop_gradient(self._evaluate("test", places))

    def visible(self) -> mx.array | None:
        """Broadcasts to the scores. None if only the logits hide anything."""
        problem, found = self.problem, []
        behind, ahead = problem.reach
        if behind < problem.keys - 1 or ahead < problem.queries - 1:
            _, _, rows, keys = self.places
            own = (rows + (problem.keys - problem.queries))[:, None]
            found += [keys >= own - behind] * (behind < MAX_LENGTH)
            found += [keys <= own + ahead] * (ahead < MAX_LENGTH)
        if problem.mask == "bool":
            found.append(self.arrays["mask"])
        if problem.ranged:
            found.append(self._in_range().reshape(problem.batch, 1, 1, problem.keys))
        if self.has("test"):
            found.append(self.sees(self.places))
        return functools.reduce(mx.logical_and, found) if found else None  # & fails under vmap

    def _in_range(self) -> mx.array:
        """By batch and key."""
        keys, ranges = mx.arange(self.problem.keys), self.arrays["key_ranges"]
        return (keys >= ranges[:, :1]) & (keys < ranges[:, 1:])

    def cleared(self, role: str) -> mx.array:
        """A part of K or V, with zeros outside any key ranges, where it may hold NaN."""
        x = self.arrays[role]
        return mx.where(self._in_range()[:, None, :, None], x, 0) if self.problem.ranged else x

    def times(self, x: mx.array, role: str, transposed: bool) -> mx.array:
        """`x` by query head, times K or V. A group's heads join their rows."""
        problem, y = self.problem, self.cleared(role)
        rows = x.reshape(*y.shape[:2], problem.group * x.shape[2], x.shape[3])
        if format := {"k": problem.key_format, "v": problem.value_format}.get(role):
            biases = self.cleared(f"{role}_biases") if format.is_affine else None
            parts = self.cleared(f"{role}_scales"), biases
            product = mx.quantized_matmul(
                rows, y, *parts, transposed, format.group, format.bits, format.mode
            )
        else:
            product = rows @ (y.swapaxes(2, 3) if transposed else y)
        return product.reshape(*x.shape[:3], product.shape[3])

    def logits(self) -> mx.array:
        """In float32 at least, and -inf where a key is hidden."""
        problem, q = self.problem, self.arrays["q"]
        # Float16 sums could overflow unscaled, and TF32 would round scaled queries.
        before, after = (problem.scale, 1.0) if q.dtype.size == 2 else (1.0, problem.scale)
        scores = self.times(_scaled(q, before), "k", True)
        if problem.extra_dim:
            scores += self.times(_scaled(self.arrays["q_extra"], before), "k_extra", True)
        scores = _scaled(scores.astype(mx.result_type(q, mx.float32)), after)

        visible = self.visible()
        if problem.softcap:
            scores = problem.softcap * mx.tanh(scores / problem.softcap)
        if problem.mask not in (None, "bool"):
            scores += self.arrays["mask"]
        if self.has("score"):
            return self._modified(scores, visible)
        return scores if visible is None else mx.where(visible, scores, -math.inf)

    def _modified(self, scores: mx.array, visible: mx.array | None) -> mx.array:
        """The score function's logits. It may be anything, NaN included, where a key is hidden."""

        def evaluated(seen: mx.array | None) -> mx.array:
            logits = self._evaluate("score", self.places, scores, seen=seen)
            return mx.broadcast_to(logits.astype(scores.dtype), self.shape)

        logits = evaluated(None)
        if visible is not None:
            logits = mx.where(visible, logits, -math.inf)
        if not (logits.size and in_transform()):
            return logits
        # The function can hide keys too, so it takes one evaluation to learn which are seen.
        seen = mx.stop_gradient(logits) != -math.inf
        return mx.where(seen, masked(evaluated(seen), seen), -math.inf)

    def results(self) -> list[mx.array]:
        """The result, and the highest logit and the log of the total under it, on a last axis."""
        logits, dtype = self.logits(), self.arrays["q"].dtype
        sinks = self.arrays["sinks"][:, None, None] if self.problem.sinks else mx.array(-math.inf)
        lowest = mx.finfo(logits.dtype).min
        highest = logits.max(3, keepdims=True) if logits.size else mx.zeros((*self.shape[:3], 1))
        row_max = mx.stop_gradient(mx.maximum(mx.maximum(highest, sinks), lowest))
        weights = mx.exp(logits - row_max)
        total = weights.sum(3, keepdims=True) + mx.exp(sinks - row_max)
        is_empty = total == 0
        total = mx.where(is_empty, 1, total)
        result = self.times((weights / total).astype(dtype), "v", False)
        return [result, mx.concatenate([row_max, mx.where(is_empty, -math.inf, mx.log(total))], 3)]


def _scaled(x: mx.array, factor: float) -> mx.array:
    return x if factor == 1 else x * factor
