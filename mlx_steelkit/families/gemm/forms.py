"""The one form that kernels take, and the steps that bring a caller's arrays to it."""

from collections.abc import Sequence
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


def normalize(arrays: Sequence[mx.array], form: Form) -> list[mx.array]:
    found = list(arrays)
    for i, steps in enumerate(form.steps):
        for name, argument in steps:
            found[i] = getattr(mx, name)(found[i], argument)
    return found
