"""Attention's launches: their grids, their outputs' shapes and the views that they read."""

import functools
import math
import struct
from collections.abc import Mapping

import mlx.core as mx

from mlx_steelkit import sim
from mlx_steelkit.core.operands import Shape, ceil_div
from mlx_steelkit.core.quirks.residency import lasting
from mlx_steelkit.families.attention.flex import lists
from mlx_steelkit.families.attention.problem import Attention
from mlx_steelkit.families.attention.source import PREPROCESS_ROWS, kernels, variant_of
from mlx_steelkit.runtime.binder import Function, Launch, Launches, Step, bind
from mlx_steelkit.runtime.launchers import MIN_DEVICE_SIZE, in_device_space, threadgroups
from mlx_steelkit.runtime.plan import Plan


def launches(plan: Plan[Attention]) -> Launches:
    """They take a mask that has yet to be broadcast or listed, and give results by head."""
    assert plan.tile is not None and plan.chip is not None
    problem, sources = plan.problem, kernels(variant_of(plan))
    operands, rows = problem.operands(), (problem.batch, problem.queries, problem.heads)
    # A block mask's lists are never small.
    views = _views(plan, {role: x.shape for role, x in operands.items() if role != "blocks"})
    if problem.mask:
        views["mask"].insert(0, lambda x: mx.broadcast_to(x, operands["mask"].shape))
    tiles = problem.tiles(plan.tile.bm, plan.loop == "decode")
    grid = threadgroups(plan.chip, tiles, plan.parts, is_persistent=plan.layer == "hopper")
    shapes = {role: each.shape for role, each in problem.results().items()}
    found = [Launch(sources[problem.goal == "queries"], grid, shapes, views)]
    if plan.parts > 1:
        partials = {"partials": (*rows, plan.parts, problem.value_dim + 4)}
        combiner = Launch(sources[1], threadgroups(plan.chip, math.prod(rows)), shapes, views)
        found = [Launch(sources[0], grid, partials, views), combiner]

    memoized: dict[str, Step] = {}
    if problem.blocks:
        memoized["blocks"] = functools.partial(lists.listed, layout=lists.Layout.of(plan))
    return Launches(
        operands=list(operands),
        launches=found,
        results=lambda arrays: [
            arrays[role] if role == "lse" else arrays[role].swapaxes(1, 2) for role in shapes
        ],
        constants={"settings": _settings(problem.scale, problem.softcap, problem.reach)},
        memoized=memoized,
    )


def preprocess(plan: Plan[Attention], run: sim.Run | None = None, poison: bool = False) -> Function:
    """The launch before a plan for dQ. It takes and gives what `gradients.row_stats` does."""
    assert plan.chip is not None
    problem = plan.problem
    rows = (problem.batch, problem.heads, problem.queries)
    widths = {
        "result": problem.value_dim,
        "lse": 2,
        "cotangent": problem.value_dim,
        "d_lse": 1,
    }
    views = _views(plan, {role: (*rows, width) for role, width in widths.items()})
    views["d_lse"].insert(0, lambda x: x[..., None])
    grid = threadgroups(plan.chip, rows[0] * rows[1] * ceil_div(problem.queries, PREPROCESS_ROWS))
    outputs = {"row_stats": problem.operands()["row_stats"].shape}
    data = Launches(
        operands=list(widths),
        launches=[Launch(kernels(variant_of(plan))[0], grid, outputs, views)],
        results=lambda arrays: [arrays["row_stats"]],
    )
    return bind(data, plan, run, poison)


def _views(plan: Plan[Attention], shapes: Mapping[str, Shape]) -> dict[str, list[Step]]:
    least = 0 if plan.layer == "hopper" else MIN_DEVICE_SIZE
    return {
        role: [in_device_space] if math.prod(shape) < least else []
        for role, shape in shapes.items()
    }


@functools.lru_cache(maxsize=256)
def _settings(scale: float, softcap: float, reach: tuple[int, int]) -> mx.array:
    bits = struct.unpack("ii", struct.pack("ff", scale, softcap))
    return lasting(mx.array([*bits, *reach], mx.int32))
