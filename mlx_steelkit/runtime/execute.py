"""Turns a Plan into launches. All that depends on shapes alone is worked out once."""

import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from mlx_steelkit import sim
from mlx_steelkit.codegen.gemm import REDUCER_THREADS, kernels
from mlx_steelkit.codegen.source import KernelSource
from mlx_steelkit.codegen.variant import variant_of
from mlx_steelkit.dispatch.plan import Plan
from mlx_steelkit.dispatch.problem import Shape, ceil_div
from mlx_steelkit.dtypes import dtype_named
from mlx_steelkit.runtime.launchers import launcher

# Takes the problem's operands.
Executor = Callable[..., mx.array]
Step = Callable[[mx.array], mx.array]

# A Metal grid counts threads in int32. Past this many, threadgroups take several tiles each.
MAX_THREADGROUPS = 2**20
_TENSOR_MAP_BYTES = 128
# MLX puts smaller inputs in Metal's constant address space.
_MIN_DEVICE_SIZE = 8


def operand_shapes(plan: Plan) -> list[Shape]:
    """The shapes that the plan's executor takes."""
    return [operand.shape for operand in plan.problem.operands().values()]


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
    # A launch picks its inputs from the operands, the scales, and the earlier launch's output.
    shapes = {role: operand.shape for role, operand in problem.operands().items()}
    scales = (mx.array([alpha, beta], mx.float32),) if problem.scaled else ()
    shapes |= {"scales": (2,)} if scales else {}

    def bind(source: KernelSource, output: Shape, groups: tuple[int, int]) -> Executor:
        launch = launcher(source, plan, run)
        maps = (math.prod(groups) * (2 + problem.gated) * _TENSOR_MAP_BYTES,)
        fixed: dict[str, Any] = {
            "output_shapes": [maps if name == "maps" else output for name in source.outputs],
            "output_dtypes": [dtype_named(dtype) for dtype in source.outputs.values()],
            "grid": (groups[0] * source.threads, groups[1], 1),
            "threadgroup": (source.threads, 1, 1),
        }
        # The simulator poisons outputs itself, and would take this as a write to all of them.
        if poison and run is None and "result" in source.outputs:
            fixed["init_value"] = math.nan
        places = [list(shapes).index(name) for name in source.inputs]
        steps = [
            (i, step)
            for i, name in enumerate(source.inputs)
            for step in _steps(name, shapes[name], source, plan)
        ]

        def launched(*arrays: mx.array) -> mx.array:
            inputs = [arrays[place] for place in places]
            for i, step in steps:
                inputs[i] = step(inputs[i])
            return launch(inputs=inputs, **fixed)[0]

        return launched

    limit = plan.chip.cores if variant.is_persistent else MAX_THREADGROUPS
    groups = (min(problem.tiles(plan.tile), max(1, limit // plan.parts)), plan.parts)
    result = (*problem.batch, problem.m, problem.n)
    if problem.sorting:
        shapes["table"] = (1 + 3 * problem.row_tiles(plan.tile.bm),)
        first, second = bind(sources[0], shapes["table"], (1, 1)), bind(sources[1], result, groups)
    elif plan.parts > 1:
        batch = ((1,) * variant.axes + problem.batch)[len(problem.batch) :]
        shapes["partials"] = (plan.parts, *batch, problem.m, problem.n)
        reducers = (ceil_div(problem.outputs, REDUCER_THREADS // variant.ways), 1)
        first = bind(sources[0], shapes["partials"], groups)
        second = bind(sources[1], result, reducers)
    else:
        only = bind(sources[0], result, groups)
        return (lambda *arrays: only(*arrays, *scales)) if scales else only
    return lambda *arrays: second(*arrays, *scales, first(*arrays))


def _steps(name: str, shape: Shape, source: KernelSource, plan: Plan) -> list[Step]:
    """What turns an operand into a kernel's input. Only packing can copy."""
    steps: list[Step] = [mx.contiguous] if name in source.packed else []
    if name in ("lhs", "rhs", "segments") and not plan.problem.sorting:
        shape = (*plan.problem.batch, 1, 2 if name == "segments" else 1)
        steps.append(lambda x: x.reshape(shape))
    if plan.layer == "hopper" or name == "scales" or math.prod(shape) >= _MIN_DEVICE_SIZE:
        return steps

    # An extra axis, beyond those that the kernel reads, makes a small input `device`. Kernels count
    # axes from the last where they are told the rank, and otherwise from the first.
    from_last = name in ("a", "b", "up", "partials")
    if name.endswith(("_scales", "_biases")):
        # These are read with B's rank, so theirs may grow in front only if that does.
        from_last = math.prod(plan.problem.operands()["b"].shape) < _MIN_DEVICE_SIZE
    if from_last:
        lifted = (_MIN_DEVICE_SIZE, *(1,) * (variant_of(plan).axes + 2 - len(shape)), *shape)
        return [*steps, lambda x: mx.broadcast_to(x, lifted)]
    return [*steps, lambda x: mx.broadcast_to(x[..., None], (*shape, _MIN_DEVICE_SIZE))]
