"""MLX's fastest way to an attention problem's results."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import mlx.core as mx

from mlx_steelkit.core.derivatives import with_contiguous_cotangent
from mlx_steelkit.core.dtypes import dtype_named
from mlx_steelkit.core.quirks.cuda import on_cuda, packed
from mlx_steelkit.core.quirks.tracers import in_transform
from mlx_steelkit.families.attention.paged import gathered
from mlx_steelkit.families.attention.problem import Attention
from mlx_steelkit.families.attention.unfused import Unfused
from mlx_steelkit.runtime.binder import Function
from mlx_steelkit.tracer.size import drawn

# Past this many queries, a pass over K and V costs less than the scores would.
_FEW_QUERIES = 8
_FUSED_DIMS = (64, 72, 80, 96, 128)


def is_expressible(problem: Attention) -> bool:
    """Whether MLX's own attention is to compute it."""
    is_copied = problem.is_quantized or problem.extra_dim
    return not (
        problem.has_lse
        or problem.softcap
        or _has_float32_scores(problem)
        or problem.is_empty
        or (is_copied and problem.queries <= _FEW_QUERIES)
    )


def _has_float32_scores(problem: Attention) -> bool:
    """As flex attention promises. Unfused, MLX's own has scores in the operands' dtype."""
    return bool(problem.op == "flex_attention" or problem.score_mod or problem.mask_mod)


def stores_scores(problem: Attention, training: bool = False) -> bool:
    """Read from the graph that MLX builds: it has fused kernels that it uses only when forced."""
    problem = gathered.padded(problem) if problem.paging else problem
    if not (is_expressible(problem) and (dims := _fused_dims(problem))):
        return True
    dense = replace(
        problem, dim=dims[0], value_dim=dims[1], extra_dim=0, key_format=None, value_format=None
    )
    arrays = {
        role: mx.broadcast_to(mx.array(0, dtype_named(dtype)), shape)
        for role, (shape, dtype) in dense.toward("result", False).operands().items()
    }

    def attend(q: mx.array) -> mx.array:
        return _fast(Unfused(dense, arrays | {"q": q}), False)

    found = attend(arrays["q"])
    if training:
        (found,) = mx.vjp(attend, [arrays["q"]], [found])[1]
    return "Softmax" in drawn([found])


def function(problem: Attention, traced: bool, force_fused: bool = False) -> Function:
    """`results`, of the problem's operands."""
    if problem.paging:
        return lambda *arrays: gathered.results(
            problem, Unfused.of(problem, arrays).arrays, results
        )
    if traced or not is_one_call(problem):
        return lambda *arrays: results(Unfused.of(problem, arrays), force_fused)
    attend, mask = _attention(problem, force_fused), "causal" if problem.causal else None
    return lambda q, k, v, sinks=None: [attend(q, k, v, mask=mask, sinks=sinks)]


def is_one_call(problem: Attention) -> bool:
    """Whether one call of MLX's, on the operands as they are, is all of it."""
    if problem.is_ragged:
        return False
    is_altered = problem.is_quantized or problem.extra_dim or problem.mask or problem.blind
    is_padded = _fused_dims(problem) not in (None, (problem.dim, problem.value_dim))
    return problem.goal == "result" and is_expressible(problem) and not (is_altered or is_padded)


def _attention(problem: Attention, force_fused: bool) -> Callable[..., mx.array]:
    hides_keys = 0 < problem.window < max(problem.queries - problem.blind, problem.keys)
    attend = functools.partial(
        mx.fast.scaled_dot_product_attention,
        scale=problem.scale,
        window_size=problem.window if hides_keys else -1,
        force_fused=force_fused,
    )
    if not on_cuda():
        return attend
    # There the result takes q's layout, and MLX fails on some, such as a broadcast one.
    # Several queries go to cuDNN, which also refuses keys or values with a reversed axis.
    cached = mx.contiguous if problem.queries > 1 else lambda x: x
    return lambda q, k, v, **options: attend(mx.contiguous(q), cached(k), cached(v), **options)


def results(whole: Unfused, force_fused: bool = False) -> list[mx.array]:
    """The result by head, and perhaps the lse's two parts."""
    problem, dtype = whole.problem, dtype_named(whole.problem.dtype)
    if is_expressible(problem):
        return [_fast(whole.joined(), force_fused)]
    if force_fused:
        raise ValueError(f"[{problem.op}] force_fused=True, and stock MLX has no such kernel")
    if problem.has_lse or _has_float32_scores(problem):
        whole = whole.densified(mx.result_type(dtype, mx.float32))
    elif problem.is_quantized and (
        # mx.quantized_matmul has no vmap. On CUDA it has no 1-bit kernel, refuses a slice of a
        # cache, and prefetches past the end of keys with up to 128 dims.
        problem.queries > _FEW_QUERIES
        or problem.is_empty
        or mx.cuda.is_available()
        or in_transform()
    ):
        whole = whole.densified(dtype)
    result, lse_parts = whole.results()
    return [result.astype(dtype), lse_parts]


def _fast(whole: Unfused, force_fused: bool) -> mx.array:
    """MLX has no one answer for a query that sees no key, so it is never shown one."""
    problem, arrays = whole.problem, whole.arrays
    q, k, v = arrays["q"], whole.cleared("k"), whole.cleared("v")
    if (dims := _fused_dims(problem)) and dims != (q.shape[3], v.shape[3]):
        q, k, v = (
            mx.pad(x, [(0, 0)] * 3 + [(0, dim - x.shape[3])])
            for x, dim in zip((q, k, v), (dims[0], *dims), strict=True)
        )

    mask: mx.array | str | None = "causal" if problem.causal else None
    has_keys, blind = None, problem.blind
    if problem.mask or problem.ranged:
        visible, is_added = whole.visible(), problem.mask not in (None, "bool")
        if is_added:
            is_finite = arrays["mask"] != -math.inf
            visible = is_finite if visible is None else mx.logical_and(visible, is_finite)
        assert visible is not None
        if not problem.ranged:
            mask = packed(arrays["mask"]) if is_added else arrays["mask"]  # cuDNN refuses others
        else:
            mask = mx.where(visible, arrays["mask"], -math.inf) if is_added else visible
        has_keys = visible.any(3, keepdims=True)
        if in_transform():  # for the gradient's sake
            mask = mx.where(has_keys, mask, mx.array(not is_added))
    if blind:
        q = q[:, :, blind:]
        mask = mask[:, :, blind:] if isinstance(mask, mx.array) and mask.shape[2] > 1 else mask

    result = _attention(problem, force_fused)(q, k, v, mask=mask, sinks=arrays.get("sinks"))
    if on_cuda() and in_transform():
        # There MLX's gradient is wrong unless the cotangent has the result's layout.
        result = with_contiguous_cotangent(result)
    if result.shape[3] != problem.value_dim:
        result = result[..., : problem.value_dim]
    if blind:
        result = mx.pad(result, [(0, 0), (0, 0), (blind, 0), (0, 0)])
    return result if has_keys is None else mx.where(has_keys, result, 0)


def _fused_dims(problem: Attention) -> tuple[int, int] | None:
    """The head dims, perhaps padded, at which MLX has a kernel for the problem on this device."""
    dims = (problem.dim + problem.extra_dim, problem.value_dim)
    is_many = problem.queries > _FEW_QUERIES
    padded = [(dim, dim) for dim in _FUSED_DIMS if is_many and dim >= max(dims)]
    on_gpu = mx.default_device().type is mx.gpu
    kind = (
        problem.dtype,
        min(problem.queries, 64),
        problem.group,
        bool(problem.mask or problem.ranged),
        problem.sinks,
    )
    if not on_gpu or problem.is_empty:
        return None
    return next((each for each in (dims, *padded) if _is_fused(*each, *kind)), None)


@functools.lru_cache(maxsize=256)
def _is_fused(
    dim: int, value_dim: int, dtype: str, queries: int, group: int, masked: bool, sinks: bool
) -> bool:
    def blank(*shape: int) -> mx.array:
        return mx.zeros(shape, dtype_named(dtype))

    try:
        mx.fast.scaled_dot_product_attention(
            *(blank(1, group, queries, dim), blank(1, 1, 1024, dim), blank(1, 1, 1024, value_dim)),
            scale=1,
            mask=blank(queries, 1024) if masked else None,
            sinks=blank(group) if sinks else None,
            force_fused=True,
        )
    except (ValueError, RuntimeError):
        return False
    return True
