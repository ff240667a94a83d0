"""Each wiring's gradients, as further products. Those that nobody wants are never evaluated."""

import functools
import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from mlx_steelkit.core.derivatives import unrolled
from mlx_steelkit.core.dtypes import is_floating
from mlx_steelkit.core.operands import ceil_div
from mlx_steelkit.core.quantized import NVFP4_RANGE, dequantized
from mlx_steelkit.core.quirks.cuda import into_float16s_range, on_cuda
from mlx_steelkit.families.gemm.call import Call, given
from mlx_steelkit.families.gemm.problem import Gathering, Gemm, Masking, Segmenting
from mlx_steelkit.families.gemm.stock import clamped

# Runs another product under the route of the original call.
Reenter = Callable[..., mx.array]
Arrays = dict[str, mx.array]

_MATMUL = Call("matmul")
_SEGMENTED = Call("segmented_mm", ("a", "b", "segments"))
# Segments may overlap, so their gradients are summed, this many elements' worth at a time.
_SEGMENT_CHUNK = 2**26
# Past this, three times the arithmetic would cost more than a float32 copy of the cotangent.
_MAX_SPLIT_RANK = 32


def scaled(x: mx.array, factor: float) -> mx.array:
    return x if factor == 1 else (x.astype(mx.float32) * factor).astype(x.dtype)


def scaled_product(call: Call, reenter: Reenter, alpha: float, *arrays: mx.array) -> mx.array:
    """alpha * A B, scaled before it is rounded: A B alone might overflow float16."""
    if alpha == 1:
        return reenter(call._replace(alpha=1.0, beta=1.0), *arrays)
    call = call._replace(roles=("a", "b", "c"), alpha=alpha, beta=0.0)
    return reenter(call, *arrays, mx.zeros((1,), arrays[0].dtype))


def low_rank(call: Call, reenter: Reenter, arrays: Arrays, *factors: mx.array) -> mx.array:
    """The update alone, from these two factors in place of the call's own."""
    roles, indices = given(rhs=arrays.get("rhs"))
    if not _are_alike(arrays["a"], *factors):
        # Rounded to the product's dtype, the factors or their gradients could vanish or overflow.
        factors = tuple(x.astype(mx.float32) for x in factors)
        if on_cuda():
            return _dense_update(*factors, *indices)
    return reenter(Call("gather_mm", ("a", "b", *roles), sorted=call.sorted), *factors, *indices)


def _dense_update(left: mx.array, right: mx.array, indices: mx.array | None = None) -> mx.array:
    """As one product of MLX's, in which each row meets every expert, and is zero for the others.

    The hopper layer has no float32 kernels, and MLX's grouped ones keep only float16's range.
    """
    if indices is None:
        return left @ right
    experts = mx.arange(len(right))[:, None]
    is_chosen = clamped(indices, -1, len(right))[..., None, None, None] == experts
    return (left[..., None, :] * is_chosen).flatten(-2) @ right.flatten(0, 1)


def _in_bfloat16(x: mx.array, axis: int) -> mx.array:
    """Three terms that add up to x, side by side. Together they hold all of a float32's 24 bits."""
    terms, rest = [], x.astype(mx.float32)
    for _ in range(3):
        terms.append(rest.astype(mx.bfloat16))
        rest = rest - terms[-1]
    return mx.concatenate(terms, axis)


def _are_alike(first: mx.array, *others: mx.array) -> bool:
    return all(x.dtype == first.dtype for x in others)


def _transposed(x: mx.array) -> mx.array:
    return x.swapaxes(-1, -2)


# mx.searchsorted cannot be mapped over its sorted array, as a gradient for each example needs.
_searchsorted: Any = mx.custom_function(mx.searchsorted)
_searchsorted.vmap(functools.partial(unrolled, _searchsorted))


class Backward:
    def __init__(
        self, call: Call, problem: Gemm, reenter: Reenter, arrays: Arrays, cotangent: mx.array
    ) -> None:
        self.call, self.problem, self.reenter, self.arrays = call, problem, reenter, arrays
        self.a, self.b = arrays["a"], arrays["b"]
        self.b_transposed = self.b if call.weight else _transposed(self.b)
        self.cotangent, self.unscaled = cotangent, reenter
        if call.outranges(problem.dtype) and cotangent.size:
            # Every term is linear in G and in one product, whose float32 sums undo the factor.
            factor = into_float16s_range(cotangent)
            cotangent = cotangent * factor
            self.reenter = lambda inner, *xs: (
                reenter(inner._replace(out_dtype=mx.float32, wide=True), *xs) / factor
            )
        self.g = cotangent.astype(self.a.dtype)
        # A quantized B's gradient is summed further, over each group.
        self.b_dtype = mx.float32 if call.format else None

    def gradients(self) -> Arrays:
        found = self._of_product()
        if self.call.format:
            found |= self._of_quantized(found.pop("b"))
        if "b_left" in self.arrays:
            found["b_left"], found["b_right"] = self._of_low_rank()
        return found

    def _of_product(self) -> Arrays:
        match self.problem.wiring:
            case Masking(block):
                return self._masked(block)
            case Gathering() as wiring:
                return self._gathered(wiring)
            case Segmenting():
                return self._segmented()
        return self._dense()

    def _of_quantized(self, of_weights: mx.array) -> Arrays:
        format, arrays = self.call.format, self.arrays
        assert format is not None
        scales = arrays["b_scales"]
        if format.is_affine:
            ones = mx.ones(scales.shape)
            codes = dequantized(format, self.b, ones, 0 * ones)
            terms = {"b_scales": of_weights * codes, "b_biases": of_weights}
            return {
                role: x.reshape(*scales.shape, format.group).sum(-1) for role, x in terms.items()
            }
        if "b_global" not in arrays:
            return {}
        totals = (of_weights * dequantized(format, self.b, scales)).sum((-2, -1))
        return {"b_global": totals.reshape(arrays["b_global"].shape) / NVFP4_RANGE}

    def _of_low_rank(self) -> list[mx.array]:
        factors = [self.arrays["b_left"], self.arrays["b_right"]]
        reenter, g = self.reenter, self.g
        if not _are_alike(self.a, *factors):
            is_thin = len(factors[1]) <= _MAX_SPLIT_RANK and "rhs" not in self.arrays
            if is_thin and self.cotangent.dtype == self.a.dtype == mx.bfloat16:
                return self._of_split_factors(*factors)
            reenter, g = self.unscaled, self.cotangent.astype(mx.float32)
        return mx.vjp(functools.partial(low_rank, self.call, reenter, self.arrays), factors, [g])[1]

    def _of_split_factors(self, left: mx.array, right: mx.array) -> list[mx.array]:
        """G R^T and L^T G in float32, with no float32 copy of G, which is by far the largest."""
        call, rank = _MATMUL._replace(out_dtype=mx.float32), len(right)
        rows, g = left.flatten(0, -2), self.g.flatten(0, -2)
        of_left = self.reenter(call, g, _in_bfloat16(right, 0).T).reshape(len(g), 3, rank).sum(1)
        of_right = self.reenter(call, _in_bfloat16(rows, 1).T, g).reshape(3, *right.shape).sum(0)
        return [of_left.reshape(left.shape), of_right]

    def _back_through_b(self) -> mx.array:
        """G B^T, for each matrix of the result."""
        call, rhs = self.call, self.arrays.get("rhs")
        if call.format is None:
            roles, arrays = given(a=self.g, b=self.b_transposed, rhs=rhs)
            back = Call("matmul" if rhs is None else "gather_mm", roles, sorted=call.sorted)
            return scaled_product(back, self.reenter, call.alpha, *arrays)
        parts = {role: self.arrays.get(role) for role in ("b_scales", "b_biases", "b_global")}
        roles, arrays = given(a=self.g, b=self.b, rhs=rhs, **parts)
        op = "quantized_matmul" if rhs is None else "gather_qmm"
        back = Call(op, roles, not call.weight, sorted=call.sorted, format=call.format)
        return self.reenter(back, *arrays)

    def _for_b(self, a: mx.array, g: mx.array) -> tuple[mx.array, mx.array]:
        """The factors of B's gradient, in B's own layout."""
        return (_transposed(g), a) if self.call.weight else (_transposed(a), g)

    def _ones(self, *shape: int) -> mx.array:
        """A product with these is a float32 sum."""
        return mx.broadcast_to(mx.array(1, self.g.dtype), shape)

    def _dense(self) -> Arrays:
        a, g, alpha, beta = self.a, self.g, self.call.alpha, self.call.beta
        rows = g.flatten(0, -2)
        # A shared B sums over the batch as well as the rows.
        factors = self._for_b(a.flatten(0, -2), rows) if self.b.ndim == 2 else self._for_b(a, g)
        found = {
            "a": self._back_through_b(),
            "b": scaled_product(
                _MATMUL._replace(out_dtype=self.b_dtype), self.reenter, alpha, *factors
            ),
        }
        if self.problem.addend == "column":
            found["c"] = scaled_product(_MATMUL, self.reenter, beta, self._ones(len(rows)), rows)
        elif self.problem.addend:
            found["c"] = scaled(self.cotangent, beta)
        return found

    def _masked(self, block: int) -> Arrays:
        def masked(
            a: mx.array, b: mx.array, *masks: mx.array | None, wide: bool = False
        ) -> mx.array:
            roles, arrays = given(a=a, b=b, mask_out=masks[0], mask_lhs=masks[1], mask_rhs=masks[2])
            out_dtype = mx.float32 if wide else None
            return self.reenter(
                Call("block_masked_mm", roles, block=block, out_dtype=out_dtype), *arrays
            )

        masks = [self.arrays.get(role) for role in ("mask_out", "mask_lhs", "mask_rhs")]
        out, lhs, rhs = masks
        lhs_t, rhs_t = (None if mask is None else _transposed(mask) for mask in (lhs, rhs))
        for_a, for_b = (self.g, self.b_transposed), (_transposed(self.a), self.g)
        found = {"a": masked(*for_a, lhs, out, rhs_t), "b": masked(*for_b, rhs, lhs_t, out)}
        # A mask's entry multiplies a block, so its gradient is a dot product over that block.
        for role, block_of, factors, others in (
            ("mask_out", self.g, (self.a, self.b), (lhs, rhs)),
            ("mask_lhs", self.a, for_a, (out, rhs_t)),
            ("mask_rhs", self.b, for_b, (lhs_t, out)),
        ):
            if role in self.arrays and is_floating(self.arrays[role]):
                terms = block_of * masked(*factors, None, *others, wide=True)
                found[role] = _block_sums(terms, block)
        return found

    def _gathered(self, wiring: Gathering) -> Arrays:
        problem, a, g = self.problem, self.a, self.g
        lhs, rhs = self.arrays.get("lhs"), self.arrays.get("rhs")
        found = {"a": self._back_through_b()}
        if lhs is not None:
            # Indices that name no matrix add to a spare one at either end.
            count = math.prod(wiring.a_batch)
            places = clamped(lhs, -1, count) + 1
            sums = mx.zeros((count + 2, problem.m, problem.k)).at[places].add(found["a"])
            found["a"] = sums[1:-1].reshape(a.shape)
            a = a.reshape(count, problem.m, problem.k)[clamped(lhs, 0, count - 1)]
        if rhs is None:
            matmul = _MATMUL._replace(out_dtype=self.b_dtype)
            return found | {"b": self.reenter(matmul, *self._for_b(a, g))}

        # With the rows in their experts' order, each expert's gradient is one segment of them.
        experts = clamped(rhs, -1, wiring.experts).flatten()
        a, g = (x.reshape(problem.matrices, *x.shape[-2:]) for x in (a, g))
        if not wiring.sorted:
            order = mx.argsort(experts)
            experts, a, g = experts[order], a[order], g[order]
        a, g = a.flatten(0, 1), g.flatten(0, 1)
        starts = _searchsorted(experts, mx.arange(wiring.experts + 1)) * problem.m
        segments = mx.stack([starts[:-1], starts[1:]], axis=-1)
        sums = self.reenter(
            _SEGMENTED._replace(out_dtype=self.b_dtype), *self._for_b(a, g), segments
        )
        found["b"] = sums.reshape(*self.b.shape[:-1], sums.shape[-1])
        if problem.addend:
            found["c"] = self.reenter(_SEGMENTED, self._ones(1, len(g)), g, segments)[:, 0]
        return found

    def _segmented(self) -> Arrays:
        """dA = sum over segments of G B^T within the segment's columns, and dB likewise."""
        problem, block = self.problem, 64
        ends = clamped(self.arrays["segments"], 0, problem.k).reshape(problem.matrices, 2)
        g = self.g.reshape(problem.matrices, problem.m, problem.n)
        call = Call("block_masked_mm", ("a", "b", "mask_out"), block=block, out_dtype=mx.float32)
        steps = mx.arange(problem.k)
        chunk = max(1, _SEGMENT_CHUNK // max(1, problem.k * max(problem.m, problem.n)))

        def summed(left: mx.array, right: mx.array) -> mx.array:
            total = mx.zeros((left.shape[1], problem.k))
            for first in range(0, problem.matrices, chunk):
                begin, end = (ends[first : first + chunk, i].reshape(-1, 1, 1) for i in (0, 1))
                touched = (steps[::block] < end) & (steps[::block] + block > begin)
                terms = self.reenter(call, left[first : first + chunk], right, touched)
                total += mx.where((begin <= steps) & (steps < end), terms, 0).sum(0)
            return total

        return {"a": summed(g, self.b_transposed), "b": summed(_transposed(g), self.a).T}


def _block_sums(x: mx.array, block: int) -> mx.array:
    *batch, rows, cols = x.shape
    x = mx.pad(x, [(0, 0)] * len(batch) + [(0, -rows % block), (0, -cols % block)])
    return x.reshape(*batch, ceil_div(rows, block), block, ceil_div(cols, block), block).sum(
        (-3, -1)
    )
