"""Joins an attention wiring, a score function, a mask and a layer's loop into custom kernels."""

import functools
from typing import NamedTuple

from mlx_steelkit.codegen.source import (
    PRODUCER_THREADS,
    Draft,
    KernelSource,
    format_name,
    type_name,
)
from mlx_steelkit.core.operands import ceil_div
from mlx_steelkit.core.quantized import Format
from mlx_steelkit.core.schedule import Layer, Loop, Tile
from mlx_steelkit.families.attention import ragged
from mlx_steelkit.families.attention.flex import source as flex
from mlx_steelkit.families.attention.problem import Attention
from mlx_steelkit.families.attention.tables import hopper
from mlx_steelkit.runtime.launchers import has_one_tile
from mlx_steelkit.runtime.plan import Plan

PREPROCESS_ROWS = 32  # by a threadgroup, as in kernels/attention_preprocess.h

# Each loop's header and type, which takes the wiring's type.
_FORWARD = {
    ("steel", "flash"): ("attn/mainloop.h", "attn::SteelLoop"),
    ("steel", "decode"): ("attn/decode.h", "attn::DecodeLoop"),
    ("nax", "flash"): ("nax/attn/mainloop.h", "nax::AttentionLoop"),
    ("hopper", "flash"): ("hopper/attn/mainloop.h", "hopper::AttentionLoop"),
    ("hopper", "decode"): ("hopper/attn/mainloop.h", "hopper::AttentionLoop"),
}
_BACKWARD = {
    "steel": ("attn/backward.h", "attn::SteelBackwardLoop"),
    "nax": ("nax/attn/backward.h", "nax::BackwardLoop"),
    "hopper": ("hopper/attn/backward.h", "hopper::BackwardLoop"),
}


class Variant(NamedTuple):
    layer: Layer
    loop: Loop
    tile: Tile
    form: Attention
    splits_keys: bool
    one_tile: bool


def variant_of(plan: Plan) -> Variant:
    assert plan.schedule is not None
    layer, loop, tile, parts = plan.schedule
    form = plan.problem.form
    # No launch has more threadgroups than there are rows.
    problem = plan.problem
    rows = (
        problem.batch * problem.heads * max(problem.queries, problem.keys * (form.goal == "keys"))
    )
    tiles = rows if parts > 1 else problem.tiles(min(tile.bm, PREPROCESS_ROWS), loop == "decode")
    if problem.is_ragged and form.goal == "result":
        tiles = max(tiles, ragged.room(plan).tiles)
    one_tile = has_one_tile(plan, tiles, tiles)
    return Variant(layer, loop, tile, form, parts > 1, one_tile)


@functools.lru_cache(maxsize=512)
def kernels(variant: Variant) -> tuple[KernelSource, ...]:
    """In launch order."""
    if variant.form.goal == "queries":
        return (_preprocess(variant), _backward(variant))
    if variant.form.goal == "keys":
        return (_backward(variant),)
    first = [_scheduler(variant)] if variant.form.is_ragged else []
    last = [_combiner(variant)] if variant.splits_keys else []
    return (*first, _forward(variant), *last)


def _draft(variant: Variant, name: str) -> Draft[Variant]:
    results = {role: dtype for role, (_, dtype) in variant.form.results().items()}
    draft = Draft(variant, name, results)
    draft.alias(T=type_name(variant.form.dtype))
    return draft


def _forward(variant: Variant) -> KernelSource:
    form = variant.form
    draft = _draft(
        variant, "attention_{}_{}x{}_{}".format(variant.loop, *variant.tile[:2], form.dim)
    )
    draft.includes.append(f"kernels/attention{'_ragged' * form.is_ragged}.h")
    _declare_scores(draft)
    parts = "int(threadgroups_per_grid.y)" if variant.splits_keys else "1"
    if variant.splits_keys:
        draft.outputs = {"partials": "float32"}
        splits = _splits(draft, parts)
        draft.alias(Destination=f"attn::PartialOutput<{form.value_dim}, Splits>")
        destination = f"{{partials, {splits}}}"
    else:
        destination = _final(draft)
    grouped = str(ragged.is_grouped(form, variant.layer, variant.loop)).lower()
    types = f"Operands, Shape, Score, Mask, Destination, {grouped}"
    if form.is_ragged:
        kind, source = _source_of_keys(draft)
        draft.inputs["work_list"] = "int32"
        draft.alias(Wiring=f"attn::RaggedAttention<{types}, {kind}>")
        rest = f"{source}, work_list"
    else:
        draft.alias(Wiring=f"attn::Attention<{types}>")
        rest = parts
    draft.body.append(
        f"const config::Wiring wiring = {{in, score, visible, {destination}, {rest}}};"
    )
    if draft.is_cuda and hopper.keeps_packed(variant.tile):
        return _finish_packed(draft)
    return _finish(draft, *_FORWARD[variant.layer, variant.loop])


def _finish_packed(draft: Draft[Variant]) -> KernelSource:
    form = draft.variant.form
    assert form.key_format and form.value_format
    formats = f"{format_name(form.key_format)}, {format_name(form.value_format)}"
    draft.includes.append("hopper/attn/decode.h")
    draft.alias(Loop=f"hopper::PackedDecodeLoop<Wiring, {formats}>")
    draft.body.append("config::Loop::run(wiring, storage, worker);")
    return draft.finish(32 * draft.variant.tile.wn + PRODUCER_THREADS, is_persistent=True)


def _source_of_keys(draft: Draft[Variant]) -> tuple[str, str]:
    if not (paging := draft.variant.form.paging):
        return "attn::PaddedKeys", "{}"
    draft.take("block_tables")
    return f"attn::PagedKeys<{paging.size}>", "{block_tables, block_tables_shape[1], k_shape[0]}"


def _splits(draft: Draft[Variant], count: str) -> str:
    """Names the type `Splits`, and returns what initialises one. `count` is for even ones."""
    if not draft.variant.form.is_ragged:
        draft.alias(Splits="attn::EvenSplits")
        return f"{{{count}}}"
    draft.includes.append("attn/work_list.h")
    draft.inputs["token_splits"] = "int32"
    draft.alias(Splits="attn::ListedSplits")
    return "{token_splits}"


def _scheduler(variant: Variant) -> KernelSource:
    form = variant.form
    outputs = {"work_list": "int32", "token_splits": "int32"}
    draft = Draft(variant._replace(one_tile=False), "attention_schedule", outputs)
    draft.includes.append("kernels/attention_schedule.h")
    draft.inputs = dict.fromkeys([*form.tables(), "tiling"], "int32")
    kind = "attn::PaddedBatch"
    batch = "{key_ranges, tiling_shape[1]}, key_ranges_shape[0], tiling_shape[0]"
    if form.paging:
        kind = f"attn::PagedBatch<{form.paging.size}, {str(form.paging.has_starts).lower()}>"
        batch = (
            f"block_tables, lengths, {'query_starts' if form.paging.has_starts else 'nullptr'},\n"
            "     block_tables_shape[0], block_tables_shape[1], tiling_shape[0], tiling_shape[1]"
        )
    draft.alias(Loop=f"attn::Scheduler<{kind}>")
    draft.body += [
        f"const config::Loop scheduler = {{\n    {{{batch}}},",
        "    steelkit::attn::Tiling::of(tiling)};",
        "scheduler.run(work_list, token_splits, worker);",
    ]
    return draft.finish(32)


def _backward(variant: Variant) -> KernelSource:
    form = variant.form
    draft = _draft(
        variant, "attention_of_{}_{}x{}_{}".format(form.goal, *variant.tile[:2], form.dim)
    )
    draft.includes.append("kernels/attention_backward.h")
    _declare_scores(draft)
    draft.take("row_stats")
    for_keys = str(form.goal == "keys").lower()
    draft.alias(Wiring=f"attn::Backward<Operands, Shape, Score, Mask, {for_keys}>")
    draft.body += [
        "const config::Wiring wiring = {",
        f"    in, {_heads(draft, 'cotangent', 'queries', form.value_dim)},",
        f"    row_stats, score, visible, {{{', '.join(draft.outputs)}}}}};",
    ]
    return _finish(draft, *_BACKWARD[variant.layer])


def _preprocess(variant: Variant) -> KernelSource:
    dtype, dim = variant.form.dtype, variant.form.value_dim
    draft = _draft(variant, f"attention_preprocess_{dim}")
    widths = {"result": dim, "cotangent": dim, "lse": 2, "d_lse": 1}
    draft.inputs = dict(zip(widths, (dtype, dtype, "float32", "float32"), strict=True))
    # TMA cannot load a cotangent that is broadcast or transposed, and copying its tiles is slow.
    packed = ["packed"] if draft.is_cuda else []
    draft.outputs = {"row_stats": "float32"} | dict.fromkeys(packed, dtype)
    draft.includes.append("kernels/attention_preprocess.h")
    draft.alias(Loop=f"attn::BackwardPreprocess<T, {dim}, {str(draft.is_cuda).lower()}>")
    arrays = (
        f"steelkit::attn::heads_of({role}, &{role}_strides[0], sizes.queries, {width})"
        for role, width in widths.items()
    )
    members = ",\n    ".join(["sizes", *arrays, *packed])
    draft.body += [
        "const auto sizes = steelkit::attn::Sizes::of(&result_shape[0], &result_shape[0]);",
        f"const config::Loop preprocess = {{\n    {members}}};",
        "preprocess.run(row_stats, worker);",
    ]
    return draft.finish(8 * PREPROCESS_ROWS)


def _combiner(variant: Variant) -> KernelSource:
    draft = _draft(variant, f"attention_combine_{variant.form.value_dim}")
    draft.inputs["partials"] = "float32"
    draft.includes.append("kernels/attention_combine.h")
    draft.alias(Loop=f"attn::Combiner<{variant.form.value_dim}>")
    by_token, heads = "partials", "partials_shape[2]"
    if variant.form.is_ragged:
        by_token, heads = "token_splits", "partials_shape[1]"
    sizes = f"{by_token}_shape[0], {heads}, {heads}, {by_token}_shape[1], 0"
    draft.body += [
        f"const config::Destination out = {_final(draft)};",
        f"const steelkit::attn::Sizes sizes = {{\n    {sizes}}};",
        f"const config::Splits splits = {_splits(draft, 'partials_shape[3]')};",
        "config::Loop::run(partials, sizes, splits, out, worker);",
    ]
    return draft.finish(32 * ceil_div(variant.form.value_dim, 32))


def _finish(draft: Draft[Variant], header: str, loop: str) -> KernelSource:
    draft.includes.append(header)
    threads = 32 * draft.variant.tile.wm * draft.variant.tile.wn
    if not draft.is_cuda:
        draft.alias(Loop=f"{loop}<Wiring>")
        draft.body.append("config::Loop::run(wiring, storage, worker);")
        return draft.finish(threads)
    producer_warps = hopper.producer_warps(draft.variant.form, draft.variant.tile)
    draft.alias(Loop=f"{loop}<Wiring, {producer_warps}>")
    draft.reserve_maps(5)
    draft.body.append("config::Loop::run(wiring, storage, worker, maps);")
    return draft.finish(threads + 64 * producer_warps, is_persistent=True)


def _heads(draft: Draft[Variant], role: str, length: str, dim: int | str) -> str:
    draft.take(role)
    kind = "heads" if not draft.variant.form.paging else "tokens" if role == "q" else "pages"
    return f"steelkit::attn::{kind}_of({role}, &{role}_strides[0], sizes.{length}, {dim})"


def _stored(draft: Draft[Variant], role: str, dim: int, format: Format | None) -> tuple[str, str]:
    """K's or V's type, and its value."""
    if format is None:
        return "attn::Heads<T>", _heads(draft, role, "keys", dim)
    draft.includes.append("quant/tensor.h")
    _, bits, group = format
    parts = [_heads(draft, role, "keys", dim * bits // 32)]
    for part in ("scales", "biases" if format.is_affine else "scales"):
        parts.append(_heads(draft, f"{role}_{part}", "keys", dim // group))
    return f"QuantizedTensor<{format_name(format)}, 2, true>", "{" + ",\n     ".join(parts) + "}"


def _declare_scores(draft: Draft[Variant]) -> None:
    """Declares `in`, `score` and `visible`."""
    form = draft.variant.form
    values = ["sizes", _heads(draft, "q", "queries", form.dim)]
    keys, k = _stored(draft, "k", form.dim, form.key_format)
    stored_values, v = _stored(draft, "v", form.value_dim, form.value_format)
    values += [k, v]
    if form.extra_dim:
        values.append(_heads(draft, "q_extra", "queries", form.extra_dim))
        values.append(_heads(draft, "k_extra", "keys", form.extra_dim))
    (score_kind, score), (mask_kind, mask) = _score(draft, form), _mask(draft, form)
    dims = f"{form.dim}, {form.value_dim}, {form.extra_dim}"
    draft.alias(
        Shape="TileShape<{}, {}, {}, {}, {}>".format(*draft.variant.tile),
        Operands=f"attn::Operands<T, {dims}, {keys}, {stored_values}>",
        Score=score_kind,
        Mask=mask_kind,
    )
    # The bits of the scale and of the softcap, then the band's reach behind and ahead.
    draft.take_constant("settings", "int32")
    of = "of_pages" if form.paging else "of"
    draft.body += [
        f"const auto sizes = steelkit::attn::Sizes::{of}(&q_shape[0], &k_shape[0]);",
        "const config::Operands in = {\n    " + ",\n    ".join(values) + "};",
        "const float scale = steelkit::attn::float_of(settings[0]);",
        f"const config::Score score = {score};",
        f"const config::Mask visible = {mask};",
    ]


def _score(draft: Draft[Variant], form: Attention) -> tuple[str, str]:
    if form.score_mod:
        kinds, members = flex.declare(draft, "score", form.score_mod)
        return f"attn::ScoreTraced<{kinds}>", f"{{\n    {members}, scale}}"
    kind, value = "attn::ScoreScaled" if form.scale > 0 else "attn::ScoreMultiplied", "{scale}"
    if form.softcap:
        kind = "attn::ScoreCapped"
        value = f"steelkit::{kind}::of(scale, steelkit::attn::float_of(settings[1]))"
    if form.mask not in (None, "bool"):
        bias = _heads(draft, "mask", "queries", "sizes.keys")
        return f"attn::ScoreBiased<{kind}, T>", f"{{{value}, {bias}}}"
    return kind, value


def _mask(draft: Draft[Variant], form: Attention) -> tuple[str, str]:
    band = "steelkit::attn::BandMask::of(sizes, settings[2], settings[3])"
    if form.mask_mod:
        kinds, members = flex.declare(draft, "test", form.mask_mod)
        test = f"attn::MaskTraced<{kinds}>"
        if not form.blocks:
            return f"attn::BandAnd<{test}>", f"{{\n    {band},\n    {{{members}}}}}"
        draft.includes.append("attn/block_mask.h")
        draft.inputs["blocks"] = "int32"  # by then, their lists
        height, width = (max(size, form.blocks.size) for size in draft.variant.tile[:2])
        value = f"config::Mask::of(\n    {{{members}}},\n    blocks, &blocks_shape[0])"
        return f"attn::BlockMask<{test}, {height}, {width}>", value
    kind, marks = "attn::AllKeys", "{}"
    if form.mask == "bool":
        kind, marks = "attn::BoolMask", f"{{{_heads(draft, 'mask', 'queries', 'sizes.keys')}}}"
    if form.is_ragged and form.goal == "result":  # the work list has the band
        return kind, marks
    if form.ranged:
        draft.take("key_ranges")
        ranges = "{key_ranges, sizes.keys}"
        return f"attn::RangedMask<{kind}>", f"{{\n    {ranges},\n    {band},\n    {marks}}}"
    if form.mask != "bool":
        return "attn::BandMask", band
    return f"attn::BandAnd<{kind}>", f"{{\n    {band},\n    {marks}}}"


def _final(draft: Draft[Variant]) -> str:
    """Names the type `Destination`, and returns what initialises one."""
    form = draft.variant.form
    kind, sinks = "attn::NoSinks", "{}"
    if form.sinks:
        draft.includes.append("core/operands.h")
        kind, sinks = f"PerColumn<{draft.take('sinks')}>", "{sinks, sinks_strides[0]}"
    has_lse = str(form.has_lse).lower()
    draft.alias(Destination=f"attn::FinalOutput<T, {form.value_dim}, {kind}, {has_lse}>")
    return f"{{result, {sinks}{', lse' * form.has_lse}}}"
