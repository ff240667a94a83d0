"""The one form that kernels take, and the steps that bring a caller's arrays to it."""

from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx

from mlx_steelkit.core.dtypes import dtype_named
from mlx_steelkit.core.operands import Operand, Shape
from mlx_steelkit.families.gemm.problem import Gemm

# An MLX function's name, and its argument.
Step = tuple[str, Shape | mx.Dtype]


class Form(NamedTuple):
    problem: Gemm
    result: Shape  # as the caller sees it
    # For each array, the steps to the problem's operand. Only a cast or a sorted batch can copy.
    steps: list[list[Step]]


def steps_to(
    operand: Operand, shape: Shape, dtype: mx.Dtype, padded: Shape, spread: Shape
) -> list[Step]:
    """From `shape` to `padded`, which broadcasts to `spread`, which has the operand's size."""
    steps: list[Step] = []
    if dtype != dtype_named(operand.dtype):
        steps.append(("astype", dtype_named(operand.dtype)))
    for name, wanted in (("reshape", padded), ("broadcast_to", spread), ("reshape", operand.shape)):
        if wanted != shape:
            steps.append((name, shape := wanted))
    return steps


def stepped(x: mx.array, steps: list[Step]) -> mx.array:
    for name, argument in steps:
        x = getattr(mx, name)(x, argument)
    return x


def normalizing(kernel: Callable[..., mx.array], form: Form) -> Callable[..., mx.array]:
    """From a function of the problem's operands to one of the caller's arrays."""
    if not any(form.steps) and form.result == form.problem.results()["result"].shape:
        return kernel

    def function(*given: mx.array) -> mx.array:
        result = kernel(*map(stepped, given, form.steps))
        return result if result.shape == form.result else result.reshape(form.result)

    return function
