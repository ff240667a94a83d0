"""Typical attention problems. The commands plan, check and time these."""

import math
from dataclasses import replace

import mlx.core as mx

from mlx_steelkit.core.chips import Chip
from mlx_steelkit.core.layers import why_no_layer
from mlx_steelkit.core.operands import Shape
from mlx_steelkit.core.quantized import Format
from mlx_steelkit.families.attention.flex import functions
from mlx_steelkit.families.attention.flex.functions import MaskTrace, ScoreTrace
from mlx_steelkit.families.attention.planner import LAYERS
from mlx_steelkit.families.attention.problem import Attention, Blocks
from mlx_steelkit.families.attention.tables import hopper
from mlx_steelkit.runtime.plan import Plan


def every_tile(chip: Chip) -> list[Plan]:
    """Each kind of tile on each of the chip's layers, then traced functions and ragged batches."""
    plans, more = [], [*_flex(), *_ragged()]
    for name, layer in LAYERS.items():
        if why_no_layer(name, chip) is None:
            found = [
                *layer.examples(chip),
                *((x, own[0]) for x in more if (own := layer.choose(x, chip))),
            ]
            plans += [Plan(problem, chip, schedule, "an example") for problem, schedule in found]
    return plans


def checklist(chip: Chip) -> list[Plan]:
    """One for each layer and kernel, each loop for a quantized cache, traced code and ranges."""
    kinds: dict[tuple[object, ...], Plan] = {}
    for plan in every_tile(chip):
        problem = plan.problem
        kind = (
            "traced" if problem.score_mod else "quantized" if problem.is_quantized else plan.kernel
        )
        if plan.layer == "hopper" and plan.tile and hopper.keeps_packed(plan.tile):
            kind = "packed"
        kinds.setdefault((plan.layer, "ranged" if problem.ranged else kind), plan)
    return list(kinds.values())


def _flex() -> list[Attention]:
    """ALiBi on packed documents."""
    offset = mx.array([0])
    score = functions.bind("example", ScoreTrace, _alibi, [mx.ones(2)], offset)
    test = functions.bind("example", MaskTrace, _documents, [mx.arange(200)], offset)
    forward = Attention("flex_attention", 1, 2, 1, 200, 200, 128, 128, "bfloat16", 0.125)
    forward = replace(
        forward, score_mod=score.function, mask_mod=test.function, blocks=Blocks(1, 1, 128)
    )
    sloped = replace(score, traced=score.traced.with_slope).function
    return [forward, *(replace(forward, goal=x, score_mod=sloped) for x in ("queries", "keys"))]


def _ragged() -> list[Attention]:
    prompts = Attention("scaled_dot_product_attention", 2, 2, 1, 75, 150, 64, 64, "bfloat16", 0.125)
    decoding, four_bits = replace(prompts, heads=4, queries=1, keys=1100), Format("affine", 4, 64)
    return [
        *(replace(prompts, ranged=True, goal=goal) for goal in ("result", "queries", "keys")),
        prompts.in_pages(16),
        decoding.in_pages(16),
        replace(decoding, key_format=four_bits, value_format=four_bits).in_pages(48),
    ]


def _alibi(
    score: mx.array, b: mx.array, h: mx.array, q_idx: mx.array, kv_idx: mx.array, slopes: mx.array
) -> mx.array:
    return score + slopes[h] * (kv_idx - q_idx)


def _documents(
    b: mx.array, h: mx.array, q_idx: mx.array, kv_idx: mx.array, ids: mx.array
) -> mx.array:
    return (q_idx >= kv_idx) & (ids[q_idx] == ids[kv_idx])


def example(
    sizes: Shape,
    dtype: str,
    format: Format | None,
    heads: int = 32,
    kv_heads: int | None = None,
    causal: bool = False,
    window: int = 0,
    softcap: float = 0.0,
    key_ranges: bool = False,
    page_size: int = 0,
) -> Attention:
    batch, queries, keys, dim = (1, *sizes)[-4:]
    kv_heads = kv_heads or heads // math.gcd(heads, 4)
    if heads % kv_heads:
        raise ValueError(f"{heads} heads are not a multiple of --kv-heads {kv_heads}")
    if format and dim % format.group:
        raise ValueError(f"in {format}, the dim must be a multiple of {format.group}, not {dim}")
    if key_ranges and page_size:
        raise ValueError("give --key-ranges or --page-size, not both")
    problem = Attention(
        *("scaled_dot_product_attention", batch, heads, kv_heads, queries, keys, dim, dim, dtype),
        scale=dim**-0.5,
        key_format=format,
        value_format=format,
        causal=causal,
        window=window,
        softcap=softcap,
        ranged=key_ranges,
    )
    return problem.in_pages(page_size) if page_size else problem
