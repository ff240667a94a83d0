"""Removes each barrier and bounds check from the kit's own headers, and expects to be told.

Mutants are found by pattern, so a new kernel is covered once a table row uses it. One that no
check can catch has to be listed in HARMLESS, with the reason.
"""

import dataclasses
import functools
import re
from typing import NamedTuple

import mlx.core as mx
import pytest

from mlx_steelkit import sim
from mlx_steelkit.codegen import includes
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
from mlx_steelkit.runtime.binder import executor
from mlx_steelkit.runtime.check import Failure, check
from mlx_steelkit.runtime.plan import Plan
from tests.support.harness import sparse
from tests.support.machines import edited_header

HARMLESS = {
    "gemm/log_sum_exp.h: lesser(row.cols, Row::kWidth)": "it only saves work: no value matches",
    "nax/reductions.h: count < Row::kCount": "in both known layouts, a lane has just that many",
    "core/tile.h: lesser(Band, rows)": "with fewer rows than a band, every index lies in the "
    "first band either way; the clamp only keeps the product small",
    "gemm/gemv.h: i < width": "it only saves work: no later step reads the parts beyond",
    "gemm/gemv.h: first >= matrix.rows": "it only saves work: lines past the last repeat it",
    "nax/thin_loop.h: k < end": "it only saves work: add_block would take no step",
    "gemm/gemv.h: first < matrix.cols": "it only saves work: add_scaled checks each column",
    "gemm/prologues.h: lesser(top + row, rows - 1)": "the kit's loops have room for a whole "
    "tile's factors, and do not store the rows past the last",
    "gemm/mma.h: simdgroup_barrier(mem_none)": "it orders no memory, and only steers the compiler",
    "nax/blocks.h: threadgroup_barrier(mem_none)": "it orders no memory, and only helps the cache",
    "nax/fragment_loop.h: part.rows > 0": "it only saves work: load clamps or checks each row",
    "nax/fragment_loop.h: part.cols > 0": "it only saves work: load clamps or checks each column",
    "nax/decoding_loop.h: part.rows > 0": "it only saves work: load clamps or checks each row",
    "nax/decoding_loop.h: part.cols > 0": "it only saves work: those columns were decoded as zeros",
    "nax/block_scaled_loop.h: plane_aligned": "a precaution: Apple gives no rule for the scales",
    "attn/mma.h: simdgroup_barrier(mem_threadgroup)": "it only steers the compiler: a thread reads "
    "no slots but its own",
    "attn/backward.h: lesser(coord.row, tile.count - 1)": "a Prefetch repeats the last row too",
    "attn/vector.h: r < tile.count": "the same thread would store the last row again",
    "kernels/attention.h: lesser(range.begin + tile.split * per_split, range.end)": "a range "
    "that begins past its end is empty too",
    **dict.fromkeys(
        (
            "nax/attn/mainloop.h: coord.top() >= tile.count",
            "nax/attn/backward.h: coord.top() < tile.count",
            "nax/attn/backward.h: lesser(coord.top(), tile.count - 1)",
            "nax/attn/backward.h: lesser(arrays0.streamed.rows - block.first, Shape::BN)",
            "nax/attn/backward.h: coord.dim_slice < fragments",
        ),
        "lines past the last repeat it, and are neither weighted nor stored",
    ),
}

IS_NEAR = r"(?:\w+\([^()]*\)|[\w.]+(?:\[[^]]*\])?)\.is_near\(\)"
# Guards that no pattern below finds: tests of strides and addresses, and flags. Each becomes true.
SPELLED_OUT = {
    "nax/block_scaled_loop.h": (
        r"is_packed\(lines\.\w+\)",
        r"lines\.col_stride == 1",
        r"lines\.row_stride == lines\.cols",
        r"(?<=&& )plane_aligned",
        r"lines\.words\.has_aligned_rows\(kAlignment\)",
    ),
    "core/view.h": (r"ulong\(row_stride\) < kReach", r"col_stride == 1(?=\))"),
    "gemm/fragment_loop.h": (IS_NEAR,),
    "gemm/gemv.h": (IS_NEAR,),
    "gemm/mainloop.h": (r"Loader[AB]::takes\((?:tile\.a|b_from\(.*?\))\)",),
    "nax/decoding_loop.h": (IS_NEAR,),
    "nax/fragment_loop.h": (r"lines_of<Expected::[AB]>\([\w.]+\)\.is_near\(\)",),
    "nax/thin_loop.h": (r"has_near_lines<Expected>\(tile\)",),
    "quant/codes.h": (IS_NEAR,),
    "quant/gemv.h": (IS_NEAR,),
    "quant/loader.h": (IS_NEAR,),
    "quant/staged_gemv.h": (IS_NEAR,),
    "quant/tensor.h": (IS_NEAR, r"(?<=&& )alike"),
}

TERM = r"(?:[\w.:]+(?:\[\d\][\w.]*)?(?:\(\))?)"
SUM = rf"{TERM}(?: [-+*/] {TERM})*"
CONSTANT = r"(?:\w+::)?k?[A-Z]\w*"
BARRIER = re.compile(r"(?:metal::)?\w+group_barrier\([^;]*\);")
# An ordering, or the test that a tile is whole. `Slices > 1` only selects code.
COMPARISON = re.compile(
    rf"(?<![\w:])(?!{CONSTANT} [<>]=? \d){SUM} (?:[<>]=? {SUM}|== Shape::B[MNK])"
)
CLAMP = re.compile(rf"(?<!int )lesser\(({SUM}|\w+\({SUM}\)), ({SUM})\)")
COMPILE_TIME = re.compile(r"STEELKIT_CONST|static_assert|constexpr|for \(|^\s*(?://|#)")
LEAVES = re.compile(r"[^;{]*\{?\s*(?:return|continue|break);")


class Mutant(NamedTuple):
    header: str
    name: str
    text: str


def edits(header, line, rest):
    """Matches in one line, each with what stands in its place once the guard is gone."""
    for found in BARRIER.finditer(line):
        yield found, ";"
    for pattern in SPELLED_OUT.get(header, ()):
        for found in re.finditer(pattern, line):
            yield found, "true"
    for found in CLAMP.finditer(line):
        yield found, found[2] if found[2].startswith("Shape::") else found[1]
    if re.search(r"\bif \(|\bconst bool \w+ =", line):
        for found in COMPARISON.finditer(line):
            yield found, "false" if LEAVES.match(rest, found.end()) else "true"


def mutants():
    root = includes.header_path("core/platform.h").parents[1]
    for path in sorted(root.rglob("*.h")):
        header, seen = path.relative_to(root).as_posix(), []
        # No table row reads an Implicit matrix. test_own_wirings.py tests those guards.
        if header.startswith("hopper/") or "implicit" in header:
            continue
        text = includes.read_header(header)
        for line in re.finditer(r".+", text):
            if COMPILE_TIME.search(line[0]):
                continue
            code = line[0].partition("//")[0]
            for found, replacement in edits(header, code, text[line.start() :]):
                guard = found[0].replace("metal::", "").replace("mem_flags::", "").rstrip(";")
                seen.append(guard)
                repeat = f" #{seen.count(guard)}" if seen.count(guard) > 1 else ""
                start, stop = (line.start() + at for at in found.span())
                mutated = text[:start] + replacement + text[stop:]
                yield Mutant(header, f"{header}: {guard}{repeat}", mutated)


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
    chip, tile = parse_chip("m5-max"), Tile(16, 64, 64, 1, 2)
    dense = Gemm("linear", 19, 35, 176, "bfloat16", weight=True, norm=Norm(1e-5))
    quantized = dataclasses.replace(dense, format=Format("nvfp4", 4, 16))
    found = {
        looping(Plan(problem, chip, Schedule("nax", loop, tile), "a witness")): "gemm/prologues"
        for problem, loop in ((dense, "thin"), (quantized, "decoded"))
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

    def plan(chip, parts=1, **changes):
        problem = dataclasses.replace(base, **changes)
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
        steel(queries=4, **long, **quantized): "attn/decode",
        steel(goal="keys"): "attn/backward|kernels/attention_backward",
        steel(goal="queries"): "kernels/attention_(backward|preprocess)",
        flex: "attn/block_mask|kernels/attention",
        nax(has_lse=True): "nax/attn/(loader|mainloop|mma)",
        nax(dim=80): "nax/attn/mma",
        nax(**quantized): "nax/attn/(loader|mma)",
        nax(**wide): "nax/attn/mainloop",
        nax(**quantized | wide): "nax/attn/mma",
        nax(goal="keys"): "nax/attn/backward",
        nax(goal="queries", dim=40): "nax/attn/backward",
    }


def looping(plan):
    """A threadgroup takes several tiles only in a huge grid, and some barriers matter only then."""
    return dataclasses.replace(plan, chip=dataclasses.replace(plan.chip, max_threadgroups=0))


MUTANTS = list(mutants())
FOR_WEIGHTS = {looping(plan): headers for plan, headers in weight_witnesses().items()}
FOR_ATTENTION = {looping(plan): headers for plan, headers in attention_witnesses().items()}
FOR_LOSS = [
    looping(plan) for plan in every_reduction(parse_chip("m5-max")) if not plan.problem.format
]
FOR_ANY = witnesses() + nax_witnesses() + wiring_witnesses() + quantized_witnesses()
FOR_PROLOGUES = prologue_witnesses()
WITNESSES = [*FOR_WEIGHTS, *FOR_PROLOGUES, *map(looping, FOR_ANY), *FOR_ATTENTION, *FOR_LOSS]


def first_failure(plan, **settings):
    """The first-use check, then the inputs that are too costly or too rare for it."""
    run = sim.Run(macos="{}.{}".format(*plan.chip.macos), **settings)
    if (failure := check(plan, run)) or plan in FOR_PROLOGUES:
        return failure
    if plan in FOR_LOSS:
        return None
    try:
        if plan in FOR_ATTENTION:
            if plan.loop == "decode":
                run_on_more_parts_than_blocks(plan, run)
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
    arrays = samples.operands(problem)
    wrong = count_wrong(problem, arrays, executor(plan, run)(*arrays.values()))
    return Failure("result", f"{wrong} results were wrong") if wrong else None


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
    headers = (FOR_WEIGHTS | FOR_PROLOGUES | FOR_ATTENTION).get(plan, ".*")
    if not re.fullmatch(rf"({headers})\.h", header):
        return False
    return any(f'"steelkit/{header}"' in source.header for source in plan.kernels)


@pytest.mark.parametrize("plan", WITNESSES, ids=lambda plan: f"{plan.kernel} {plan.schedule}")
def test_unmutated_kernels_pass(plan):
    assert first_failure(plan) is None


@pytest.mark.parametrize("mutant", MUTANTS, ids=lambda mutant: mutant.name)
def test_mutant_is_caught_or_harmless(mutant):
    plans = [plan for plan in WITNESSES if uses(plan, mutant.header)]
    assert plans, f"no table row uses {mutant.header}"
    with edited_header(mutant.header, includes.read_header(mutant.header), mutant.text):
        failure = next(filter(None, (first_failure(plan, timeout=10) for plan in plans)), None)
    if mutant.name in HARMLESS:
        assert failure is None
    else:
        assert failure is not None, "nothing caught it: extend the check, or list it in HARMLESS"
        assert failure.kind == "result", failure.message


def test_no_guard_is_overlooked():
    names = {mutant.name for mutant in MUTANTS}
    assert names >= HARMLESS.keys()
    for header, patterns in SPELLED_OUT.items():
        assert all(re.search(pattern, includes.read_header(header)) for pattern in patterns)
    for header in {mutant.header for mutant in MUTANTS}:
        barriers = [name for name in names if name.startswith(header) and "_barrier" in name]
        assert len(barriers) == includes.read_header(header).count("group_barrier(")
