"""The one form that kernels take, and the steps that bring a caller's arrays to it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_steelkit.core.dtypes import dtype_named
from mlx_steelkit.core.operands import Operand, Shape
from mlx_steelkit.families.gemm.problem import Gemm
from mlx_steelkit.runtime.binder import Function, Step, after_steps


class Form(NamedTuple):
    problem: Gemm
    result: Shape  # as the caller sees it
    # For each array, the steps to the problem's operand. Only a cast or a sorted batch can copy.
    steps: list[list[Step]]

    def adapted(self, kernel: Function) -> Function:
        """From a function of the problem's operands to one of the caller's arrays."""
        function, shape = after_steps(self.steps, kernel), self.result
        if shape == self.problem.results()["result"].shape:
            return function
        return lambda *given: function(*given).reshape(shape)


def steps_to(
    operand: Operand, shape: Shape, dtype: mx.Dtype, padded: Shape, spread: Shape
) -> list[Step]:
    """From `shape` to `padded`, which broadcasts to `spread`, which has the operand's size."""
    steps: list[Step] = []
    if dtype != dtype_named(operand.dtype):
        steps.append(_step(mx.astype, dtype_named(operand.dtype)))
    views = (mx.reshape, padded), (mx.broadcast_to, spread), (mx.reshape, operand.shape)
    for view, wanted in views:
        if wanted != shape:
            steps.append(_step(view, shape := wanted))
    return steps


def _step(function: Callable[..., mx.array], argument: Any) -> Step:
    return lambda x: function(x, argument)
