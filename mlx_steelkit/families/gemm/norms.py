"""A norm before a product. It is the kernel's prologue where a plan takes one, and otherwise MLX's.

The fused kernel is only the forward pass. Derivatives are those of the two, one after the other.
"""

import functools
import math
from collections.abc import Sequence

import mlx.core as mx

from mlx_steelkit.core.arguments import Signature, number, signature_of
from mlx_steelkit.core.chips import Chip
from mlx_steelkit.core.derivatives import Function, with_rules_of
from mlx_steelkit.core.dtypes import dtype_named
from mlx_steelkit.families.gemm import planner, stock
from mlx_steelkit.families.gemm.call import Call
from mlx_steelkit.families.gemm.gradients import Reenter
from mlx_steelkit.families.gemm.problem import Gemm
from mlx_steelkit.families.gemm.rules import with_fixed_codes
from mlx_steelkit.families.gemm.shapes import describe
from mlx_steelkit.runtime.context import Route

NormArguments = tuple[mx.array | None, float]

_SMALLEST_FLOAT32 = 2.0**-149


def checked(op: str, norm: NormArguments) -> tuple[list[mx.array], float]:
    """The weight, if there is one, and eps."""
    if not isinstance(norm, tuple | list) or len(norm) != 2:
        raise TypeError(f"[{op}] norm must be a pair, (weight or None, eps)")
    weight, eps = norm
    if weight is not None and not isinstance(weight, mx.array):
        raise TypeError(f"[{op}] norm[0] must be an mx.array or None, not {type(weight).__name__}")
    if isinstance(eps, mx.array):
        raise TypeError(f"[{op}] norm[1], eps, must be a number, not an array")
    eps = number(op, "norm[1], eps,", eps)
    if not 0 <= eps < math.inf:
        raise ValueError(f"[{op}] norm[1], eps, must be finite and not negative, but is {eps}")
    return [] if weight is None else [weight], eps if eps >= _SMALLEST_FLOAT32 else 0.0


def with_norm(
    call: Call, arrays: list[mx.array], norm: NormArguments
) -> tuple[Call, list[mx.array]]:
    weight, eps = checked(call.op, norm)
    return normed(call, bool(weight), eps), arrays + weight


@functools.lru_cache(maxsize=256)
def normed(call: Call, weighted: bool, eps: float | None) -> Call:
    """The weight comes last. With no eps, the call loses its norm."""
    roles = tuple(role for role in call.roles if role != "norm")
    return call._replace(roles=roles + ("norm",) * weighted, eps=eps)


def target(route: Route) -> Chip | None:
    """The chip that the route's kit kernels are for, if it has any."""
    if route.policy == "stock":
        return None
    return route.chip


def is_fused(call: Call, arrays: Sequence[mx.array], route: Route) -> bool:
    """It raises for bad arguments, so that they get the same message either way."""
    return _is_fused(call, signature_of(call, arrays), target(route))


@functools.lru_cache(maxsize=2048)
def _is_fused(call: Call, signature: Signature, chip: Chip | None) -> bool:
    problem = describe(call, signature).problem
    return chip is not None and not problem.is_empty and bool(planner.one_launch(problem, chip))


def apart(call: Call, arrays: Sequence[mx.array]) -> tuple[Call, tuple[mx.array, ...]]:
    """The same product, of rows that MLX has normalized."""
    assert call.eps is not None
    named = dict(zip(call.roles, arrays, strict=True))
    dtype = dtype_named(describe(call, signature_of(call, arrays)).problem.dtype)
    named["a"] = stock.normalized(call.eps, named, dtype)
    call = normed(call, False, None)
    return call, tuple(named[role] for role in call.roles)


def differentiable(launch: Function, call: Call, problem: Gemm, reenter: Reenter) -> Function:
    """As `rules.differentiable`, for a product with a norm."""

    def unfused(*arrays: mx.array) -> mx.array:
        bare, normalized = apart(call, arrays)
        return reenter(bare, *normalized)

    ruled = with_rules_of(unfused, launch)
    return lambda *arrays: ruled(*with_fixed_codes(call, arrays))
