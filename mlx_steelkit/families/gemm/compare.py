"""A kit result against stock MLX's, element by element."""

from collections.abc import Mapping, Sequence

import mlx.core as mx

from mlx_steelkit.core.dtypes import dtype_named, is_floating
from mlx_steelkit.families.gemm import reduction, stock
from mlx_steelkit.families.gemm.problem import Gemm
from mlx_steelkit.families.gemm.stock import densified
from mlx_steelkit.tracer.program import Program

Arrays = Sequence[mx.array]


def count_wrong(problem: Gemm, result: mx.array, operands: Sequence[mx.array]) -> int:
    """How many results are further from stock's, in float32, than rounding explains."""
    arrays = dict(zip(problem.operands(), operands, strict=True))
    if problem.format is None:
        return _count_wrong(problem, result, arrays)
    # A kernel rounds all of its decoded weights to the activations' dtype, or none.
    dense, weights = densified(problem, arrays, dtype_named(problem.dtype))
    if wrong := _count_wrong(dense, result, weights):
        return min(wrong, _count_wrong(dense, result, densified(problem, arrays)[1]))
    return 0


def _count_wrong(problem: Gemm, result: mx.array, arrays: dict[str, mx.array]) -> int:
    sizes = {role: mx.abs(x) if is_floating(x) else x for role, x in arrays.items()}
    sums = stock.sums(problem, arrays, mx.float32)
    # Float32 sums of mixed signs, in any order.
    errors = [2.0**-18 * size for size in stock.sums(problem, sizes, mx.float32)]
    if problem.norm:
        errors = [x + y for x, y in zip(errors, norm_errors(problem, arrays), strict=True)]
    reference, slack = sums[0], errors[0]
    if problem.program is not None:
        inputs = [arrays[role] for role in problem.input_roles]
        reference = problem.program.evaluate(sums, inputs, nudge=0)
        slack = 1e-5 * (1 + mx.abs(reference)) + drift(problem.program, sums, errors, inputs)
    if problem.reduces:
        reference = reduction.terms(reference, arrays["targets"])
        slack = slack.max(-1, keepdims=True) + 1e-5 * (1 + mx.abs(reference))
    return int(apart(result, reference, slack).sum())


def drift(program: Program, sums: Arrays, errors: Arrays, inputs: Arrays) -> mx.array:
    """How far errors in the sums can move the program's result."""
    reference, total = program.evaluate(sums, inputs, nudge=0), mx.array(0.0)
    for side, error in enumerate(errors):
        for shift in (-error, error):
            moved = [y + shift if i == side else y for i, y in enumerate(sums)]
            total += mx.abs(program.evaluate(moved, inputs, nudge=0) - reference)
    return total


def norm_errors(problem: Gemm, arrays: Mapping[str, mx.array]) -> list[mx.array]:
    """What rounding normalized rows, to their dtype or to TF32, may do to each side's dense sums.

    Errors that lean one way scale a sum, and the others add up as a random walk.
    """
    assert problem.norm is not None
    unit = max(mx.finfo(dtype_named(problem.dtype)).eps / 2, 2.0**-10)
    a = stock.normalized(problem.norm.eps, arrays, mx.float32)
    weights = (arrays[side].astype(mx.float32).swapaxes(-1, -2) for side, _ in problem.sides)
    return [unit * (mx.abs(a @ b) + 4 * mx.sqrt(a.square() @ b.square())) for b in weights]


def apart(result: mx.array, reference: mx.array, slack: mx.array) -> mx.array:
    """Allows `slack` and one rounding to the result's dtype. NaNs and infinities must match."""
    rounding = mx.finfo(result.dtype).eps / 2 * mx.abs(reference) + 2.0**-24
    near = mx.isfinite(reference) & (mx.abs(result - reference) <= rounding + slack)
    same = mx.equal(result, reference.astype(result.dtype)) | (
        mx.isnan(result) & mx.isnan(reference)
    )
    return ~(near | same)
