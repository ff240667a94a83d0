"""Joins a wiring, a main loop and an epilogue into the header and body of a custom kernel."""

import functools
from typing import Any

from mlx_steelkit.codegen.source import PRODUCER_THREADS, Draft, KernelSource
from mlx_steelkit.core.schedule import Layer, Loop
from mlx_steelkit.families.gemm.problem import Gemm
from mlx_steelkit.families.gemm.source.epilogues import declare_epilogue
from mlx_steelkit.families.gemm.source.prologues import declare_prologue
from mlx_steelkit.families.gemm.source.variant import Variant
from mlx_steelkit.families.gemm.source.wirings import declare_product, declare_wiring

_FRAGMENTS = "gemm/fragment_loop.h", "FragmentLoop<T, Shape, Whole>"
_GEMV = "gemm/gemv.h", "GemvLoop<T, Shape, Expected>"
_ARGUMENTS = "T, Shape, Expected, Whole"
# Each main loop's header and type.
_LOOPS: dict[tuple[Layer, Loop], tuple[str, str]] = {
    ("steel", "gemv"): _GEMV,
    ("steel", "fragments"): _FRAGMENTS,
    ("steel", "staged"): ("gemm/mainloop.h", f"SteelLoop<{_ARGUMENTS}>"),
    ("nax", "fragments"): ("nax/fragment_loop.h", f"nax::FragmentLoop<{_ARGUMENTS}>"),
    ("nax", "thin"): ("nax/thin_loop.h", f"nax::ThinLoop<{_ARGUMENTS}>"),
    ("nax", "whole_tile"): ("nax/tile_loop.h", f"nax::TileLoop<{_ARGUMENTS}>"),
    ("hopper", "gemv"): _GEMV,
    ("hopper", "fragments"): (
        "hopper/fragment_loop.h",
        "hopper::FragmentLoop<T, Shape, hopper::DenseRuns<T>>",
    ),
    ("hopper", "tma"): ("hopper/mainloop.h", "hopper::PipelinedLoop<T, Shape, Expected, true>"),
    ("hopper", "unaligned"): (
        "hopper/mainloop.h",
        "hopper::PipelinedLoop<T, Shape, Expected, true, true>",
    ),
    ("hopper", "cp_async"): (
        "hopper/mainloop.h",
        "hopper::PipelinedLoop<T, Shape, Expected, false>",
    ),
}
_QUANTIZED_LOOPS: dict[tuple[Layer, Loop], tuple[str, str]] = {
    ("steel", "gemv"): ("quant/gemv.h", "QuantizedGemvLoop<T, Shape, Format>"),
    ("steel", "fragments"): _FRAGMENTS,
    ("steel", "staged"): ("quant/mainloop.h", f"QuantizedSteelLoop<{_ARGUMENTS}, Format>"),
    ("nax", "decoded"): ("nax/decoding_loop.h", f"nax::DecodingLoop<{_ARGUMENTS}, Format>"),
    ("nax", "block_scaled"): (
        "nax/block_scaled_loop.h",
        f"nax::BlockScaledLoop<{_ARGUMENTS}, Format>",
    ),
    ("hopper", "gemv"): ("hopper/quant/gemv.h", "hopper::QuantizedGemvLoop<T, Shape, Format>"),
    ("hopper", "streaming"): (
        "hopper/quant/streaming_loop.h",
        "hopper::StreamingLoop<T, Shape, Format>",
    ),
    ("hopper", "tma"): (
        "hopper/quant/mainloop.h",
        "hopper::DecodingLoop<T, Shape, Expected, true, Format>",
    ),
    ("hopper", "cp_async"): (
        "hopper/quant/mainloop.h",
        "hopper::DecodingLoop<T, Shape, Expected, false, Format>",
    ),
}
_STAGED_GEMV = "quant/staged_gemv.h", "StagedGemvLoop<T, Shape, Format>"
_SPARED_FOR_L1 = 32 * 1024  # as in hopper/stages.h

REDUCER_THREADS = _TABLE_THREADS = 256


@functools.lru_cache(maxsize=512)
def kernels(variant: Variant) -> tuple[KernelSource, ...]:
    """In launch order: the product, after sorted gather's table or before split-K's reducer."""
    form = variant.form
    if form.sorting:
        return _tile_table(variant), _product(variant)
    if not variant.ways:
        return (_product(variant),)
    # The reducer applies all that follows the product.
    bare = Gemm(
        "", 0, 0, 0, form.dtype, weight=form.weight, out_dtype="float32", format=form.format
    )
    return _product(variant._replace(form=bare, rank=0, ways=1)), _reducer(variant)


@functools.lru_cache(maxsize=512)
def _product(variant: Variant) -> KernelSource:
    form, tile = variant.form, variant.tile
    kind = form.wiring_name or ("split_k" if variant.ways else "fused")
    name = "{}{}_{}_{}x{}x{}".format("gated_" * form.gated, kind, variant.loop, *tile[:3])
    name += f"_{form.format}" if form.format else ""
    name += "_loss" * form.reduces
    name += "_norm" * bool(form.norm)
    draft = Draft(variant, name, {"result": form.result_dtype})
    draft.outputs |= {"picked": "float32"} if form.reduces else {}
    if variant.loop in ("tma", "unaligned"):
        draft.reserve_maps(2 + form.gated)

    declare_product(draft)
    declare_loop(draft, variant)
    # The wiring comes before the epilogue is declared, so that its buffers are counted.
    wiring = declare_wiring(draft, form.result_dtype)
    draft.body.append(f"config::Wiring wiring = {wiring};")
    by_row = declare_epilogue(draft, "product.batch", "product.M()", "product.N()")
    if form.wiring is None:
        stack = " && ".join(f"{operand}.stacks(product.batch)" for operand in by_row)
        draft.body.append(f"wiring.product.stack_rows({stack or 'true'});")
    rest = ", maps" if "maps" in draft.outputs else ", prologue" * bool(form.norm)
    draft.body.append(f"config::Loop::run(wiring, epilogue, storage, worker{rest});")
    return finished(draft, variant)


def finished(draft: Draft[Any], variant: Variant) -> KernelSource:
    """With the threads that the loop needs, and on CUDA a bound on their registers."""
    form, tile = variant.form, variant.tile
    threads = 32 * tile.wm * tile.wn
    if variant.is_persistent:
        spared = _SPARED_FOR_L1 if variant.loop == "unaligned" else 0
        return draft.finish(threads + PRODUCER_THREADS, is_persistent=True, spared_bytes=spared)
    if variant.loop == "streaming":
        return draft.finish(threads + PRODUCER_THREADS, is_persistent=True)
    if draft.is_cuda and (form.format or variant.loop == "fragments"):
        # Left alone, the compiler spends the registers that more warps could hide latency with.
        warps = _warps(variant, keeps_more=bool(form.norm) or len(draft.outputs) > 1)
        return draft.finish(threads, resident=max(1, warps // tile.wn))
    if draft.is_cuda and variant.loop == "gemv" and tile.bn < tile.bm:
        return draft.finish(threads, resident=2)  # left alone, it spills to fit more
    return draft.finish(threads)


def _warps(variant: Variant, keeps_more: bool) -> int:
    """Of Hopper's loop for a few rows, in a multiprocessor. A norm or several weights keep more."""
    form, (bm, bn, bk, _, wn) = variant.form, variant.tile
    if bm > 8:
        return 12 if keeps_more and not form.gated and bm * bn <= 512 else 8
    if bn == 8:  # gated, with as many lines in all as a plain product
        return 20
    if not keeps_more:
        return 28 if bn == 16 and wn <= 4 and not form.gated else 16
    holds_one_run = bool(form.format) and bn <= 16 and (bm == 2 or bk == 128)  # of each line
    return 16 if holds_one_run else 12


def declare_loop(draft: Draft[Any], variant: Variant) -> None:
    """Names the type `Loop`, and declares the `prologue` that it takes, if any."""
    form = variant.form
    header, loop = (_QUANTIZED_LOOPS if form.format else _LOOPS)[variant.layer, variant.loop]
    if _stages_row(variant):
        header, loop = _STAGED_GEMV
    layouts = ("RowMajor", "RowMajor") if form.format else ("Any", "Any")
    layouts = ("RowMajor", "ColumnMajor") if form.weight else layouts
    draft.includes.append(header)
    if form.norm:
        declare_prologue(draft, form.norm)
        loop = loop.removesuffix(">") + ", Prologue>"
    draft.alias(
        Shape="TileShape<{}, {}, {}, {}, {}, {}>".format(*variant.tile, 1 + form.gated),
        Expected="Layouts<Layout::{}, Layout::{}>".format(*layouts),
        Whole="Aligned<{}, {}, {}>".format(*variant.whole).lower().capitalize(),
        Loop=loop,
    )


def _stages_row(variant: Variant) -> bool:
    """Four or eight simdgroups repay the barriers that sharing one row's norm takes."""
    form, tile = variant.form, variant.tile
    is_gemv = (variant.layer, variant.loop) == ("steel", "gemv")
    return (
        is_gemv and bool(form.format and form.norm) and tile.bm == 1 and tile.wm * tile.wn in (4, 8)
    )


def _reducer(variant: Variant) -> KernelSource:
    draft = Draft(variant, "reduce", {"result": variant.form.result_dtype}, {"partials": "float32"})
    draft.includes.append("kernels/reduce.h")
    draft.alias(Loop=f"Reducer<{REDUCER_THREADS}, {variant.ways}>")
    draft.body.append("const steelkit::Extents shape = {&partials_shape[0], partials_ndim};")
    batch = f"steelkit::Batch<{variant.axes}>::of(shape)"
    declare_epilogue(draft, batch, "shape.from_last(1, 1)", "shape.from_last(0, 1)")
    draft.body.append(
        f"config::Loop::run<{variant.axes}>(partials, shape, result, epilogue, storage, worker);"
    )
    return draft.finish(REDUCER_THREADS)


def _tile_table(variant: Variant) -> KernelSource:
    """It takes B only for its shape."""
    draft = Draft(variant, "tile_table", {"table": "int32"})
    draft.includes.append("kernels/tile_table.h")
    draft.alias(
        Indices=f"PerColumn<{draft.take('rhs')}>",
        Loop=f"TileTable<{_TABLE_THREADS}, {variant.tile.bm}>",
    )
    draft.take("b")
    draft.body += [
        f"const int experts = steelkit::Batch<{variant.axes}>::of({{&b_shape[0], b_ndim}}).count;",
        "const config::Indices indices = {rhs, rhs_strides[0]};",
        "config::Loop::run(indices, rhs_shape[0], experts, table, storage, worker);",
    ]
    return draft.finish(_TABLE_THREADS)
