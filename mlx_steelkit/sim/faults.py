"""Puts the runtime's faults into words."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from . import abi
from .abi import FaultKind
from .compiler.build import Module
from .errors import KernelFault, Triple
from .places import Place
from .run import Run
from .signature import Parameter

if TYPE_CHECKING:
    from .launcher import Dispatch

# KernelFault.kind, where it is not the runtime's own name.
_PUBLIC_KINDS = {
    FaultKind.ARRAY_INDEX: "out-of-bounds",
    FaultKind.LOCAL_OVERRUN: "out-of-bounds",
    FaultKind.DIVERGENT_COLLECTIVE: "divergent-simdgroup",
    FaultKind.NOT_UNIFORM: "divergent-simdgroup",
    FaultKind.LIBRARY: "invalid-argument",
    FaultKind.INTERRUPTED: "timeout",
}
_STRONG_ORDER = re.compile(r"\bmemory_order_(?:acquire|release|acq_rel|seq_cst)\b")


class _Memory(NamedTuple):
    """The element that a fault touched, and the valid indices."""

    name: str
    space: str
    element: int
    valid: range


@dataclass
class Reporter:
    dispatch: "Dispatch"
    module: Module
    job: abi.Job
    run: Run

    @property
    def kernel(self) -> str:
        return self.dispatch.signature.definition.name

    def fault(self, fault: abi.Fault) -> KernelFault:
        kind = FaultKind(fault.kind)
        name = _PUBLIC_KINDS.get(kind, kind.name.lower().replace("_", "-"))
        memory = self._memory(fault)
        lines = [f"{name} in kernel '{self.kernel}': {self._explain(fault, memory)}"]
        for party in (fault.party, fault.other):
            if party.thread != abi.UNKNOWN:
                lines.append(self._describe(party))
        if kind in (FaultKind.RACE, FaultKind.UNINITIALISED) and self._orders_by_atomics():
            lines.append(
                "  The simulator lacks ordering by fences and atomics. If the kernel relies on "
                "that, use Run(checked=False)."
            )
        if self.job.entries:
            lines.append("  The profiler checks little. Call it without sk.profile to learn more.")
        elif not self.run.checked:
            lines.append("  A checked run says more.")
        place = self._place(fault.party)
        return KernelFault(
            "\n".join(lines),
            name,
            self.kernel,
            file=place.file if place else None,
            line=place.line if place else None,
            threadgroup=self._position(fault.party),
            thread=fault.party.thread,
            buffer=memory.name if memory else None,
            index=memory.element if memory else None,
        )

    def unwritten(self, output: Parameter, runs: Sequence[range]) -> KernelFault:
        array = self.dispatch.outputs[output.operand].array
        first, shape = runs[0].start, array.shape
        position = tuple(first // math.prod(shape[i + 1 :]) % size for i, size in enumerate(shape))
        message = (
            f"unwritten in kernel '{self.kernel}': {sum(map(len, runs))} of the {array.size} "
            f"elements of '{output.name}' were never written, from index {first}, {position}\n"
            "  If that is intended, pass init_value, or use Run(allow_unwritten=True)."
        )
        return KernelFault(message, "unwritten", self.kernel, buffer=output.name, index=first)

    def _orders_by_atomics(self) -> bool:
        return any(_STRONG_ORDER.search(line[2]) for line in self.module.listing.lines)

    def _explain(self, fault: abi.Fault, memory: _Memory | None) -> str:
        access = "write" if fault.party.writes else "read"
        thread, other = f"thread {fault.party.thread}", f"thread {fault.other.thread}"
        if memory:
            return self._explain_access(fault, memory, f"{thread} {access}s", other)
        match fault.kind:
            case FaultKind.LOCAL_OVERRUN:
                return f"{thread} {access}s past the end or before the start of a local array"
            case FaultKind.DIVERGENT_BARRIER:
                return f"{thread} waits at a barrier that {other} does not reach with it"
            case FaultKind.DIVERGENT_COLLECTIVE if fault.other.thread == abi.UNKNOWN:
                return "a matrix operation needs 32 lanes, and this simdgroup has fewer"
            case FaultKind.DIVERGENT_COLLECTIVE:
                return f"{thread} is at a matrix operation that {other} does not reach with it"
            case FaultKind.NOT_UNIFORM:
                return f"{thread} and {other} differ in an argument that all lanes must share"
            case FaultKind.DIVISION_BY_ZERO:
                return f"{thread} divides an integer by zero"
            case FaultKind.WILD_POINTER:
                return f"{thread} follows a pointer into no buffer ({fault.offset % 2**64:#x})"
            case FaultKind.STACK_OVERFLOW:
                return f"{thread} needs more than 150 KB for its calls and local variables"
            case FaultKind.TRAP:
                return f"{thread} reached a trap, or the end of a function that returns a value"
            case FaultKind.INTERRUPTED:
                text = f"a threadgroup ran for more than {self.run.timeout:g} s."
                advice = " If it is not in an endless loop, raise Run's timeout."
                return text if self.job.entries else text + advice
        return fault.text.decode(errors="replace")

    def _explain_access(self, fault: abi.Fault, memory: _Memory, action: str, other: str) -> str:
        action += f" {memory.name}[{memory.element}]"
        valid = f"indices {memory.valid.start} to {memory.valid.stop - 1}"
        extent = valid if memory.valid else "no elements"
        match fault.kind:
            case FaultKind.ARRAY_INDEX:
                return f"index {memory.element} of '{memory.name}', which has {extent}"
            case FaultKind.OUT_OF_BOUNDS:
                return f"{action} ({fault.size} bytes), and that {memory.space} array has {extent}"
            case FaultKind.MISALIGNED:
                return f"{action} as {fault.size} bytes that must be {fault.alignment}-byte aligned"
            case FaultKind.READ_ONLY:
                return f"{action}, which is an input"
            case FaultKind.UNINITIALISED if memory.space == "threadgroup":
                return f"{action} before any thread has written it. Is a barrier missing?"
            case FaultKind.UNINITIALISED:
                return f"{action} before any thread has written it. Is init_value missing?"
        action += f", which {other} {'wrote' if fault.other.writes else 'read'}"
        if fault.other.group != fault.party.group:
            return f"{action} from another threadgroup"
        return f"{action}, with no mem_{memory.space} barrier in between"

    def _memory(self, fault: abi.Fault) -> _Memory | None:
        if fault.kind == FaultKind.ARRAY_INDEX:
            text = self.module.listing.code(fault.party.line)[max(fault.column - 1, 0) :]
            name = re.match(r"[\w.]+(?:->[\w.]+)*", text)
            length = re.search(r"\[(\d+)\]", fault.text.decode(errors="replace"))
            valid = range(int(length[1]) if length else 0)
            return _Memory(name[0] if name else "array", "thread", fault.offset, valid)
        if fault.slot == abi.UNKNOWN:
            return None
        if fault.slot < abi.MAX_BUFFERS:
            parameter = self.dispatch.signature.parameters[fault.slot]
            buffer = self.job.buffers[fault.slot]
            item = buffer.item_size
            valid = range(buffer.begin // item, buffer.end // item)
            return _Memory(parameter.name, parameter.space, fault.offset // item, valid)
        variable = self.module.variables[fault.slot - abi.MAX_BUFFERS]
        item = variable.item_size
        valid = range(variable.size // item)
        return _Memory(variable.name, "threadgroup", fault.offset // item, valid)

    def _describe(self, party: abi.Party) -> str:
        who = f"  thread {party.thread} of threadgroup {self._position(party)}"
        place = self._place(party)
        return f"{who}, at {place}\n      {place.text}" if place else who

    def _place(self, party: abi.Party) -> Place | None:
        if not party.line:
            return None
        return self.dispatch.places.resolve(self.module.listing.place(party.line))

    def _position(self, party: abi.Party) -> Triple:
        x, y, _ = self.dispatch.groups
        return party.group % x, party.group // x % y, party.group // (x * y)
