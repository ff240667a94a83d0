"""A product whose rows become the two terms of a cross-entropy: (log-sum-exp, target's value)."""

from collections.abc import Callable, Mapping

import mlx.core as mx

from mlx_steelkit.core.operands import Shape, ceil_div
from mlx_steelkit.core.schedule import Layer, Tile
from mlx_steelkit.families.gemm.problem import Gemm
from mlx_steelkit.runtime.plan import Plan

# Those in which one simdgroup ends up with whole sums for a run of columns.
LOOPS = {
    ("steel", "staged"),
    ("nax", "fragments"),
    ("nax", "decoded"),
    ("hopper", "tma"),
    ("hopper", "cp_async"),
}


def is_tile_wide(problem: Gemm, layer: Layer) -> bool:
    """Whether it takes hopper/cross_entropy.h."""
    return layer == "hopper" and not (problem.format or problem.inputs)


def part_width(problem: Gemm, layer: Layer, tile: Tile) -> int:
    """The columns that become one value: `RowPart::kWidth`, or else the tile's."""
    width = tile.bn // tile.wn
    return min(width, 64) if layer == "hopper" and not is_tile_wide(problem, layer) else width


def outputs(plan: Plan[Gemm]) -> dict[str, Shape]:
    assert plan.tile is not None
    problem = plan.problem
    parts = ceil_div(problem.n, part_width(problem, plan.layer, plan.tile))
    return {"result": (problem.m, parts), "picked": (problem.m,)}


def merged(arrays: Mapping[str, mx.array]) -> mx.array:
    """From the kernel's outputs."""
    return mx.stack([mx.logsumexp(arrays["result"], axis=-1), arrays["picked"]], axis=-1)


def terms(logits: mx.array, targets: mx.array) -> mx.array:
    """From stored logits. Targets are clamped, as a kernel's are."""
    places = mx.stop_gradient(mx.clip(targets, 0, logits.shape[-1] - 1))[..., None]
    picked = mx.take_along_axis(logits, places, axis=-1)
    return mx.concatenate([mx.logsumexp(logits, axis=-1, keepdims=True), picked], axis=-1)


def losses(logits: mx.array, targets: mx.array) -> mx.array:
    if not logits.size:  # which mx.logsumexp refuses
        return logits.sum(-1)
    both = terms(logits, targets)
    return both[..., 0] - both[..., 1]


def after(logits: Callable[..., mx.array], problem: Gemm) -> Callable[..., mx.array]:
    """Takes the problem's operands, and gives `logits` all but the targets."""
    at = list(problem.operands()).index("targets")
    return lambda *arrays: terms(logits(*arrays[:at], *arrays[at + 1 :]), arrays[at])
