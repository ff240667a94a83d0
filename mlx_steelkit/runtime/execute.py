"""Turns a Plan into launches. All that depends on shapes alone is worked out once."""

import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from mlx_steelkit import sim
from mlx_steelkit.codegen.gemm import REDUCER_THREADS, KernelSource, kernels, variant_of
from mlx_steelkit.dispatch.plan import Plan, ceil_div
from mlx_steelkit.runtime.launchers import launcher

# Takes A and B, then C if the problem has an addend.
Executor = Callable[..., mx.array]

# A Metal grid counts threads in int32. Past this many, threadgroups take several tiles each.
MAX_THREADGROUPS = 2**20
_MAP_BYTES_PER_THREADGROUP = 256
# MLX puts smaller inputs in Metal's constant address space.
_MIN_DEVICE_SIZE = 8


def operand_shapes(plan: Plan) -> list[tuple[int, ...]]:
    """The shapes that the plan's executor takes."""
    problem = plan.problem
    b = (problem.n, problem.k) if problem.weight else (problem.k, problem.n)
    shapes = [(*problem.batch, problem.m, problem.k), b if problem.shared_b else problem.batch + b]
    if problem.addend:
        leading = (*problem.batch, problem.m) if problem.addend == "full" else ()
        shapes.append((*leading, problem.n))
    return shapes


def executor(
    plan: Plan,
    alpha: float = 1.0,
    beta: float = 1.0,
    *,
    run: sim.Run | None = None,
    poison: bool = False,
) -> Executor:
    """`run` sends the kernels to the simulator. `poison` fills their outputs with NaN first."""
    assert plan.tile is not None and plan.chip is not None
    problem, variant = plan.problem, variant_of(plan)
    sources = kernels(variant)
    result_shape = (*problem.batch, problem.m, problem.n)
    shapes = operand_shapes(plan)
    scales = [mx.array([alpha, beta], mx.float32)] if problem.scaled else []

    def bind(
        source: KernelSource,
        inputs: list[tuple[int, ...]],
        output: tuple[int, ...],
        groups: tuple[int, int],
    ) -> Callable[..., mx.array]:
        launch = launcher(source, plan, run)
        maps = (math.prod(groups) * _MAP_BYTES_PER_THREADGROUP,)
        fixed: dict[str, Any] = {
            "output_shapes": [maps if name == "maps" else output for name in source.outputs],
            "output_dtypes": [getattr(mx, dtype) for dtype in source.outputs.values()],
            "grid": (groups[0] * source.threads, groups[1], 1),
            "threadgroup": (source.threads, 1, 1),
        }
        # The simulator poisons outputs itself, and would take this as a write to all of them.
        if poison and run is None:
            fixed["init_value"] = math.nan
        extra = scales if "scales" in source.inputs else []
        if variant.is_cuda or all(math.prod(shape) >= _MIN_DEVICE_SIZE for shape in inputs):
            return lambda *arrays: launch(inputs=[*arrays, *extra], **fixed)[0]
        rank = variant.axes + 2
        return lambda *arrays: launch(inputs=[_lift(x, rank) for x in arrays] + extra, **fixed)[0]

    limit = plan.chip.cores if variant.is_persistent else MAX_THREADGROUPS
    groups = (min(problem.tiles(plan.tile), max(1, limit // plan.parts)), plan.parts)
    if plan.parts == 1:
        return bind(sources[0], shapes, result_shape, groups)

    batch = ((1,) * variant.axes + problem.batch)[len(problem.batch) :]
    partials = (plan.parts, *batch, problem.m, problem.n)
    multiply = bind(sources[0], shapes[:2], partials, groups)
    reducers = (ceil_div(problem.outputs, REDUCER_THREADS // variant.ways), 1)
    reduce = bind(sources[1], [partials, *shapes[2:]], result_shape, reducers)
    return lambda a, b, *c: reduce(multiply(a, b), *c)


def _lift(x: mx.array, rank: int) -> mx.array:
    """Makes a small input `device`, by an extra axis beyond the `rank` that the kernel reads."""
    if x.size >= _MIN_DEVICE_SIZE:
        return x
    return mx.broadcast_to(x, (_MIN_DEVICE_SIZE, *(1,) * (rank - x.ndim), *x.shape))
