"""Turns an attention Plan into launches. All that depends on shapes alone is worked out once."""

import functools
import math
import struct
from collections.abc import Callable

import mlx.core as mx

from mlx_steelkit import sim
from mlx_steelkit.codegen.source import KernelSource
from mlx_steelkit.core.operands import ceil_div
from mlx_steelkit.core.quirks.residency import lasting
from mlx_steelkit.families.attention.flex import lists
from mlx_steelkit.families.attention.source import RECORDED_ROWS, kernels, variant_of
from mlx_steelkit.runtime.launchers import (
    MIN_DEVICE_SIZE,
    configured,
    in_device_space,
    replayed,
    threadgroups,
)
from mlx_steelkit.runtime.plan import Plan

# From the problem's operands to its results, as they are stored.
Executor = Callable[..., list[mx.array]]


@functools.lru_cache(maxsize=256)
def _settings(scale: float, softcap: float, reach: tuple[int, int]) -> mx.array:
    bits = struct.unpack("ii", struct.pack("ff", scale, softcap))
    return lasting(mx.array([*bits, *reach], mx.int32))


def executor(plan: Plan, *, run: sim.Run | None = None, poison: bool = False) -> Executor:
    """Takes a block mask as its lists.

    `run` sends the kernels to the simulator. `poison` fills their outputs with NaN first.
    """
    assert plan.tile is not None and plan.chip is not None
    problem, variant = plan.problem, variant_of(plan)
    sources = kernels(variant)
    settings = _settings(problem.scale, problem.softcap, problem.reach)
    shapes = {role: operand.shape for role, operand in problem.operands().items()}
    small = {role for role, shape in shapes.items() if math.prod(shape) < MIN_DEVICE_SIZE}
    small.discard("blocks")  # their lists are never small
    roles = [*shapes, "settings", "partials"]
    outputs = {role: operand.shape for role, operand in problem.results().items()}
    rows = (problem.batch, problem.queries, problem.heads)
    outputs["partials"] = (*rows, plan.parts, problem.value_dim + 4)

    def bind(source: KernelSource, groups: tuple[int, int]) -> Executor:
        launch = configured(source, plan, outputs, groups, run, poison)
        places = [roles.index(name) for name in source.inputs]
        lifted = [
            i for i, name in enumerate(source.inputs) if name in small and not variant.is_cuda
        ]
        count = len(source.outputs) - ("maps" in source.outputs)

        def bound(*arrays: mx.array) -> list[mx.array]:
            inputs = [arrays[place] for place in places]
            for i in lifted:
                inputs[i] = in_device_space(inputs[i])
            return launch(inputs=inputs)[:count]

        return bound

    tiles = problem.tiles(plan.tile.bm, plan.loop == "decode")
    groups = threadgroups(plan.chip, tiles, plan.parts, is_persistent=variant.is_cuda)
    first = bind(sources[problem.goal == "queries"], groups)
    if plan.parts == 1:
        return lambda *arrays: first(*arrays, settings)
    second = bind(sources[1], threadgroups(plan.chip, math.prod(rows)))
    return lambda *arrays: second(*arrays, settings, *first(*arrays, settings))


def recorder(plan: Plan, run: sim.Run | None = None, poison: bool = False) -> Executor:
    """The launch before a plan for dQ. It takes and gives what `gradients.recorded` does."""
    problem, source = plan.problem, kernels(variant_of(plan))[0]
    shape = problem.operands()["recorded"].shape
    strips = problem.batch * problem.heads * ceil_div(problem.queries, RECORDED_ROWS)
    assert plan.chip is not None
    groups = threadgroups(plan.chip, strips)
    launch = configured(source, plan, {"recorded": shape}, groups, run, poison)

    def function(
        result: mx.array, statistics: mx.array, cotangent: mx.array, of_lse: mx.array
    ) -> list[mx.array]:
        inputs = [result, cotangent, statistics, of_lse[..., None]]
        return launch(
            inputs=[in_device_space(x) if x.size < MIN_DEVICE_SIZE else x for x in inputs]
        )

    return replayed(function, run)


def launched(plan: Plan, run: sim.Run | None = None, poison: bool = False) -> Executor:
    """The same, with results by head, for a mask that has yet to be broadcast or listed."""
    problem, launch = plan.problem, executor(plan, run=run, poison=poison)
    mask_at = problem.mask and list(problem.operands()).index("mask")
    scores = (problem.batch, problem.heads, problem.queries, problem.keys)
    stored_by_length = 2 if problem.goal == "keys" else 1

    def function(*arrays: mx.array) -> list[mx.array]:
        if mask_at:
            mask = mx.broadcast_to(arrays[mask_at], scores)
            arrays = (*arrays[:mask_at], mask, *arrays[mask_at + 1 :])
        results = launch(*arrays)
        for i in range(stored_by_length):
            results[i] = results[i].swapaxes(1, 2)
        return results

    replay = replayed(function, run)
    if problem.blocks is None:
        return replay
    # A mask's lists are made once, so they stay out of the replayed graph.
    at, layout = list(problem.operands()).index("blocks"), lists.Layout.of(plan)
    return lambda *arrays: replay(*arrays[:at], lists.listed(arrays[at], layout), *arrays[at + 1 :])
