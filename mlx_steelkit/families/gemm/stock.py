"""A problem in MLX's own operations: the stock route, and what kit kernels are checked against."""

import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import mlx.core as mx

from mlx_steelkit.core.derivatives import with_contiguous_cotangent
from mlx_steelkit.core.dtypes import dtype_named
from mlx_steelkit.core.operands import ITEM_BYTES
from mlx_steelkit.core.quantized import NVFP4_RANGE, dequantized
from mlx_steelkit.core.quirks.cuda import aligned, grouped, on_cuda, packed
from mlx_steelkit.core.quirks.mapping import mapped_with
from mlx_steelkit.core.quirks.replay import compiled
from mlx_steelkit.core.quirks.tracers import in_transform, is_followed
from mlx_steelkit.families.gemm import reduction
from mlx_steelkit.families.gemm.problem import Gathering, Gemm, Masking, Segmenting


def dense(problem: Gemm) -> Callable[..., mx.array]:
    """Takes A, B and perhaps C in any shapes that MLX does."""
    weight, is_empty, alpha, beta = problem.weight, problem.is_empty, problem.alpha, problem.beta
    # For an empty result, MLX's CPU product frees its copy of a strided operand while writing it.
    multiply: Callable[..., mx.array] = (
        (lambda a, b: mx.zeros_like(a @ b)) if is_empty else operator.matmul
    )

    def function(a: mx.array, b: mx.array, c: mx.array | None = None) -> mx.array:
        if weight:
            b = b.T if b.ndim == 2 else b.swapaxes(-1, -2)
        if c is None:
            return multiply(a, b)
        if is_empty or (a.ndim > 2 and b.ndim == 1):
            # mx.addmm flattens A's batch, which fails on these.
            dtype = mx.result_type(a, b, c)
            return alpha * multiply(a.astype(dtype), b) + beta * c.astype(dtype)
        return mx.addmm(c, mapped_with(a, c) if is_followed(c) else a, b, alpha, beta)

    def guarded(a: mx.array, b: mx.array, c: mx.array | None = None) -> mx.array:
        """A batch of matrix-vector products, here or in the gradient, faults on a reversed axis."""
        if b.ndim < 3:
            return function(a, b, c)
        result = function(packed(a), packed(b), c)
        return with_contiguous_cotangent(result) if in_transform() else result

    has_vectors = bool(problem.batch) and 1 in (problem.m, problem.n, problem.k)
    return guarded if has_vectors and on_cuda() else function


def composition(problem: Gemm) -> Callable[..., mx.array]:
    """Takes the problem's operands."""
    if problem.is_plain:
        return dense(problem)
    if problem.reduces:
        return reduction.after(composition(replace(problem, reduces=False)), problem)
    roles, dtype = list(problem.operands()), dtype_named(problem.result_dtype)
    working = dtype_named(working_dtype(problem))
    if problem.format and replace(problem, format=None).is_plain and _has_kernel(problem):
        return _quantized_layer(problem, roles)

    def function(*arrays: mx.array) -> mx.array:
        found = sums(problem, dict(zip(roles, arrays, strict=True)), working)
        if problem.program is None:
            return found[0].astype(dtype)
        tail = _tail(problem, mx.default_device() == mx.gpu)
        return tail(found, arrays[len(arrays) - len(problem.inputs) :])

    return function


def _has_kernel(problem: Gemm) -> bool:
    """Whether one call of MLX's is the quantized product."""
    return not (problem.is_empty or any(problem.global_scales) or _lacks_one_bit(problem))


def _lacks_one_bit(problem: Gemm) -> bool:
    return on_cuda() and problem.format is not None and problem.format.bits == 1


def _quantized_layer(problem: Gemm, roles: list[str]) -> Callable[..., mx.array]:
    """A model makes hundreds of these calls for each token, so they skip the general route."""
    assert problem.format is not None
    mode, bits, group = problem.format
    layout = (*[None] * ("b_biases" not in roles), problem.weight, group, bits, mode)
    product: Callable[..., mx.array] = mx.quantized_matmul
    parted: Any = functools.partial(map, packed) if on_cuda() else iter
    if problem.addend:
        return lambda a, b, c, *parts: product(aligned(a), *parted((b, *parts)), *layout) + c
    return lambda a, *parts: product(aligned(a), *parted(parts), *layout)


def working_dtype(problem: Gemm) -> str:
    """MLX rounds a product to its operands' dtype. A result of another needs float32 ones."""
    narrow = ITEM_BYTES.get(problem.dtype) == 2
    return "float32" if narrow and problem.out_dtype else problem.dtype


@functools.lru_cache(maxsize=256)
def _tail(problem: Gemm, on_gpu: bool) -> Callable[..., mx.array]:
    """One for each size, since a compiled function keeps a graph for every shape that it meets."""
    if _adds_a_residual(problem):
        return lambda found, inputs: found[0] + inputs[0]

    def tail(found: list[mx.array], inputs: list[mx.array]) -> mx.array:
        assert problem.program is not None
        return problem.program.evaluate(found, inputs).astype(dtype_named(problem.result_dtype))

    return compiled(tail) if on_gpu else tail


def _adds_a_residual(form: Gemm) -> bool:
    """Then one op of MLX's rounds as the program does, and nothing has to be compiled."""
    assert form.program is not None
    nodes, inputs = form.program.nodes, form.program.inputs
    steps = sorted(node.op for node in nodes if node.op != "AsType")
    dtypes = {form.dtype, working_dtype(form), form.result_dtype, *(x.dtype for x in inputs)}
    is_wide_enough = all(node.dtype in (form.dtype, "float32") for node in nodes)
    is_plain_sum = steps == ["Add", "Field", "Sum"] and len(inputs) == 1 and not form.gated
    return is_plain_sum and len(dtypes) == 1 and is_wide_enough


def sums(
    problem: Gemm,
    arrays: Mapping[str, mx.array],
    dtype: mx.Dtype,
) -> list[mx.array]:
    """The product with its addend, computed in `dtype`; two of them if it is gated."""
    if problem.norm:
        arrays = {**arrays, "a": normalized(problem.norm.eps, arrays, dtype)}
    if problem.wiring and mx.default_device() == mx.cpu and dtype.size == 2:
        # Some of these kernels exist there in float32 alone.
        return [each.astype(dtype) for each in sums(problem, arrays, mx.float32)]
    return [_side(problem, arrays, dtype, *roles) for roles in problem.sides]


def normalized(eps: float, arrays: Mapping[str, mx.array], dtype: mx.Dtype) -> mx.array:
    """The weight is made contiguous, as it is for the kernels."""
    a, weight = arrays["a"].astype(dtype), arrays.get("norm")
    weight = None if weight is None else mx.contiguous(weight.astype(dtype))
    return mx.fast.rms_norm(a, weight, eps) if a.size else a


def _side(
    problem: Gemm,
    arrays: Mapping[str, mx.array],
    dtype: mx.Dtype,
    side: str,
    addend: str,
) -> mx.array:
    a, b, rhs = arrays["a"].astype(dtype), arrays[side], arrays.get("rhs")
    c = arrays[addend].astype(dtype) if addend in arrays else None
    update = None
    if f"{side}_left" in arrays:
        update = _low_rank(problem, arrays[f"{side}_left"], arrays[f"{side}_right"], rhs, dtype)
    if problem.format:
        y = _quantized(problem, a, side, arrays)
    elif problem.wiring:
        y = _wired(problem, a, b.astype(dtype), arrays)
    elif c is None:  # MLX's product takes one addend for nothing
        y, update = dense(problem)(a, b.astype(dtype), update), None
    else:
        y, c = dense(problem)(a, b.astype(dtype), c), None
    if update is not None:
        y += update
    if c is None:
        return y
    return y + (c if rhs is None else c[mx.stop_gradient(rhs)][..., None, :])


def _low_rank(
    problem: Gemm, left: mx.array, right: mx.array, rhs: mx.array | None, dtype: mx.Dtype
) -> mx.array:
    if problem.outputs == 0:
        return mx.zeros((), dtype)
    if dtype == mx.float32:
        left, right = left.astype(dtype), right.astype(dtype)
    if rhs is None:
        return (left @ right).astype(dtype)
    return _gathered(packed(left), packed(right), None, rhs, bool(problem.sorting)).astype(dtype)


def _gathered(
    a: mx.array, b: mx.array, lhs: mx.array | None, rhs: mx.array | None, is_sorted: bool
) -> mx.array:
    def product(a: mx.array, b: mx.array) -> mx.array:
        return mx.gather_mm(a, b, lhs, rhs, sorted_indices=is_sorted)

    return grouped(product, a, b) if is_sorted else product(a, b)


def _quantized(problem: Gemm, a: mx.array, side: str, arrays: Mapping[str, mx.array]) -> mx.array:
    assert problem.format is not None
    if problem.is_empty:
        return mx.zeros((*problem.batch, problem.m, problem.n), a.dtype)
    mode, bits, group = problem.format
    w, scales, biases = arrays[side], arrays[f"{side}_scales"], arrays.get(f"{side}_biases")
    lhs, rhs, factor = arrays.get("lhs"), arrays.get("rhs"), arrays.get(f"{side}_global")

    if _lacks_one_bit(problem):
        w = dequantized(problem.format, w, scales, biases).astype(a.dtype)
        return _wired(problem, a, w, arrays) if problem.wiring else dense(problem)(a, w)
    w, scales, biases = packed(w), packed(scales), None if biases is None else packed(biases)

    def product(a: mx.array, global_scale: mx.array | None = None) -> mx.array:
        a = aligned(a)
        if problem.wiring is None:
            return mx.quantized_matmul(a, w, scales, biases, problem.weight, group, bits, mode)
        layout = (problem.weight, group, bits, mode, global_scale)
        is_sorted = bool(problem.sorting)
        return mx.gather_qmm(a, w, scales, biases, lhs, rhs, *layout, sorted_indices=is_sorted)

    if factor is None:
        return product(a)
    if rhs is not None and mx.default_device() == mx.gpu:
        return product(a, factor.reshape(w.shape[:-2]))
    # Elsewhere MLX applies no global scale, and the sums without it might overflow float16.
    factor = factor if rhs is None else factor[mx.stop_gradient(rhs)][..., None, None]
    return (product(a.astype(mx.float32)) * (factor / NVFP4_RANGE)).astype(a.dtype)


def _wired(problem: Gemm, a: mx.array, b: mx.array, arrays: Mapping[str, mx.array]) -> mx.array:
    """`b` is as it is stored."""
    if problem.is_empty:
        return mx.zeros((*problem.batch, problem.m, problem.n), a.dtype)
    if isinstance(problem.wiring, Gathering):
        a, b = packed(a), packed(b)
    if problem.weight:
        b = b.swapaxes(-1, -2)
    match problem.wiring:
        case Masking(block):
            out, left, right = map(arrays.get, ("mask_out", "mask_lhs", "mask_rhs"))
            if mx.default_device() == mx.cpu:
                # There a broadcast operand is masked in place, by every mask of the batch at once.
                a, b = mx.contiguous(a), mx.contiguous(b)
            return mx.block_masked_mm(a, b, block, out, left, right)
        case Gathering(sorted=is_sorted):
            return _gathered(a, b, arrays.get("lhs"), arrays.get("rhs"), is_sorted)
        case Segmenting():
            segments = clamped(arrays["segments"], 0, problem.k)
            return grouped(lambda a, b: mx.segmented_mm(a, b, segments), a, b)
    raise AssertionError(problem.wiring)


def clamped(indices: mx.array, low: int, high: int) -> mx.array:
    """Integers of any dtype, as int32 in [low, high]."""
    indices = mx.stop_gradient(indices)
    if indices.dtype.size < 4:
        indices = indices.astype(mx.int32)
    return mx.maximum(mx.minimum(indices, high).astype(mx.int64), low).astype(mx.int32)


def densified(
    problem: Gemm, arrays: Mapping[str, mx.array], rounding: mx.Dtype = mx.float32
) -> tuple[Gemm, dict[str, mx.array]]:
    """The same product with float32 weights, which were first rounded to `rounding`."""
    found = dict(arrays)
    if problem.format is None:
        return problem, found
    for side, _ in problem.sides:
        parts = found.pop(f"{side}_scales"), found.pop(f"{side}_biases", None)
        w = dequantized(problem.format, found[side], *parts).astype(rounding).astype(mx.float32)
        if (factor := found.pop(f"{side}_global", None)) is not None:
            w *= factor.reshape(-1 if factor.size == 1 else (*w.shape[:-2], 1, 1)) / NVFP4_RANGE
        found[side] = w
    return replace(problem, format=None, global_scales=(False, False)), found
