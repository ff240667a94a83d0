"""A kit result against stock MLX's, element by element, on the device that computed it."""

import mlx.core as mx

from mlx_steelkit.dispatch.plan import Plan
from mlx_steelkit.runtime.execute import operand_shapes


def random_operands(plan: Plan, seed: int = 0) -> list[mx.array]:
    """From their own key. Every value is a bfloat16, so that TF32 products of them are exact."""
    dtype, shapes = getattr(mx, plan.problem.dtype), operand_shapes(plan)
    keys = mx.random.split(mx.random.key(seed), len(shapes))
    return [
        mx.random.uniform(-1, 1, shape, mx.bfloat16, key=key).astype(dtype)
        for shape, key in zip(shapes, keys, strict=True)
    ]


def count_wrong(
    result: mx.array, a: mx.array, b: mx.array, c: mx.array | None = None, *, weight: bool = False
) -> int:
    """How many results are further from stock's float32 A B + C than rounding explains."""
    a, b = a.astype(mx.float32), (b.T if weight else b).astype(mx.float32)
    addend = mx.array(0.0) if c is None else c.astype(mx.float32)
    reference = a @ b + addend
    # One rounding to the result's dtype, and float32 sums of mixed signs in any order.
    rounding = mx.finfo(result.dtype).eps / 2 * mx.abs(reference) + 2.0**-24
    summing = 2.0**-18 * (mx.abs(a) @ mx.abs(b) + mx.abs(addend))
    return int(mx.sum(~(mx.abs(result - reference) <= rounding + summing)))
