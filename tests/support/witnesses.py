"""The plans that check_mutants.py runs a mutant on, and the inputs that it gives them."""

import dataclasses
import functools
import re

import mlx.core as mx

from mlx_steelkit import sim
from mlx_steelkit.core.chips import parse_chip
from mlx_steelkit.core.quantized import Format
from mlx_steelkit.core.schedule import Schedule, Tile
from mlx_steelkit.families.attention import catalogue, planner, samples
from mlx_steelkit.families.attention.cases import count_wrong
from mlx_steelkit.families.attention.problem import Attention
from mlx_steelkit.families.gemm import examples as products
from mlx_steelkit.families.gemm.catalogue import every_reduction, every_row, every_wiring
from mlx_steelkit.families.gemm.linears.family import SeveralProducts
from mlx_steelkit.families.gemm.problem import Gemm, Norm
from mlx_steelkit.families.gemm.samples import random_operands
from mlx_steelkit.families.rowwise.family import RowwiseKernels
from mlx_steelkit.runtime.binder import executor
from mlx_steelkit.runtime.check import Failure, check
from mlx_steelkit.runtime.plan import Plan
from tests.support.harness import sparse


def witnesses():
    """Ragged float32 plans: fused and split, for each loop, with tiles both tall and wide."""
    chosen = {}
    for plan in every_row(parse_chip("m5-max")):
        if plan.layer == "steel" and plan.problem.dtype == "float32" and not plan.problem.weight:
            tile = plan.tile
            shape = tile.bm <= tile.bn if plan.loop == "gemv" and plan.parts == 1 else None
            key = (plan.layer, plan.loop, plan.parts, shape)
            if key not in chosen or plan.loop == "gemv":  # its later rows have several vectors
                chosen[key] = plan
    plans = sorted(chosen.values(), key=lambda plan: (plan.parts, plan.loop == "gemv"))
    # With many parts, the reducer's threads share each sum.
    deep = next(plan for plan in plans if plan.parts > 1)
    return [*plans, dataclasses.replace(deep, schedule=deep.schedule._replace(parts=17))]


def nax_witnesses():
    """16-bit, which takes nax whatever MLX_ENABLE_TF32 says, on a small tile."""
    problem, tile = Gemm("addmm", 3, 3, 3, "bfloat16", addend="full"), Tile(32, 64, 64, 2, 2)
    return [
        Plan(problem, parse_chip("m5-max"), Schedule("nax", loop, tile), "a witness")
        for loop in ("fragments", "whole_tile")
    ]


def weight_witnesses():
    """Gated, so that each of two weights can miss a short path. Each has the headers it is for."""

    def plan(layer, loop, tile, format=None, norm=None):
        sizes = (tile[0] + 3, tile[1] + 3, 160)
        problem = products.problem("gated_linear", sizes, "bfloat16", format=format)
        problem = dataclasses.replace(problem, norm=norm)
        return Plan(problem, parse_chip("m5-max"), Schedule(layer, loop, Tile(*tile)), "a witness")

    straddling = Format("affine", 3, 32)
    return {
        plan("steel", "gemv", (2, 8, 256, 1, 4)): "core/view|gemm/gemv",
        plan("steel", "gemv", (2, 8, 256, 1, 4), straddling): "core/view|quant/(gemv|tensor)",
        plan(
            "steel", "gemv", (1, 8, 256, 1, 4), straddling, Norm(1e-5, False)
        ): "quant/staged_gemv",
        plan("steel", "fragments", (16, 8, 32, 1, 2)): "gemm/(fragment_loop|sliced_k)",
        plan("steel", "staged", (16, 16, 16, 1, 2)): "gemm/mainloop",
        plan("nax", "thin", (16, 32, 64, 1, 2)): "nax/thin_loop",
        plan("nax", "decoded", (16, 32, 32, 1, 1), straddling): "nax/decoding_loop",
    }


def prologue_witnesses():
    """The loops that measure rows first, and several weights with a threadgroup for each tile."""
    chip, narrow = parse_chip("m5-max"), Tile(16, 64, 64, 1, 2)
    dense = Gemm("linear", 19, 35, 176, "bfloat16", weight=True, norm=Norm(1e-5))
    quantized = dataclasses.replace(dense, format=Format("nvfp4", 4, 16))
    wide = Tile(16, 128, 32, 1, 4)  # half of its threads have no run of A to stage
    found = {
        looping(Plan(problem, chip, Schedule("nax", loop, tile), "a witness")): headers
        for problem, loop, tile, headers in (
            (dense, "thin", narrow, "gemm/prologues"),
            (quantized, "decoded", narrow, "gemm/prologues"),
            (quantized, "decoded", wide, "nax/decoding_loop"),
        )
    }
    return found | {SeveralProducts().catalogue(chip)[0]: "kernels/in_turn"}


def quantized_witnesses():
    """Ragged, on small tiles. The staged one's block leaves half of its threads without a run."""
    nvfp4, mxfp4 = Format("nvfp4", 4, 16), Format("mxfp4", 4, 32)
    along_n = Gemm("quantized_matmul", 3, 16, 3, "float16", format=nvfp4)
    along_k = dataclasses.replace(along_n, n=3, k=256, weight=True, format=mxfp4)
    return [
        Plan(problem, parse_chip("m5-max", macos), Schedule(layer, loop, tile), "a witness")
        for problem, macos, layer, loop, tile in (
            (along_n, "26.2", "steel", "staged", Tile(32, 32, 16, 2, 2)),
            (along_n, "26.2", "nax", "decoded", Tile(32, 64, 64, 2, 2)),
            (along_k, "27", "nax", "block_scaled", Tile(16, 32, 64, 1, 1)),
        )
    ]


def wiring_witnesses():
    wanted = ("masked", "sorted_gather", "gather", "segmented")
    plans = [plan for plan in every_wiring(parse_chip("m3-max")) if plan.kernel in wanted]
    return list({plan.kernel: plan for plan in reversed(plans)}.values())


def attention_witnesses():
    """Dims that fill no step, each with the headers that it is for. Most kernels include more."""
    base = Attention("scaled_dot_product_attention", 1, 2, 1, 43, 75, 72, 40, "bfloat16", 0.125)
    four = Format("affine", 4, 32)
    quantized = {"dim": 160, "value_dim": 96, "key_format": four, "value_format": four}
    wide = {"dim": 256, "value_dim": 256}
    long = {"keys": 4096}  # with few keys, a decoding tile is one row

    def plan(chip, parts=1, page=0, **changes):
        problem = dataclasses.replace(base, **changes)
        problem = problem.in_pages(page) if page else problem
        found = planner.plans(problem, parse_chip(chip))[0]
        return dataclasses.replace(found, schedule=found.schedule._replace(parts=parts))

    steel, nax = (functools.partial(plan, chip) for chip in ("m3-max", "m5-max"))
    flex = next(each for each in catalogue.every_tile(parse_chip("m3-max")) if each.problem.blocks)
    return {
        steel(
            2, mask="bfloat16"
        ): r"attn/(accumulator|loader|mainloop|masks|mma)|kernels/attention(_combine)?",
        steel(mask="bool"): "attn/masks",
        steel(**quantized): "attn/loader|quant/codes",
        steel(heads=1, queries=2, **long): "attn/(prefetch|vector)",
        steel(queries=1, **long, **quantized): "attn/prefetch|quant/codes",
        steel(queries=4, **long, **quantized): "attn/(decode|partition)",
        steel(goal="keys"): "attn/backward|kernels/attention_backward",
        steel(goal="queries"): "kernels/attention_(backward|preprocess)",
        steel(2, ranged=True, mask="bfloat16"): "attn/ranges|kernels/attention_(ragged|schedule)",
        steel(ranged=True, mask="bool"): "kernels/attention_ragged",
        steel(ranged=True, goal="keys"): "attn/ranges|kernels/attention_backward",
        steel(page=16): "kernels/attention_schedule",
        flex: "attn/block_mask|kernels/attention",
        nax(has_lse=True): "nax/attn/(loader|mainloop|mma)",
        nax(dim=80): "nax/attn/mma",
        nax(**quantized): "nax/attn/(loader|mma)",
        nax(page=16): "nax/attn/loader",
        nax(**wide): "nax/attn/mainloop",
        nax(**quantized | wide): "nax/attn/mma",
        nax(goal="keys"): "nax/attn/backward",
        nax(goal="queries", dim=40): "nax/attn/backward",
    }


def rowwise_witnesses():
    """Each kernel as a model has it, and a rope that turns only a part of each head."""
    family, chip = RowwiseKernels(), parse_chip("m3-max")
    plans = family.checklist(chip)
    rope = next(plan.problem for plan in plans if plan.kernel == "rope")
    partial = dataclasses.replace(rope, form=dataclasses.replace(rope.form, dims=48))
    return {plan: f"rowwise/{plan.kernel}" for plan in [*plans, *family.plans(partial, chip)]}


def looping(plan):
    """A threadgroup takes several tiles only in a huge grid, and some barriers matter only then."""
    return dataclasses.replace(plan, chip=dataclasses.replace(plan.chip, max_threadgroups=0))


FOR_WEIGHTS = {looping(plan): headers for plan, headers in weight_witnesses().items()}
FOR_ATTENTION = {looping(plan): headers for plan, headers in attention_witnesses().items()}
FOR_LOSS = [
    looping(plan) for plan in every_reduction(parse_chip("m5-max")) if not plan.problem.format
]
FOR_ANY = witnesses() + nax_witnesses() + wiring_witnesses() + quantized_witnesses()
FOR_PROLOGUES = prologue_witnesses()
FOR_ROWS = rowwise_witnesses()
WITNESSES = [
    *FOR_WEIGHTS,
    *FOR_PROLOGUES,
    *map(looping, FOR_ANY),
    *FOR_ATTENTION,
    *FOR_LOSS,
    *FOR_ROWS,
]


def first_failure(plan, **settings):
    """The first-use check, then the inputs that are too costly or too rare for it."""
    run = sim.Run(macos="{}.{}".format(*plan.chip.macos), **settings)
    if (failure := check(plan, run)) or plan in FOR_PROLOGUES:
        return failure
    if plan in FOR_LOSS or plan in FOR_ROWS:
        return None
    try:
        if plan in FOR_ATTENTION:
            if plan.loop == "decode":
                run_on_more_parts_than_blocks(plan, run)
            if plan.problem.ranged and plan.problem.mask:
                run_on_a_block_past_the_end_of_a_mask(plan, run)
            if plan.problem.paging:
                return run_on_more_keys_than_a_table_holds(plan, run)
            return run_on_uneven_parts_of_a_list(plan, run) if plan.problem.blocks else None
        if plan.loop == "whole_tile":
            run_on_rare_strides(plan, run)
        if plan.loop == "fragments" and not plan.problem.weight:
            run_on_short_lines_at_the_end_of_a_buffer(plan, run)
        if plan.problem.format and not plan.problem.weight and not keeps_infinity(plan, run):
            return Failure("result", "a line past the last met the zeros of A's tail")
        if plan.problem.weight and not agrees_when_one_rule_is_missed(plan, run):
            return Failure("result", "the arrays' strides changed the result")
        if plan.loop == "gemv" and plan.problem.format:
            run_on_lines_past_2_to_the_31(plan, run)
        if plan.problem.sorting:
            run_on_more_experts_than_threads(plan, run)
    except sim.KernelFault as fault:
        return Failure("result", str(fault))
    return None


def run_on_uneven_parts_of_a_list(plan, run):
    """With no ALiBi, which would hide a distant block that was counted twice."""
    problem = samples.resized(
        dataclasses.replace(plan.problem, score_mod=None), queries=256, keys=256
    )
    plan = dataclasses.replace(plan, problem=problem, schedule=plan.schedule._replace(parts=3))
    return judged(plan, run, samples.operands(problem))


def run_on_more_keys_than_a_table_holds(plan, run):
    arrays = samples.operands(plan.problem)
    return judged(plan, run, arrays | {"lengths": mx.array([plan.problem.keys + 1])})


def judged(plan, run, arrays):
    wrong = count_wrong(plan.problem, arrays, executor(plan, run)(*arrays.values()))
    return Failure("result", f"{wrong} results were wrong") if wrong else None


def run_on_a_block_past_the_end_of_a_mask(plan, run):
    """In the first-use check, the last sequence has no keys and does not read its mask."""
    executor(plan, run)(*samples.operands(plan.problem).values())


def run_on_more_parts_than_blocks(plan, run):
    problem = samples.resized(plan.problem, keys=8)
    plan = dataclasses.replace(plan, problem=problem, schedule=plan.schedule._replace(parts=2))
    executor(plan, run)(*samples.operands(problem).values())


def run_on_rare_strides(plan, run):
    plan = dataclasses.replace(plan, problem=dataclasses.replace(plan.problem, k=8))
    a, b, c = (mx.ones(x.shape, mx.bfloat16) for x in plan.problem.operands().values())
    for strided in (a[::-1], mx.ones((3, 65536), a.dtype)[:, :8]):
        executor(plan, run=run)(strided, b, c)


def run_on_short_lines_at_the_end_of_a_buffer(plan, run):
    plan = dataclasses.replace(plan, problem=dataclasses.replace(plan.problem, k=32))
    a, b, c = random_operands(plan.problem)
    executor(plan, run=run)(mx.contiguous(a.T).T, b, c)


def keeps_infinity(plan, run):
    """Every weight is past float16's range. Reversed lines take the general path."""
    problem = dataclasses.replace(plan.problem, n=32, format=Format("mxfp4", 4, 32))
    a, words, scales = (mx.ones_like(x) for x in random_operands(problem))
    product = executor(dataclasses.replace(plan, problem=problem), run=run)
    return mx.isinf(product(a, (0x22222222 * words)[::-1], 200 * scales)).all()


def agrees_when_one_rule_is_missed(plan, run):
    def with_gaps(array):
        return mx.pad(array, ((0, 0), (0, 32)))[:, :-32]

    def shifted(array):
        return mx.pad(array.flatten(), (1, 0))[1:].reshape(array.shape)

    def repeated(array):
        """Lines as far apart as packed ones, each of one element over and over."""
        return mx.as_strided(array, array.shape, (array.shape[1], 0))

    def upside_down(array):
        return array[::-1]

    def packed(array):
        return mx.array(array.tolist(), array.dtype)

    # Whole numbers, so that the order of a sum does not matter.
    arrays = [
        mx.round(4 * x) if mx.issubdtype(x.dtype, mx.floating) else x
        for x in random_operands(plan.problem)
    ]
    product = executor(plan, run=run)
    return all(
        mx.array_equal(product(*changed), product(*map(packed, changed)))
        for change in (with_gaps, shifted, repeated, upside_down)
        for i, array in enumerate(arrays)
        for changed in [[*arrays[:i], change(array), *arrays[i + 1 :]]]
    )


def run_on_lines_past_2_to_the_31(plan, run):
    problem = dataclasses.replace(plan.problem, m=1029, n=3, k=32)
    a, *weights = random_operands(problem)
    far = sparse((problem.m, 2**21 - 1), a)[:, : problem.k]
    executor(dataclasses.replace(plan, problem=problem), run=run)(far, *weights)


def run_on_more_experts_than_threads(plan, run):
    for experts, rows in ((300, 9), (3, 40)):
        wiring = dataclasses.replace(plan.problem.wiring, b_batch=(experts,))
        problem = dataclasses.replace(plan.problem, n=8, k=8, batch=(rows,), wiring=wiring)
        plan = dataclasses.replace(plan, problem=problem)
        a, b, indices = (mx.ones(x.shape, mx.bfloat16) for x in problem.operands().values())
        executor(plan, run=run)(a, b, indices.astype(mx.uint32))


def uses(plan, header):
    if header.endswith(("reductions.h", "log_sum_exp.h")) != (plan in FOR_LOSS):
        return False  # every loop includes a reduction's headers, and only the loss runs them
    if header == "gemm/prologues.h" and plan not in FOR_PROLOGUES:
        return False  # other kernels include it, but use none of its guards
    headers = (FOR_WEIGHTS | FOR_PROLOGUES | FOR_ATTENTION | FOR_ROWS).get(plan, ".*")
    if not re.fullmatch(rf"({headers})\.h", header):
        return False
    return any(f'"steelkit/{header}"' in source.header for source in plan.kernels)
