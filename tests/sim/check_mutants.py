"""Removes each barrier and bounds check from the kit's own headers, and expects to be told.

Mutants are found by pattern, so a new kernel is covered once a plan in support/witnesses.py uses
it. One that no check can catch has to be listed in HARMLESS, with the reason.
"""

import re
from typing import NamedTuple

import pytest

from mlx_steelkit.codegen import includes
from tests.support.machines import edited_header
from tests.support.witnesses import WITNESSES, first_failure, uses

HARMLESS = {
    "gemm/log_sum_exp.h: lesser(row.cols, Row::kWidth)": "it only saves work: no value matches",
    "nax/reductions.h: count < Row::kCount": "in both known layouts, a lane has just that many",
    "core/tile.h: lesser(Band, rows)": "with fewer rows than a band, every index lies in the "
    "first band either way; the clamp only keeps the product small",
    "gemm/gemv.h: i < width": "it only saves work: no later step reads the parts beyond",
    "gemm/gemv.h: first >= matrix.rows": "it only saves work: lines past the last repeat it",
    "nax/thin_loop.h: k < end": "it only saves work: add_block would take no step",
    "gemm/gemv.h: first < matrix.cols": "it only saves work: add_scaled checks each column",
    **dict.fromkeys(
        (f"gemm/prologues.h: lesser(top + row, rows - 1){repeat}" for repeat in ("", " #2")),
        "the kit's loops have room for a whole tile's factors, and store no row past the last",
    ),
    "gemm/prologues.h: threadgroup_barrier(mem_threadgroup)": "the thin and decoded loops each "
    "pass a barrier of their own after they last read a tile's factors",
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
    "kernels/attention_backward.h: lesser(tile.first + tile.count, range.end)": "it only saves "
    "work: a tile past the range would load its own rows of K and V, and has no blocks to use them",
    "kernels/attention_schedule.h: tiling.parts > 1": "it only saves work: every token's splits "
    "have room, and with one part no launch reads them",
    "kernels/attention_schedule.h: lesser(seen, reach)": "it only balances work: with any estimate "
    "the splits fit the list and cover the same keys, so only the order of a sum can change",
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
# Flags that are true of bad input, so that a guard is gone once they are false.
ALARMS = re.compile(r"\bconst bool overflows =")

TERM = r"(?:[\w.:]+(?:\[\d\][\w.]*)?(?:\(\))?)"
SUM = rf"{TERM}(?: [-+*/] {TERM})*"
CONSTANT = r"(?:\w+::)?k?[A-Z]\w*"
BARRIER = re.compile(r"(?:metal::)?\w+group_barrier\([^;]*\);|\b(?:synchronize|Slices::wait)\(\);")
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
            rejects = LEAVES.match(rest, found.end()) or ALARMS.search(line)
            yield found, "false" if rejects else "true"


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


MUTANTS = list(mutants())


@pytest.mark.parametrize("plan", WITNESSES, ids=lambda plan: f"{plan.kernel} {plan.schedule}")
def test_unmutated_kernels_pass(plan):
    assert first_failure(plan) is None


@pytest.mark.parametrize("mutant", MUTANTS, ids=lambda mutant: mutant.name)
def test_mutant_is_caught_or_harmless(mutant):
    plans = [plan for plan in WITNESSES if uses(plan, mutant.header)]
    assert plans, f"no witness uses {mutant.header}"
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
