"""The kernel that runs the members in turn, and its launch."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from mlx_steelkit.codegen.source import Draft, KernelSource
from mlx_steelkit.core.operands import Shape
from mlx_steelkit.core.schedule import Layer
from mlx_steelkit.families.gemm.linears.problem import Linears, numbered
from mlx_steelkit.families.gemm.problem import Gemm
from mlx_steelkit.families.gemm.source import variant as single
from mlx_steelkit.families.gemm.source.kernels import declare_loop, finished
from mlx_steelkit.families.gemm.source.wirings import declare_operands
from mlx_steelkit.runtime.binder import Launch, Launches, Step
from mlx_steelkit.runtime.launchers import has_one_tile, in_device_space, is_small, threadgroups
from mlx_steelkit.runtime.plan import Plan


class Variant(NamedTuple):
    layer: Layer
    form: Linears
    loop: single.Variant  # of the member that has the most edges
    rank: int  # of A. A constant rank saves a buffer
    one_tile: bool


def member_plans(plan: Plan[Linears]) -> list[Plan[Gemm]]:
    return [Plan(each, plan.chip, plan.schedule, plan.reason) for each in plan.problem.members]


def most_ragged(plan: Plan[Linears]) -> Plan[Gemm]:
    return min(member_plans(plan), key=lambda each: single.variant_of(each).whole)


def _tiles(plan: Plan[Linears]) -> int:
    return sum(map(single.launched_tiles, member_plans(plan)))


def variant_of(plan: Plan[Linears]) -> Variant:
    assert plan.tile is not None
    members = plan.problem.members
    form = Linears(tuple(each.without_sizes() for each in members))
    loop = single.variant_of(most_ragged(plan))._replace(form=form.members[0], one_tile=False)
    one_tile = has_one_tile(
        plan, sum(single.most_tiles(each, plan.tile) for each in members), _tiles(plan)
    )
    return Variant(plan.layer, form, loop, len(members[0].batch) + 2, one_tile)


@functools.lru_cache(maxsize=512)
def kernel(variant: Variant) -> KernelSource:
    loop, first = variant.loop, variant.loop.form
    name = "linears_{}_{}x{}x{}".format(loop.loop, *loop.tile[:3])
    name += f"_{first.format}" * bool(first.format) + "_norm" * bool(first.norm)
    draft = Draft(variant, name, dict.fromkeys(variant.form.results(), first.dtype))
    draft.take("a")
    declare_operands(draft, first, loop.axes)
    declare_loop(draft, loop)
    draft.includes += ["kernels/fused.h", "kernels/in_turn.h"]
    draft.alias(Wiring="Fused<Operands, T, Shape, 4>")
    draft.body += [
        f"const steelkit::Extents a_extents = {{&a_shape[0], {variant.rank}}};",
        f"const auto batch = steelkit::Batch<{loop.axes}>::of(a_extents);",
        f"const auto rows = config::Matrices::of(a, a_extents, {{&a_strides[0], {variant.rank}}});",
        "steelkit::Worker next = worker;",
    ]
    prologue = "prologue" if first.norm else "steelkit::NoPrologue()"
    for i, member in enumerate(variant.form.members):
        draft.body += [
            f"config::Wiring wiring{i} = {{",
            f"    {{batch, rows, {{{_weight(draft, member, i)}}}}},",
            f"    result{i}}};",
            f"wiring{i}.product.stack_rows(true);",
            f"const config::Epilogue{i} epilogue{i} = {_epilogue(draft, member, i)};",
            "next = steelkit::run_in_turn<config::Loop>(",
            f"    wiring{i}, epilogue{i}, storage, next, {prologue});",
        ]
    assert draft.buffers == variant.form.buffers
    return finished(draft, loop)


def _weight(draft: Draft[Variant], member: Gemm, i: int) -> str:
    draft.take(f"b{i}")
    stored = f"b{i}, {{&b{i}_shape[0], 2}}, {{&b{i}_strides[0], 2}}"
    if member.format is None:
        return f"config::Matrices::of<true>({stored})"
    for part in ("scales", "biases" if member.format.is_affine else "scales"):
        draft.take(role := f"b{i}_{part}")
        stored += f",\n        {role}, {{&{role}_strides[0], 2}}"
    return f"config::Weights::of({stored})"


def _epilogue(draft: Draft[Variant], member: Gemm, i: int) -> str:
    """Names the type, and returns what initialises one. Metal has no buffers for these strides."""
    for role in {"c", "b_global"} & member.operands().keys():
        draft.packed.add(numbered(role, i))
    kind, value = "TransformNone", "{}"
    if member.addend:
        kind, value = f"TransformAdd<PerColumn<{draft.take(f'c{i}')}>>", f"{{{{c{i}, 1}}}}"
    if member.global_scales[0]:
        draft.take(f"b{i}_global")
        kind = f"TransformChain<TransformGlobalScale, {kind}>"
        value = f"{{{{{{b{i}_global, 0}}}}, {value}}}"
    draft.alias(**{f"Epilogue{i}": kind})
    return value


def launches(plan: Plan[Linears], shapes: Sequence[Shape] = ()) -> Launches:
    """Results are contiguous, so they can be given any `shapes` of their sizes."""
    assert plan.chip is not None
    source, operands = kernel(variant_of(plan)), plan.problem.operands()

    def steps(role: str) -> list[Step]:
        packing: list[Step] = [mx.contiguous] if role in source.packed else []
        return [*packing, in_device_space] if is_small(plan, operands[role].shape) else packing

    outputs = {name: each.shape for name, each in plan.problem.results().items()}
    outputs |= zip(list(outputs), shapes, strict=False)
    grid = threadgroups(plan.chip, _tiles(plan))
    return Launches(
        operands=list(operands),
        launches=[Launch(source, grid, outputs, {role: steps(role) for role in operands})],
        results=lambda arrays: [arrays[name] for name in outputs],
    )
