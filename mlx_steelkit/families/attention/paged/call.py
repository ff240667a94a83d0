"""The problem that a call of `paged_attention` poses."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NoReturn

import mlx.core as mx

from mlx_steelkit.core.dtypes import dtype_name
from mlx_steelkit.core.operands import Shape, ceil_div
from mlx_steelkit.core.quantized import mismatch
from mlx_steelkit.families.attention.problem import Attention, Paging

if TYPE_CHECKING:
    from mlx_steelkit.families.attention.call import Call


def describe(
    call: "Call",
    shapes: Mapping[str, Shape],
    dtypes: Mapping[str, mx.Dtype],
    refuse: Callable[[str], NoReturn],
) -> Attention:
    if len(shapes["q"]) != 3:
        refuse("q must have three axes: tokens, heads and dim")
    if not mx.issubdtype(dtype := dtypes["q"], mx.floating):
        refuse(f"q must be floating-point, not {dtype_name(dtype)}")
    dims = {}
    for role, format in (("k", call.key_format), ("v", call.value_format)):
        if len(shapes[role]) != 4:
            refuse(f"{{{role}}} must have four axes: pages, page size, heads and dim")
        if format and (wrong := mismatch(role, format, shapes, dtypes)):
            refuse(wrong)
        dims[role] = shapes[role][3] * 32 // format.bits if format else shapes[role][3]
        floats = [f"{role}_scales", f"{role}_biases"] * format.is_affine if format else [role]
        for each in floats:
            if dtypes[each] != dtype:
                refuse(
                    f"{{{each}}} is {dtype_name(dtypes[each])} and q is {dtype_name(dtype)}: "
                    "convert q, since converting the pages would copy all of them"
                )
    (tokens, heads, dim), (pages, size, kv_heads, _) = shapes["q"], shapes["k"]
    if shapes["v"][:3] != (pages, size, kv_heads):
        refuse("{k} and {v} must have the same pages, page size and heads")
    if not size:
        refuse("a page must hold at least one key")
    if dims["k"] != dim:
        refuse(f"q and {{k}} must have one head dim, not {dim} and {dims['k']}")
    if not kv_heads or heads % kv_heads:
        refuse("q's heads must be a multiple of those of {k}")

    if len(shapes["block_tables"]) != 2:
        refuse("block_tables must have two axes: sequences and pages")
    batch, most_pages = shapes["block_tables"]
    if shapes["lengths"] != (batch,):
        refuse(f"lengths must have one entry for each row of block_tables, in shape ({batch},)")
    has_starts = "query_starts" in shapes
    if has_starts and shapes["query_starts"] != (batch + 1,):
        refuse(f"query_starts must have one more entry than lengths, in shape ({batch + 1},)")
    if not has_starts and tokens != batch:
        refuse(f"without query_starts, q must have one row for each of the {batch} sequences")

    sizes = (batch, heads, kv_heads, ceil_div(tokens, max(batch, 1)), most_pages * size)
    return Attention(
        *(call.op, *sizes, dim, dims["v"], dtype_name(dtype), call.scale),
        key_format=call.key_format,
        value_format=call.value_format,
        causal=True,
        window=call.window,
        softcap=call.softcap,
        sinks="sinks" in shapes,
        has_lse=call.return_lse,
        paging=Paging(size, pages, tokens, has_starts),
    )
