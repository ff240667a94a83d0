"""The lines that build a kernel's `epilogue`: scales and addends, then a traced function."""

from mlx_steelkit.codegen.expressions import expression, held_as
from mlx_steelkit.codegen.source import Draft, type_name
from mlx_steelkit.core.layers import METAL_BUFFERS
from mlx_steelkit.core.operands import ITEM_BYTES
from mlx_steelkit.families.gemm.problem import Gathering, Spread
from mlx_steelkit.families.gemm.reduction import is_tile_wide, part_width
from mlx_steelkit.families.gemm.source.variant import Variant
from mlx_steelkit.tracer.program import Node, Program

# A main loop calls its epilogue from up to 128 places. Past this cost it is not inlined.
_MAX_INLINED_COST = 100
# Hopper defers an epilogue that is marked pure. A cheaper one would not repay the registers.
_MIN_DEFERRED_COST = 8


def declare_epilogue(draft: Draft[Variant], batch: str, rows: str, cols: str) -> list[str]:
    """Given the result's extents as expressions. Returns the operands that vary by row."""
    form = draft.variant.form
    by_row: list[str] = []
    draft.includes.append("gemm/transforms.h")

    def operand(role: str, spread: Spread, packed: bool = False) -> str:
        element, name = draft.take(role), f"{role}_operand"
        kind = role.title().replace("_", "")
        tensor = f"Tensor<{element}, {draft.variant.axes}>"
        if spread == "scalar":
            text, value = f"Uniform<{element}>", f"{{{role}}}"
        elif spread in ("column", "table"):
            stride = 1 if packed else f"{role}_strides[0]"
            text, value = f"PerColumn<{element}>", f"{{{role}, {stride}}}"
        elif spread == "expert":
            view = f"{role}, {role}_strides[0], {role}_strides[1], 0, 0"
            text, value = f"PerExpert<{element}>", f"{{{{{view}}}}}"
        else:
            by_row.append(name)
            draft.alias(**{f"{kind}Tensor": tensor})
            extents = f"{batch}, {rows}, {cols if spread == 'full' else 1}"
            made = f"packed({role}" if packed else f"of({role}, {draft.variant.strides(role)}"
            text, value = tensor, f"config::{kind}Tensor::{made}, {extents})"
            if spread == "row":
                text, value = f"PerRow<{element}, {draft.variant.axes}>", f"{{{value}}}"
        draft.alias(**{kind: text})
        draft.body.append(f"const config::{kind} {name} = {value};")
        if packed:
            draft.packed.add(role)
        return name

    def addend(role: str, spread: Spread | None) -> tuple[str, str]:
        if spread is None:
            return "TransformNone", "{}"
        name, kind = operand(role, spread), role.title().replace("_", "")
        if not form.scaled:
            return f"TransformAdd<{kind}>", f"{{{name}}}"
        draft.take_constant("scales", "float32")
        return f"TransformAxpby<{kind}>", f"{{{name}, scales[0], scales[1]}}"

    def low_rank(side: str, rank: int) -> tuple[str, str]:
        left, right, axes = f"{side}_left", f"{side}_right", draft.variant.axes
        elements = draft.take(left), draft.take(right)
        draft.packed.add(left)
        draft.alias(**{f"{side.title()}Left": f"Tensor<{elements[0]}, {axes}>"})
        first = int(isinstance(form.wiring, Gathering))  # after the experts' axis
        strides = f"{right}_strides[{first}], {right}_strides[{first + 1}]"
        kind = f"{side.title()}LowRank"
        draft.alias(**{kind: "TransformLowRank<{}, {}, {}, {}>".format(*elements, axes, rank)})
        draft.body.append(
            f"const config::{kind} {side}_update = {{\n"
            f"    config::{side.title()}Left::packed({left}, {batch}, {rows}, {rank}),\n"
            f"    {{{right}, {strides}, 0, 0}}, {f'{right}_strides[0]' if first else 0}}};"
        )
        return kind, f"{side}_update"

    def before_function(index: int) -> tuple[str, str]:
        """A side's global scale, then its low-rank update, then its addend."""
        side, role = form.sides[index]
        kind, value = addend(role, (form.addend, form.up_addend)[index])
        earlier = []
        if update := form.low_ranks[index]:
            earlier.append(low_rank(side, update.rank))
        if form.global_scales[index]:
            name = operand(f"{side}_global", "column")
            earlier.append(("TransformGlobalScale", f"{{{name}}}"))
        for first_kind, first in earlier:
            kind, value = f"TransformChain<{first_kind}, {kind}>", f"{{{first}, {value}}}"
        return kind, value

    stages = [before_function(index) for index in range(len(form.sides))]
    reduction = _cross_entropy(draft, cols) if form.reduces else None
    if form.program is not None:
        # Strides take a buffer each. When Metal has none to spare, an input is made contiguous.
        names = []
        for i, (spread, _) in enumerate(form.inputs):
            wanted = draft.buffers + len(form.inputs) - i + 1
            names.append(operand(f"x{i}", spread, wanted > METAL_BUFFERS and spread != "scalar"))
        draft.includes.append("core/math.h")
        stages.append(_traced(draft, form.program, names))

    kind, value = stages[0]
    if len(stages) > 1:
        kinds, values = map(", ".join, zip(*stages, strict=True))
        kind, value = f"Transform{'Gated' if form.gated else 'Chain'}<{kinds}>", f"{{{values}}}"
    if isinstance(form.wiring, Gathering):
        kind, value = f"TransformChosen<{kind}>", f"{{{value}}}"
    if reduction and is_tile_wide(form, draft.variant.layer):
        draft.includes.append("hopper/cross_entropy.h")
        kind, value = f"hopper::ReduceTile<{kind}>", f"{{{value}, {reduction}}}"
    elif reduction:
        kind, value = f"ReduceRows<{kind}, CrossEntropy>", f"{{{value}, {reduction}}}"
    draft.alias(Epilogue=kind)
    draft.body.append(f"const config::Epilogue epilogue = {value};")
    return by_row


def _cross_entropy(draft: Draft[Variant], cols: str) -> str:
    draft.take("targets")
    draft.includes.append("gemm/log_sum_exp.h")
    width = part_width(draft.variant.form, draft.variant.layer, draft.variant.tile)
    draft.body.append(
        "const steelkit::CrossEntropy reduction = {\n"
        f"    {{{{result, steelkit::ceil_div({cols}, {width})}}}},\n"
        f"    {{targets, targets_strides[0]}}, {cols} - 1, picked}};"
    )
    return "reduction"


def _traced(draft: Draft[Variant], program: Program, operands: list[str]) -> tuple[str, str]:
    """Declares the struct `Traced`, and returns its stage's type and value."""
    source = _source(draft.variant, program)
    draft.config += _struct(program, draft.is_cuda, source)
    value = "{" + ", ".join(name for i, name in enumerate(operands) if i != source) + "}"
    if source is None:
        return "Traced", value
    element = type_name(draft.inputs[f"x{source}"])
    kind = f"hopper::TransformWithSource<{element}, {draft.variant.axes}, Traced>"
    return kind, f"{{{operands[source]}, {value}}}"


def _source(variant: Variant, program: Program) -> int | None:
    """The input that Hopper's dense pipeline copies ahead: the first with a float for each sum."""
    form = variant.form
    if not variant.is_persistent or variant.ways or form.format or form.gated:
        return None
    inputs = enumerate(zip(form.inputs, program.inputs, strict=True))
    return next(
        (i for i, ((spread, _), each) in inputs if spread == "full" and each.dtype in ITEM_BYTES),
        None,
    )


def _struct(program: Program, is_cuda: bool, source: int | None) -> list[str]:
    """The `source` input is not a member. Its element is an argument, after the sum."""
    arguments = "".join(f"float y{i}, " for i in range(program.sums))
    arguments += "float source, " * (source is not None)
    is_inlined = program.cost <= _MAX_INLINED_COST
    inlining = "STEELKIT_FUNC" if is_inlined else "STEELKIT_CALLED"
    is_pure = is_cuda and is_inlined and program.cost >= _MIN_DEFERRED_COST and not program.inputs
    return [
        "struct Traced {",
        *["  STEELKIT_CONST bool kIsPure = true;"] * is_pure,
        *(f"  X{i} x{i};" for i in range(len(program.inputs)) if i != source),
        "  template <int Axes>",
        f"  {inlining} float apply({arguments}Position<Axes> at) const thread {{",
        *(
            f"    const {held_as(node)} v{i} = {_value(node, source)};"
            for i, node in enumerate(program.nodes)
        ),
        f"    return v{len(program.nodes) - 1};",
        "  }",
        "};",
    ]


def _value(node: Node, source: int | None) -> str:
    args = [f"v{index}" for index in node.args]
    if node.op == "Sum":
        return f"y{node.value}"
    if (node.op, node.value) == ("Field", source):
        return "source"
    if node.op == "Ramp":
        return f"x{node.value}.get(at.placed(0, 0)) + at.col"
    if node.op in ("Field", "Take"):
        read = f"at({args[0]})" if args else "get(at)"
        return f"{held_as(node)}(x{node.value}.{read})"
    return expression(node, args)
