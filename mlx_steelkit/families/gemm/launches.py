"""Turns a Plan into launches. All that depends on shapes alone is worked out once."""

import functools
import math
import struct
from collections.abc import Callable

import mlx.core as mx

from mlx_steelkit import sim
from mlx_steelkit.codegen.source import KernelSource
from mlx_steelkit.core.operands import Shape, ceil_div
from mlx_steelkit.core.quirks.residency import lasting
from mlx_steelkit.families.gemm.source.kernels import REDUCER_THREADS, kernels
from mlx_steelkit.families.gemm.source.variant import launched_tiles, variant_of
from mlx_steelkit.runtime.launchers import (
    MIN_DEVICE_SIZE,
    configured,
    in_device_space,
    threadgroups,
)
from mlx_steelkit.runtime.plan import Plan

# Takes the problem's operands.
Executor = Callable[..., mx.array]
Step = Callable[[mx.array], mx.array]


def executor(
    plan: Plan,
    alpha: float = 1.0,
    beta: float = 1.0,
    *,
    run: sim.Run | None = None,
    poison: bool = False,
    shape: Shape | None = None,
) -> Executor:
    """`run` sends the kernels to the simulator. `poison` fills their outputs with NaN first.

    `shape` is the result's, if not the problem's own. That saves a reshape.
    """
    assert plan.tile is not None and plan.chip is not None
    problem, variant = plan.problem, variant_of(plan)
    sources = kernels(variant)
    # A launch picks its inputs from the operands, the scales, and the earlier launch's output.
    shapes = {role: operand.shape for role, operand in problem.operands().items()}
    scales = (_scales(struct.pack("ff", alpha, beta)),) if problem.scaled else ()
    shapes |= {"scales": (2,)} if scales else {}

    def bind(source: KernelSource, output: Shape, groups: tuple[int, int]) -> Executor:
        launch = configured(source, plan, {"result": output, "table": output}, groups, run, poison)
        places = [list(shapes).index(name) for name in source.inputs]
        count = len(places)
        steps = [
            (i, step)
            for i, name in enumerate(source.inputs)
            for step in _steps(name, shapes[name], source, plan)
        ]

        def launched(*arrays: mx.array) -> mx.array:
            inputs = [arrays[place] for place in places]
            for i, step in steps:
                inputs[i] = step(inputs[i])
            return launch(inputs=inputs)[0]

        # Where the arrays are the inputs as they stand, a call saves half a microsecond.
        is_direct = not steps and places == list(range(count))
        return (lambda *arrays: launch(inputs=arrays[:count])[0]) if is_direct else launched

    groups = threadgroups(plan.chip, launched_tiles(plan), plan.parts, variant.is_persistent)
    result = shape or (*problem.batch, problem.m, problem.n)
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


@functools.lru_cache(maxsize=64)
def _scales(bits: bytes) -> mx.array:
    return lasting(mx.array(struct.unpack("ff", bits), mx.float32))


def _steps(name: str, shape: Shape, source: KernelSource, plan: Plan) -> list[Step]:
    """What turns an operand into a kernel's input. Only packing can copy."""
    steps: list[Step] = [mx.contiguous] if name in source.packed else []
    if name in ("lhs", "rhs", "segments") and not plan.problem.sorting:
        shape = (*plan.problem.batch, 1, 2 if name == "segments" else 1)
        steps.append(lambda x: x.reshape(shape))
    if plan.layer == "hopper" or name == "scales" or math.prod(shape) >= MIN_DEVICE_SIZE:
        return steps

    # An extra axis, beyond those that the kernel reads, makes a small input `device`. Kernels count
    # axes from the last where they are told the rank, and otherwise from the first.
    from_last = name in ("a", "b", "up", "partials")
    if name.endswith(("_scales", "_biases")):
        # These are read with B's rank, so theirs may grow in front only if that does.
        from_last = math.prod(plan.problem.operands()["b"].shape) < MIN_DEVICE_SIZE
    if from_last:
        lifted = (MIN_DEVICE_SIZE, *(1,) * (variant_of(plan).axes + 2 - len(shape)), *shape)
        return [*steps, lambda x: mx.broadcast_to(x, lifted)]
    return [*steps, in_device_space]
