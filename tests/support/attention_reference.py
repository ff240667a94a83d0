"""Attention and its gradients in float64 NumPy, each with a bound on every element's error.

The bounds follow the numerics contract. Each float32 step loses a unit in the last place of the
magnitudes that it adds. Probabilities, score gradients and decoded keys or values may round once
to the activations' dtype, as does each result.
"""

from typing import NamedTuple

import mlx.core as mx
import numpy as np

import mlx_steelkit as sk
from tests.support.formats import Coded, rounded, wide
from tests.support.harness import UNIT_ROUNDOFF, assert_within

ULP = 2.0**-23
TF32_ULP = 2.0**-10
_TINY = 2.0**-126  # a GPU may flush what is smaller
_STEP = 1e-30  # Im f(x + i step) / step is f'(x), with no cancellation


class Bounded(NamedTuple):
    exact: np.ndarray
    bound: np.ndarray

    @classmethod
    def of(cls, x, dtype):
        """Of an array, or of what decoding a Quantized into `dtype` may give."""
        if not isinstance(x, sk.Quantized):
            return cls(exact := wide(x), np.zeros_like(exact))
        coded = Coded.of(x)
        slack = 2 * ULP * sum(map(abs, coded.terms))
        ends = (rounded(coded.values + sign * slack, dtype) for sign in (-1, 1))
        return cls(coded.values, np.maximum(*(abs(end - coded.values) for end in ends)) + slack)

    @property
    def size(self):
        return abs(self.exact) + self.bound

    def map(self, rearrange):
        return Bounded(rearrange(self.exact), rearrange(self.bound))

    def widened(self, error):
        return Bounded(self.exact, self.bound + error)

    def rounded(self, dtype):
        subnormal = 2.0**-25 if dtype == mx.float16 else _TINY
        return self.widened(UNIT_ROUNDOFF[dtype] * self.size + subnormal * (self.size > 0))

    def times(self, other):
        bound = self.bound * other.size + abs(self.exact) * other.bound
        return Bounded(self.exact * other.exact, bound + ULP * self.size * other.size)

    def minus(self, other):
        bound = self.bound + other.bound + ULP * (self.size + other.size)
        return Bounded(self.exact - other.exact, bound)

    def dot(self, other, lost=0.0):
        """`lost` is the share of each product that the multiplier drops."""
        lost += (self.exact.shape[-1] + 8) * ULP
        bound = (self.bound + lost * self.size) @ other.size + abs(self.exact) @ other.bound
        return Bounded(self.exact @ other.exact, bound)

    def summed_to(self, shape):
        """Undoes a broadcast."""
        padded = (1,) * (self.exact.ndim - len(shape)) + tuple(shape)
        axes = tuple(axis for axis, extent in enumerate(padded) if extent == 1)
        terms = np.prod([self.exact.shape[axis] for axis in axes])
        return self.widened(terms * ULP * self.size).map(lambda x: x.sum(axes).reshape(shape))

    def check(self, result):
        """An infinity must be met exactly."""
        assert result.shape == self.exact.shape
        is_infinite = np.isinf(self.exact)
        if is_infinite.any():
            np.testing.assert_array_equal(wide(result)[is_infinite], self.exact[is_infinite])
            result = mx.where(mx.array(is_infinite), 0, result)
        assert_within(result, np.where(is_infinite, 0, self.exact), self.bound)


def exactly(x):
    return Bounded(x, np.zeros_like(x))


def transposed(x):
    return x.swapaxes(-1, -2)


def band(queries, keys, causal=False, window_size=-1):
    """The last query stands at the last key."""
    behind = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    seen = behind >= 0 if causal else np.ones(behind.shape, bool)
    return seen & (abs(behind) < window_size) if window_size > 0 else seen


class Reference:
    """Takes the arguments of either op. `score_mod` and `mask_mod` are written in NumPy.

    `plans` are those that ran. MLX's own kernels also round scores, so stock gets wider bounds.
    """

    def __init__(
        self, q, k, v, *, plans=(), scale=None, window_size=-1, mask=None, sinks=None,
        softcap=None, qk_extra=None, score_mod=None, mask_mod=None, operands=(), q_offset=None,
    ):  # fmt: skip
        self.dtype, self.dim = q.dtype, q.shape[-1]
        self.is_stock = any(plan.layer == "stock" for plan in plans)
        self.lost = 2 * TF32_ULP * any("TF32" in plan.reason for plan in plans)
        self.scale = self.dim**-0.5 if scale is None else scale
        self.q, k, v = (Bounded.of(x, self.dtype) for x in (q, k, v))
        if qk_extra:
            self.q, k = (
                Bounded(
                    *(np.concatenate(pair, -1) for pair in zip(x, exactly(wide(y)), strict=True))
                )
                for x, y in zip((self.q, k), qk_extra, strict=True)
            )
        batch, heads, queries, _ = q.shape
        _, self.kv_heads, keys, _ = k.exact.shape
        self.k, self.v = (x.map(lambda y: y.repeat(heads // self.kv_heads, 1)) for x in (k, v))

        b, h, rows, kv_idx = np.ogrid[:batch, :heads, :queries, :keys]
        offset = np.array(keys - queries if q_offset is None else q_offset).reshape(-1, 1, 1, 1)
        self.places = (b, h, rows + offset, kv_idx)
        self.operands = [
            wide(x) if mx.issubdtype(x.dtype, mx.floating) else np.array(x) for x in operands
        ]
        self.softcap, self.score_mod = softcap, score_mod
        self.sinks = np.full(heads, -np.inf) if sinks is None else wide(sinks)

        seen, self.bias = band(queries, keys, isinstance(mask, str), window_size), np.zeros(())
        if isinstance(mask, mx.array) and mask.dtype == mx.bool_:
            seen = seen & np.array(mask)
        elif isinstance(mask, mx.array):
            self.bias = wide(mask)
        if mask_mod:
            seen = seen & mask_mod(*self.places, *self.operands)
        self._forward(seen)

    def _logits(self, scores, operands=None):
        if self.softcap:
            scores = self.softcap * np.tanh(scores / self.softcap)
        if self.score_mod:
            scores = self.score_mod(scores, *self.places, *(operands or self.operands))
        return np.broadcast_to(scores + self.bias, self.scores.exact.shape)

    def _slopes(self, scores):
        if not (self.softcap or self.score_mod):
            return np.ones_like(scores)
        return self._logits(scores + 1j * _STEP).imag / _STEP

    def _forward(self, seen):
        coarse = 3 * UNIT_ROUNDOFF[self.dtype] * self.is_stock
        products = self.q.dot(self.k.map(transposed), self.lost + coarse)
        self.scores = scores = Bounded(
            self.scale * products.exact, abs(self.scale) * products.bound
        )
        logits = self._logits(scores.exact)
        self.seen = seen = seen & (logits > -np.inf)

        slopes = self._slopes(scores.exact)
        drift = abs(self._slopes(scores.exact + scores.bound) - slopes)
        self.slopes = Bounded(slopes, 2 * drift + (8 * ULP + coarse) * (1 + abs(slopes)))

        # A sink is one more column.
        def with_sinks(x, sinks):
            return np.concatenate([x, np.broadcast_to(sinks, (*x.shape[:3], 1))], -1)

        logits = with_sinks(np.where(seen, logits, -np.inf), self.sinks[:, None, None])
        is_live = logits > -np.inf
        peak = np.where(is_live.any(-1, keepdims=True), logits.max(-1, keepdims=True), 0)
        sizes = abs(np.where(is_live, logits, 0)) + abs(peak) + (self.softcap or 0) + 1
        moved = self.slopes.size * scores.bound
        if self.softcap:  # which never decreases, so a logit lies between those of its score's ends
            ends = (
                np.tanh((scores.exact + sign * scores.bound) / self.softcap) for sign in (1, -1)
            )
            moved = np.minimum(moved, self.softcap * np.subtract(*ends))
        errors = (4 * ULP + coarse) * sizes + with_sinks(moved, 0)
        errors = np.where(is_live, errors, 0)

        # A probability is highest where its own logit errs upwards and all the others downwards.
        below = logits - peak
        weights, up, down = (np.exp(below + sign * errors) for sign in (0, 1, -1))
        total, most, least = (x.sum(-1, keepdims=True) for x in (weights, up, down))
        p, high, low = (
            own / np.maximum(own + np.maximum(others, 0), 1e-300)
            for own, others in ((weights, total - weights), (up, least - down), (down, most - up))
        )
        summing = (logits.shape[-1] + 8) * ULP
        p = Bounded(p, np.maximum(high - p, p - low) + summing * high + _TINY * is_live)
        self.p, self.of_sinks = p.map(lambda x: x[..., :-1]), p.map(lambda x: x[..., -1:])
        # Recomputed from the statistics, a probability no longer shares its error with the total.
        self.recomputed = self.p.widened(((up - down) / np.maximum(total, 1))[..., :-1])

        self.out = self.p.rounded(self.dtype).dot(self.v, self.lost).rounded(self.dtype)
        with np.errstate(divide="ignore", invalid="ignore"):
            spread = np.nan_to_num(np.log(most / least)) + 2 * ULP * abs(peak) + summing
            self.lse = Bounded(peak + np.log(total), spread).map(lambda x: x[..., 0])

    def check(self, result):
        """Of what either op returns."""
        out, lse = (result, None) if isinstance(result, mx.array) else result
        assert out.dtype == self.dtype
        self.out.check(out)
        if lse is not None:
            assert lse.dtype == mx.float32
            self.lse.check(lse)

    def deltas(self, cotangent, of_lse=None, out=None):
        """Each row's dO . O, less the log-sum-exp's cotangent. `out` is the O that will be used."""
        cotangent, known = wide(cotangent), self.out
        if out is not None and not self.is_stock:
            known = exactly(known.exact)
        found = exactly(cotangent).times(known).summed_to((*cotangent.shape[:3], 1))
        if out is not None:
            error = (cotangent * (wide(out) - known.exact)).sum(-1, keepdims=True)
            found = found.widened(abs(error))
        return found if of_lse is None else found.minus(exactly(wide(of_lse)[..., None]))

    def gradients(self, cotangent, deltas):
        """By argument, before they are rounded. "operands" has a list."""
        cotangent, coarse = exactly(wide(cotangent)), UNIT_ROUNDOFF[self.dtype] * self.is_stock
        of_p = cotangent.dot(self.v.map(transposed), self.lost + coarse)
        of_logits = self.recomputed.times(of_p.minus(deltas))
        slopes = self.slopes.map(lambda x: np.where(self.seen, x, 0))
        of_products = of_logits.times(slopes).times(exactly(np.array(self.scale)))
        of_products = of_products.widened(4 * coarse * of_products.size).rounded(self.dtype)

        def by_kv_head(x):
            batch, heads, keys, dim = x.exact.shape
            x = x.widened(coarse * heads * x.size)
            x = x.map(lambda y: y.reshape(batch, self.kv_heads, -1, keys, dim))
            return x.summed_to((batch, self.kv_heads, 1, keys, dim)).map(lambda y: y[:, :, 0])

        of_q = of_products.dot(self.k, self.lost + coarse)
        of_k = by_kv_head(of_products.map(transposed).dot(self.q, self.lost + coarse))
        weights = self.recomputed.rounded(self.dtype).map(transposed)
        of_sinks = self.of_sinks.times(Bounded(-deltas.exact, deltas.bound))
        return {
            "q": of_q.map(lambda x: x[..., : self.dim]),
            "k": of_k.map(lambda x: x[..., : self.dim]),
            "v": by_kv_head(weights.dot(cotangent, self.lost)),
            "q_extra": of_q.map(lambda x: x[..., self.dim :]),
            "k_extra": of_k.map(lambda x: x[..., self.dim :]),
            "sinks": of_sinks.summed_to((len(self.sinks), 1, 1)).map(np.ravel),
            "mask": of_logits.summed_to(self.bias.shape),
            "operands": [self._of_operand(i, of_logits) for i in range(len(self.operands))],
        }

    def _of_operand(self, which, of_logits):
        """One element at a time, so the operand should be small."""
        operand = self.operands[which]
        found = Bounded(np.zeros(operand.shape), np.zeros(operand.shape))
        for at in np.ndindex(operand.shape) if operand.dtype.kind == "f" else ():
            operands = list(self.operands)
            operands[which] = operand.astype(complex)
            operands[which][at] += 1j * _STEP
            rates, shifted = (
                np.where(self.seen, self._logits(scores, operands).imag / _STEP, 0)
                for scores in (self.scores.exact, self.scores.exact + self.scores.bound)
            )
            terms = of_logits.times(Bounded(rates, 2 * abs(shifted - rates) + 8 * ULP * abs(rates)))
            found.exact[at] = terms.exact.sum()
            found.bound[at] = terms.bound.sum() + np.count_nonzero(rates) * ULP * terms.size.sum()
        return found
