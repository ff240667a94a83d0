"""The lines that build a kernel's `product`, and its `wiring` around that."""

from typing import Any

from mlx_steelkit.codegen.source import Draft, format_name, type_name
from mlx_steelkit.families.gemm.problem import Gathering, Gemm, Masking, Segmenting
from mlx_steelkit.families.gemm.source.variant import Variant


def declare_operands(draft: Draft[Any], form: Gemm, axes: int) -> None:
    """Names the type `Operands`, and those that it is made of."""
    draft.alias(T=type_name(form.dtype), Matrices=f"Tensor<T, {axes}>")
    right = "Matrices"
    if form.format:
        right = "Weights"
        draft.includes.append("quant/tensor.h")
        draft.alias(
            Format=format_name(form.format),
            Weights=f"QuantizedTensor<Format, {axes}, {str(form.weight).lower()}>",
        )
    draft.alias(Operands=f"Product<T, {axes}, {len(form.sides)}, {right}>")


def declare_product(draft: Draft[Variant]) -> None:
    form, axes = draft.variant.form, draft.variant.axes
    sides = [side for side, _ in form.sides]
    for role in ("a", *sides):
        draft.take(role)
    declare_operands(draft, form, axes)
    # A has the result's batch axes, unless it is itself picked or cut.
    shaped = next((role for role in ("lhs", "segments") if role in form.operands()), None)
    batch = f"{{&{shaped}_shape[0], {draft.variant.rank}}}" if shaped else "a_extents"
    bs = [_right(draft, side) for side in sides]
    draft.body += [
        "const steelkit::Extents a_extents = {&a_shape[0], a_ndim};",
        "const steelkit::Extents b_extents = {&b_shape[0], b_ndim};",
        "config::Operands product = {",
        f"    steelkit::Batch<{axes}>::of({batch}),",
        "    config::Matrices::of(a, a_extents, {&a_strides[0], a_ndim}),",
        "    {" + ",\n     ".join(bs) + "}};",
    ]


def _right(draft: Draft[Variant], side: str) -> str:
    form = draft.variant.form
    stored = f"{side}, b_extents, {{&{side}_strides[0], b_ndim}}"
    if form.format is None:
        return f"config::Matrices::{'of<true>' if form.weight else 'of'}({stored})"
    for part in ("scales", "biases" if form.format.is_affine else "scales"):
        role = f"{side}_{part}"
        draft.take(role)
        stored += f",\n         {role}, {{&{role}_strides[0], b_ndim}}"
    return f"config::Weights::of({stored})"


def declare_wiring(draft: Draft[Variant], result: str) -> str:
    """Names the type `Wiring`, and returns what initialises one. `result` is a dtype."""
    variant = draft.variant
    band = 16 if draft.is_cuda else 4
    common = f"Operands, {type_name(result)}, Shape, {band}"
    parts: list[str] = []

    def tensor(role: str) -> str:
        kind = f"Tensor<{draft.take(role)}, {variant.axes}>"
        name = role.title().replace("_", "")
        draft.alias(**{name: kind})
        return f"config::{name}::of({role}, {draft.variant.strides(role)}, product.batch, 0, 0)"

    def batch_of(operand: str) -> str:
        return f"steelkit::Batch<{variant.axes}>::of({operand}_extents)"

    wiring = variant.form.wiring
    if isinstance(wiring, Masking):
        kinds = []
        for role in ("mask_out", "mask_lhs", "mask_rhs"):
            given = role in variant.form.operands()
            kinds.append(f"BlockMask<{draft.take(role)}, {variant.axes}>" if given else "NoMask")
            parts.append(f"{{{tensor(role)}}}" if given else "{}")
        header, kind = "masked", f"Masked<{common}, {wiring.block}, {', '.join(kinds)}>"
    elif isinstance(wiring, Gathering) and wiring.sorted:
        draft.inputs["table"] = "int32"
        draft.includes.append("kernels/sorted_gather.h")
        draft.alias(Wiring=f"SortedGather<{common}>")
        return f"config::Wiring::of(\n    product, result, {batch_of('b')}, table)"
    elif isinstance(wiring, Gathering):
        kinds = []
        for role, operand in (("lhs", "a"), ("rhs", "b")):
            given = role in variant.form.operands()
            kinds.append(f"Indexed<{draft.take(role)}, {variant.axes}>" if given else "InOrder")
            parts.append(f"{{{tensor(role)},\n     {batch_of(operand)}}}" if given else "{}")
        header, kind = "gather", f"Gather<{common}, {', '.join(kinds)}>"
    elif isinstance(wiring, Segmenting):
        parts.append(tensor("segments"))
        header, kind = "segmented", f"Segmented<{common}, Segments>"
    elif variant.ways:
        # The grid's y axis counts the parts, so that no parameter array is needed.
        parts.append("int(threadgroups_per_grid.y)")
        header, kind = "split_k", f"SplitK<Operands, Shape, {band}>"
    else:
        header, kind = "fused", f"Fused<{common}>"
    draft.includes.append(f"kernels/{header}.h")
    draft.alias(Wiring=kind)
    return "{" + ",\n    ".join(["product, result", *parts]) + "}"
