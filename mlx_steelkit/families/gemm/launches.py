"""A product's launches: their grids, their outputs' shapes and the views that they read."""

import functools
import operator
import struct

import mlx.core as mx

from mlx_steelkit.codegen.source import KernelSource
from mlx_steelkit.core.operands import Shape, ceil_div
from mlx_steelkit.core.quirks.residency import lasting
from mlx_steelkit.families.gemm import reduction
from mlx_steelkit.families.gemm.problem import Gemm
from mlx_steelkit.families.gemm.source.kernels import REDUCER_THREADS, kernels
from mlx_steelkit.families.gemm.source.variant import launched_tiles, variant_of
from mlx_steelkit.runtime.binder import Launch, Launches, Step
from mlx_steelkit.runtime.launchers import MIN_DEVICE_SIZE, in_device_space, is_small, threadgroups
from mlx_steelkit.runtime.plan import Plan


def launches(plan: Plan[Gemm]) -> Launches:
    assert plan.tile is not None and plan.chip is not None
    problem, variant = plan.problem, variant_of(plan)
    operands = problem.operands()
    shapes = {role: each.shape for role, each in (operands | problem.results()).items()}
    main = threadgroups(plan.chip, launched_tiles(plan), plan.parts, variant.is_persistent)
    grids = {"result": main}  # by each launch's output
    if problem.sorting:
        shapes["table"] = (1 + 3 * problem.row_tiles(plan.tile.bm),)
        grids = {"table": (1, 1), "result": main}
    elif plan.parts > 1:
        batch = ((1,) * variant.axes + problem.batch)[len(problem.batch) :]
        shapes["partials"] = (plan.parts, *batch, problem.m, problem.n)
        reducers = ceil_div(problem.outputs, REDUCER_THREADS // variant.ways)
        grids = {"partials": main, "result": (reducers, 1)}

    def launch(source: KernelSource, output: str) -> Launch:
        arrays = source.inputs.keys() - source.constants
        views = {name: _steps(name, shapes[name], source, plan) for name in arrays}
        outputs = reduction.outputs(plan) if problem.reduces else {output: shapes[output]}
        return Launch(source, grids[output], outputs, views)

    scales = struct.pack("ff", problem.alpha, problem.beta)
    return Launches(
        operands=list(operands),
        launches=list(map(launch, kernels(variant), grids)),
        results=reduction.merged if problem.reduces else operator.itemgetter("result"),
        constants={"scales": _scales(scales)} if problem.scaled else {},
    )


@functools.lru_cache(maxsize=64)
def _scales(bits: bytes) -> mx.array:
    return lasting(mx.array(struct.unpack("ff", bits), mx.float32))


def _steps(name: str, shape: Shape, source: KernelSource, plan: Plan) -> list[Step]:
    """What turns an operand into a kernel's input. Only packing can copy."""
    steps: list[Step] = [mx.contiguous] if name in source.packed else []
    if name in ("lhs", "rhs", "segments") and not plan.problem.sorting:
        shape = (*plan.problem.batch, 1, 2 if name == "segments" else 1)
        steps.append(lambda x: x.reshape(shape))
    if not is_small(plan, shape):
        return steps

    # An extra axis, beyond those that the kernel reads, makes a small input `device`. Kernels count
    # axes from the last where they are told the rank, and otherwise from the first.
    from_last = name in ("a", "b", "up", "partials")
    if name.endswith(("_scales", "_biases")):
        # These are read with B's rank, so theirs may grow in front only if that does.
        from_last = is_small(plan, plan.problem.operands()["b"].shape)
    if from_last:
        lifted = (MIN_DEVICE_SIZE, *(1,) * (variant_of(plan).axes + 2 - len(shape)), *shape)
        return [*steps, lambda x: mx.broadcast_to(x, lifted)]
    return [*steps, in_device_space]
