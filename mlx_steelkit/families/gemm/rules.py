"""The vjp, jvp and vmap rules of a product with no program. Each one re-enters the op.

Arrays arrive as the problem's operands. MLX differentiates the casts and broadcasts that led there.
"""

import functools
from collections.abc import Sequence

import mlx.core as mx

from mlx_steelkit.core.derivatives import Axes, Function, fixed, mapped_count, unrolled, with_rules
from mlx_steelkit.core.dtypes import is_floating
from mlx_steelkit.families.gemm import stock
from mlx_steelkit.families.gemm.call import Call, given
from mlx_steelkit.families.gemm.gradients import (
    Arrays,
    Backward,
    Reenter,
    low_rank,
    scaled,
    scaled_product,
)
from mlx_steelkit.families.gemm.problem import Gathering, Gemm, Segmenting

_AFFINE = ("b_scales", "b_biases")
_LOW_RANK = ("b_left", "b_right")


def differentiable(launch: Function, call: Call, problem: Gemm, reenter: Reenter) -> Function:
    call = call._replace(sorted=problem.sorting is not None)

    def named(arrays: Sequence[mx.array]) -> Arrays:
        return dict(zip(call.roles, arrays, strict=True))

    def vjp(primals: Sequence[mx.array], cotangent: mx.array, _: object) -> tuple[mx.array, ...]:
        found = Backward(call, problem, reenter, named(primals), cotangent).gradients()
        # MLX wants one for every input, and would shift the rest to fill a gap.
        return tuple(
            found[role].astype(x.dtype) if role in found else mx.zeros_like(x)
            for role, x in named(primals).items()
        )

    ruled = with_rules(
        launch,
        vjp,
        lambda primals, tangents: _jvp(call, problem, reenter, named(primals), named(tangents)),
        lambda inputs, axes: (_vmap(call, problem, reenter, inputs, axes), 0),
    )
    return lambda *arrays: ruled(*with_fixed_codes(call, arrays))


def with_fixed_codes(call: Call, arrays: Sequence[mx.array]) -> Sequence[mx.array]:
    """Makes a derivative in a quantized weight's integers raise, as it does in MLX.

    A rule cannot do so itself: it is not told which of its gradients are wanted.
    """
    if call.format is None:
        return arrays
    roles = ("b", "up") if call.format.is_affine else ("b", "up", "b_scales", "up_scales")
    return [fixed(x) if role in roles else x for role, x in zip(call.roles, arrays, strict=True)]


def _jvp(
    call: Call, problem: Gemm, reenter: Reenter, primals: Arrays, tangents: Arrays
) -> mx.array:
    """The product is linear in A, in B, in each mask, and in B's scales and biases together."""
    factors = {role: x for role, x in primals.items() if role not in ("c", *_LOW_RANK)}
    zeros = {role: mx.zeros_like(primals[role]) for role in _AFFINE if "b_biases" in primals}
    dtype = call.out_dtype or primals["a"].dtype
    total = mx.zeros((*problem.batch, problem.m, problem.n), dtype)
    for role, tangent in tangents.items():
        if tangent is None or not is_floating(primals[role]):
            continue
        if role in _LOW_RANK:
            moved = primals | {role: tangent}
            total += low_rank(call, reenter, primals, *(moved[each] for each in _LOW_RANK))
        elif role != "c":
            roles, arrays = given(**factors | (zeros if role in zeros else {}) | {role: tangent})
            total += scaled_product(call._replace(roles=roles), reenter, call.alpha, *arrays)
        elif "rhs" in primals:
            total += tangent[stock.clamped(primals["rhs"], 0, len(tangent) - 1)][..., None, :]
        else:
            total += scaled(tangent, call.beta)
    return total.astype(dtype)


def _vmap(
    call: Call,
    problem: Gemm,
    reenter: Reenter,
    inputs: Sequence[mx.array],
    axes: Axes,
) -> mx.array:
    """The mapped axis becomes the outermost batch axis."""
    arrays = dict(zip(call.roles, inputs, strict=True))
    mapped = {
        role: mx.moveaxis(arrays[role], axis, 0)
        for role, axis in zip(call.roles, axes, strict=True)
        if axis is not None
    }
    count = mapped_count(inputs, axes)
    if mapped.keys() & _outside_the_batch(problem):
        return unrolled(functools.partial(reenter, call), inputs, axes)[0]
    for role, x in mapped.items():
        rank = len(problem.batch) + {"lhs": 0, "rhs": 0, "segments": 1}.get(role, 2)
        arrays[role] = x.reshape(count, *(1,) * (rank + 1 - x.ndim), *x.shape[1:])
    if not mapped.keys() & {"a", "b", "lhs", "rhs", "segments"}:
        # An addend or a mask may not enlarge the product.
        arrays["a"] = mx.broadcast_to(arrays["a"], (count, *arrays["a"].shape))
    if call.weight and "b" in mapped:
        # A weight has no batch axes.
        call, arrays["b"] = call._replace(weight=False), arrays["b"].swapaxes(-1, -2)
    return reenter(call._replace(sorted=False), *arrays.values())


def _outside_the_batch(problem: Gemm) -> set[str]:
    """Operands whose axes are not the result's, so that there is none to map them along."""
    # A quantized B's arrays share one batch.
    found = {"b", *_AFFINE, "b_global", "b_right"} if problem.format else {"b_right"}
    if isinstance(problem.wiring, Gathering):
        found |= {"a"} if problem.wiring.lhs else set()
        found |= {"b", "c"} if problem.wiring.rhs else set()
    return found | {"a", "b"} if isinstance(problem.wiring, Segmenting) else found
