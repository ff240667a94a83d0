"""Runs optimised code on this CPU, and counts how often each thread enters each basic block.

Threadgroups run one at a time, so their variables can stay the plain globals that they are.
"""

import ctypes
import functools
import math
import re
from typing import NamedTuple

import numpy as np

from .. import abi, faults, launcher, workers
from ..compiler import build, ir, optimise, toolchain
from ..launcher import Dispatch
from ..places import Places
from ..run import MacOS, Run
from ..signature import Signature
from . import dataflow, pricing
from .rates import RATES

_LANES = 32
_TARGET_LINES = re.compile(r'^target .*\n| "(?:target-\w+|probe-stack)"="[^"]*"', re.MULTILINE)
_VARIABLE = re.compile(r"^@(\S+) = internal (.*addrspace\(3\) global (.*))$", re.MULTILINE)


class Counts(NamedTuple):
    """Of one threadgroup."""

    instructions: np.ndarray  # by simdgroup and class, in the order of RATES
    threadgroup_bytes: np.ndarray  # read, and written
    report: abi.Report  # device bytes and MMA work


class CountingBuild:
    def __init__(self, signature: Signature, macos: MacOS, places: Places) -> None:
        self.kernel = optimise.kernel(signature, macos, places)
        module, types = ir.Module(self.kernel.code), dataflow.named_types(self.kernel.code)
        blocks: list[tuple[list[int], list[int]]] = []
        for function in module.functions:
            blocks += _instrument(graph := dataflow.Graph(function, types), len(blocks))
        self.issued = np.array([issued for issued, _ in blocks])  # by block and class
        self.moved = np.array([moved for _, moved in blocks])  # in threadgroup memory

        module.declare(
            "void @__sim_count_block(i32)",
            "void @__sim_touch(ptr addrspace(1), i64, i1 zeroext)",
            "void @__sim_check_store(ptr addrspace(1), i64)",
            "ptr @__sim_buffer(i32)",
        )
        code = _TARGET_LINES.sub("", module.render(metadata=False)) + _entry(signature)
        sizes = {name: graph.layout(type)[0] for name, _, type in _VARIABLE.findall(code)}
        code = _VARIABLE.sub(r"@\1 = \2", code)  # exported, to learn their addresses
        path = build.entry(".so", code, toolchain.host())
        if not build.is_intact(path):
            build.link(code, True, toolchain.host(), path)
        self.library = workers.load(path)
        self.module = build.Module(path, [], self.kernel.listing)
        self.variables = [
            abi.Region(ctypes.addressof(ctypes.c_char.in_dll(self.library, name)), size)
            for name, size in sizes.items()
        ]


counting_build = functools.lru_cache(maxsize=64)(CountingBuild)


class Counter:
    """Counts threadgroups of one launch."""

    def __init__(self, built: CountingBuild, dispatch: Dispatch) -> None:
        self._built, self._dispatch, self._run = built, dispatch, Run(checked=False)
        job, self._alive = launcher.prepare_job(dispatch, built.module, built.library, self._run)
        self._job = job
        self._entries = np.zeros((len(built.issued), abi.MAX_THREADS), np.uint32)
        job.entries = self._entries.ctypes.data
        outputs = [abi.Region(view.address, view.array.nbytes) for view in dispatch.outputs]
        job.writable_count = len(writable := outputs + built.variables)
        job.writable = (abi.Region * len(writable))(*writable)
        self._marks = []
        for buffer in job.buffers[: job.buffer_count]:
            self._marks.append(np.zeros(-((buffer.begin - buffer.end) // abi.GRANULE), np.uint8))
            buffer.marks = self._marks[-1].ctypes.data

    def count(self, group: int) -> Counts:
        """Runs the threadgroup with that linear index."""
        job, dispatch, run = self._job, self._dispatch, self._run
        job.chosen, job.group_count = (ctypes.c_uint64 * 1)(group), 1
        job.next = job.stop = 0
        self._entries[:] = 0
        (report,) = workers.execute(job, run.timeout)
        if report.fault.kind:
            raise faults.Reporter(dispatch, self._built.module, job, run).fault(report.fault)

        simdgroups = -(-math.prod(dispatch.threadgroup) // _LANES)
        by_lane = self._entries[:, : simdgroups * _LANES].reshape(-1, simdgroups, _LANES)
        # A simdgroup issues a block as often as its busiest lane enters it.
        issued = by_lane.max(2).T.astype(np.int64) @ self._built.issued
        per_load = _LANES * dataflow.WIDEST_ACCESS
        issued[:, list(RATES).index("tensor load")] = report.tensor_read // (per_load * simdgroups)
        return Counts(issued, by_lane.sum((1, 2), np.int64) @ self._built.moved, report)

    def touched(self) -> list[tuple[int, int]]:
        """For each buffer, the bytes that were touched so far, and its size."""
        return [
            (abi.GRANULE * int(np.count_nonzero(marks)), abi.GRANULE * len(marks))
            for marks in self._marks
        ]


def _instrument(graph: dataflow.Graph, first: int) -> list[tuple[list[int], list[int]]]:
    """Returns each block's instructions and threadgroup bytes. Blocks are numbered from `first`."""
    priced, body = pricing.price(graph), graph.function.body
    starts: dict[str, int] = {}
    for each in graph.instructions:
        if each.opcode != "phi":
            starts.setdefault(each.block, each.line)

    moved = {block: [0, 0] for block in starts}
    for run in priced.runs:
        for store in (each for each in run if each.writes):
            line = store.instruction.line
            body[line] = f"{_check(store)}\n{body[line]}"
        access, size = run[0], pricing.extent(run)
        if access.space == dataflow.THREADGROUP:
            moved[access.instruction.block][access.writes] += size
        else:
            arguments = f"{access.pointer}, i64 {size}, i1 zeroext {str(access.writes).lower()}"
            line = access.instruction.line
            body[line] = f"  call void @__sim_touch({arguments})\n{body[line]}"
    for number, line in enumerate(starts.values(), first):
        body[line] = f"  call void @__sim_count_block(i32 {number})\n{body[line]}"
    return [
        ([priced.instructions[block][kind] for kind in RATES], moved[block]) for block in starts
    ]


def _check(store: dataflow.Access) -> str:
    """A memset or a memcpy may have a length that only the running kernel knows."""
    is_block = store.instruction.opcode.startswith("llvm.mem")
    size = store.instruction.fields[2] if is_block else f"i64 {store.size}"
    return f"  call void @__sim_check_store({store.pointer}, {size})"


def _entry(signature: Signature) -> str:
    lines, arguments = [], []
    for index, parameter in enumerate(signature.parameters):
        space = dataflow.DEVICE if parameter.space == "device" else dataflow.CONSTANT
        lines += [
            f"  %p{index} = call ptr @__sim_buffer(i32 {index})",
            f"  %q{index} = addrspacecast ptr %p{index} to ptr addrspace({space})",
        ]
        arguments.append(f"ptr addrspace({space}) %q{index}")
    call = f"  call void @entry({', '.join(arguments)})"
    return "\n".join(["define void @__sim_entry() {", *lines, call, "  ret void", "}", ""])
