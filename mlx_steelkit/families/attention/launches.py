"""Attention's launches: their grids, their outputs' shapes and the views that they read."""

import functools
import math
import struct
from collections.abc import Mapping

import mlx.core as mx

from mlx_steelkit import sim
from mlx_steelkit.core.operands import Shape, ceil_div
from mlx_steelkit.core.quirks.residency import lasting
from mlx_steelkit.families.attention import ragged
from mlx_steelkit.families.attention.flex import lists
from mlx_steelkit.families.attention.problem import Attention
from mlx_steelkit.families.attention.source import PREPROCESS_ROWS, kernels, variant_of
from mlx_steelkit.runtime.binder import Function, Launch, Launches, Step, bind
from mlx_steelkit.runtime.launchers import in_device_space, is_small, threadgroups
from mlx_steelkit.runtime.plan import Plan


def launches(plan: Plan[Attention]) -> Launches:
    """They take a mask that has yet to be broadcast or listed, and give results in Q's order."""
    assert plan.tile is not None and plan.chip is not None
    problem, sources = plan.problem, kernels(variant_of(plan))
    operands, rows = problem.operands(), problem.tokens * problem.heads
    # A block mask's lists are never small.
    shapes = {role: x.shape for role, x in operands.items() if role != "blocks"}
    views = _views(plan, shapes | {"token_splits": (*problem.by_token, 2)})
    if problem.mask:
        views["mask"].insert(0, lambda x: mx.broadcast_to(x, operands["mask"].shape))
    for role in problem.tables():
        views[role].insert(0, mx.contiguous)
    constants = {"settings": _settings(problem.scale, problem.softcap, problem.reach)}

    found, source = [], sources[problem.goal == "queries"]
    tiles, parts = problem.tiles(plan.tile.bm, plan.loop == "decode"), plan.parts
    partials: Shape = (*problem.by_token, problem.heads, parts, problem.value_dim + 4)
    if problem.is_ragged and problem.goal == "result":
        found, source = [ragged.scheduling(plan, sources[0], views)], sources[1]
        constants["tiling"] = ragged.tiling(plan)
        room = ragged.room(plan)
        tiles, parts, partials = room.tiles, 1, (room.slots, problem.heads, problem.value_dim + 4)
    grid = threadgroups(plan.chip, tiles, parts, is_persistent=plan.layer == "hopper")
    results = {role: each.shape for role, each in problem.results().items()}
    if plan.parts > 1:
        spare = math.nan if problem.is_ragged else None
        found.append(Launch(source, grid, {"partials": partials}, views, spare))
        found.append(Launch(sources[-1], threadgroups(plan.chip, rows), results, views))
    else:
        found.append(Launch(source, grid, results, views))

    def arranged(role: str, x: mx.array) -> mx.array:
        if problem.paging:
            return x.squeeze(0).swapaxes(0, 1) if role == "lse" else x.squeeze(0)
        return x if role == "lse" else x.swapaxes(1, 2)

    memoized: dict[str, Step] = {}
    if problem.blocks:
        memoized["blocks"] = functools.partial(lists.listed, layout=lists.Layout.of(plan))
    return Launches(
        operands=list(operands),
        launches=found,
        results=lambda arrays: [arranged(role, arrays[role]) for role in results],
        constants=constants,
        memoized=memoized,
    )


def preprocess(plan: Plan[Attention], run: sim.Run | None = None, poison: bool = False) -> Function:
    """The launch before a plan for dQ. It takes what `gradients.row_stats` does.

    It gives the row stats, and the cotangent as the backward kernels are to read it.
    """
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
    views["d_lse"].insert(0, lambda x: mx.expand_dims(x, 3))
    grid = threadgroups(plan.chip, rows[0] * rows[1] * ceil_div(problem.queries, PREPROCESS_ROWS))
    source, operands = kernels(variant_of(plan))[0], problem.operands()
    roles = ("row_stats", "cotangent")
    outputs = {role: operands[role].shape for role in roles[: len(source.outputs)]}
    data = Launches(
        operands=list(widths),
        launches=[Launch(source, grid, outputs, views)],
        results=lambda arrays: [arrays[role] for role in roles],
    )
    return bind(data, plan, run, poison)


def _views(plan: Plan[Attention], shapes: Mapping[str, Shape]) -> dict[str, list[Step]]:
    return {role: [in_device_space] * is_small(plan, shape) for role, shape in shapes.items()}


@functools.lru_cache(maxsize=256)
def _settings(scale: float, softcap: float, reach: tuple[int, int]) -> mx.array:
    bits = struct.unpack("ii", struct.pack("ff", scale, softcap))
    return lasting(mx.array([*bits, *reach], mx.int32))
