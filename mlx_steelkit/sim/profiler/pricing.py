"""Turns each basic block of an optimised function into the instructions an Apple GPU would issue.

Most IR instructions are one of the classes in rates.py, for each lane of a vector. These are not:

- What depends on `constant` inputs alone is free. The GPU computes it once, before the kernel.
- So is a thread's position, which the simulator computes and a GPU supplies.
- A product joins the sum that it feeds, and a comparison the select or branch.
- Accesses to adjacent bytes are one, and only the first one's address is computed.
- An access adds a 32-bit index to its pointer by itself.
- Registers are 16 bits wide, so taking half of a word is free, and so is reading a half as a float.
- A local variable with no variable index is in registers, and tensor operations are priced apart.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ..compiler.ir import TARGET
from . import dataflow
from .dataflow import Access, Graph, Instruction, Type, literal

_FREE = {
    *("phi", "alloca", "bitcast", "addrspacecast", "ptrtoint", "inttoptr", "freeze", "fneg"),
    *("trunc", "zext", "sext", "insertelement", "extractelement", "shufflevector"),
    *("insertvalue", "extractvalue", "ret", "unreachable", "load", "store"),
    *("fabs", "memcpy", "memmove", "memset", "lifetime", "assume", "experimental", "trap"),
}
_CLASSES = {
    name: kind
    for kind, names in {
        "float": "fadd fsub fmul fcmp fma fmuladd maxnum minnum maximum minimum copysign is ldexp",
        "integer": "add sub and or xor icmp select smin smax umin umax abs uadd usub sadd ssub",
        "shift": "shl lshr ashr fshl fshr ctlz cttz ctpop bitreverse bswap",
        "multiply": "mul",
        "convert": "sitofp uitofp fptosi fptoui floor ceil rint round",
        "exp2": "exp exp2 exp10 log log2 log10",
        "divide": "fdiv sqrt",
        "branch": "switch",
        "barrier": "__sim_barrier __sim_simd_barrier",
        "shuffle": "__sim_ballot",
        "reduce": "__sim_combine __sim_reduce",
        "mma": "__sim_mma",
    }.items()
    for name in names.split()
}
_DIVISIONS = ("udiv", "sdiv", "urem", "srem")
_SPACES = {dataflow.THREADGROUP: "threadgroup", dataflow.STACK: "stack"}
# Of __sim_query: the sizes of the grid and of a threadgroup.
_UNIFORM_QUERIES = ("0", "1", "2")
# The simulator's own bookkeeping.
_UNPRICED_HOOKS = ("__sim_enter", "__sim_leave")


class Priced(NamedTuple):
    instructions: dict[str, Counter[str]]  # of each class, by block
    runs: list[list[Access]]  # those in device or threadgroup memory


def price(graph: Graph) -> Priced:
    return _Pricer(graph).price()


def extent(run: list[Access]) -> int:
    return max(access.end for access in run) - run[0].address.constant


def _name(instruction: Instruction) -> str:
    """Of an intrinsic, without its prefix and types."""
    words = instruction.opcode.split(".")
    return words[1] if words[0] == "llvm" else words[0]


class _Pricer:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.uniform = _uniform_values(graph)
        self.positions = _positions(graph)
        self.fused: set[str] = set()  # into their one user
        self.addresses: set[tuple[Instruction, int]] = set()  # the fields that a GPU computes

    def price(self) -> Priced:
        blocks: dict[str, Counter[str]] = defaultdict(Counter)
        runs = []
        for run in self.graph.runs():
            first = run[0]
            in_registers = first.space == dataflow.STACK and len(first.address.terms) == 1
            is_preloaded = first.instruction.result in self.uniform or (
                first.space == dataflow.CONSTANT and not first.instruction.result
            )
            if in_registers or is_preloaded:
                continue
            self.addresses.add((first.instruction, first.field))
            count = -(-extent(run) // dataflow.WIDEST_ACCESS)
            blocks[first.instruction.block][_SPACES.get(first.space, "device")] += count
            runs += [run] if first.space in (dataflow.DEVICE, dataflow.THREADGROUP) else []
        for instruction in reversed(self._live()):  # users first, since they absorb operands
            if instruction.result not in self.fused and instruction.result not in self.positions:
                for kind, count in self._classes(instruction):
                    blocks[instruction.block][kind] += count
        return Priced(blocks, runs)

    def _is_uniform(self, operand: str) -> bool:
        return operand not in self.graph.definitions or operand in self.uniform

    def _live(self) -> list[Instruction]:
        """Those that an effect needs, and that differ between threads."""
        live = {each for each in self.graph.instructions if _has_effect(each)}
        pending = list(live)
        while pending:
            for value in self._needs(pending.pop()):
                source = self.graph.definitions.get(value)
                if source and source not in live and value not in self.uniform:
                    live.add(source)
                    pending.append(source)
        return [each for each in self.graph.instructions if each in live]

    def _needs(self, instruction: Instruction) -> list[str]:
        operands = instruction.operands
        if instruction.opcode in ("load", "store") or instruction.opcode.startswith("llvm.mem"):
            pointers = [at for at in (0, 1) if (instruction, at) in self.addresses]
            stored = instruction.opcode == "store"
            return [operands[at] for at in pointers] + operands[:1] * stored
        if instruction.opcode == "__sim_shuffle" and operands[2] == "false":
            return operands[:1]  # the instruction finds its own source lane
        return instruction.values

    def _source(self, operand: str, *opcodes: str) -> Instruction | None:
        source = self.graph.definitions.get(operand)
        return source if source and source.opcode in opcodes else None

    def _absorb(self, user: Instruction, operands: list[str], *opcodes: str) -> bool:
        """Fuses into `user` one of these operands, if such an instruction makes it for it alone."""
        for operand in operands:
            source = self._source(operand, *opcodes)
            is_free = operand in self.uniform or operand in self.positions
            is_beside = source and source.block == user.block and not is_free
            if is_beside and self.graph.users[operand] == [user]:
                self.fused.add(operand)
                return True
        return False

    def _classes(self, instruction: Instruction) -> Iterator[tuple[str, int]]:
        name, operands = _name(instruction), instruction.operands
        typed = instruction.fields[name == "select"] if instruction.fields else ""
        type = Type.of(typed)
        if name in ("fpext", "fptrunc"):
            yield "bfloat", type.lanes * ("bfloat" in re.sub(r"%\S+", "", typed))
        elif name == "br":
            if len(operands) == 3 and not self._is_in_tensor_operation(operands[0]):
                yield "branch", 1
            self._absorb(instruction, operands[:1], "icmp", "fcmp")
        elif name == "getelementptr":
            yield from self._offset(instruction)
        elif name == "__sim_shuffle":
            varies = operands[2] != "false" and not self._is_uniform(operands[1])
            yield "indexed shuffle" if varies else "shuffle", 1
        elif name in _DIVISIONS:
            yield from self._division(instruction, type)
        elif name in _CLASSES:
            yield from self._arithmetic(instruction, _CLASSES[name], type)
        elif name in ("atomicrmw", "cmpxchg", "fence") or name.startswith("__sim_"):
            return
        elif name not in _FREE:
            yield "library", type.lanes

    def _arithmetic(
        self, instruction: Instruction, kind: str, type: Type
    ) -> Iterator[tuple[str, int]]:
        name, operands = _name(instruction), instruction.operands
        if name.startswith("__sim_") or name == "switch":
            yield kind, 1
            return
        amount = literal(operands[1]) if len(operands) > 1 else None
        if name in ("fadd", "fsub"):
            self._absorb(instruction, operands, "fmul")
        elif name == "select":
            self._absorb(instruction, operands[:1], "icmp", "fcmp")
            kind = "float" if type.element in ("float", "half") else kind
        elif name == "and" and amount in (0xFFFF, 0xFFFFFFFF):
            return
        elif name == "and" and amount and amount > 0 and amount & (amount + 1) == 0:
            shift = self._source(operands[0], "lshr")
            if shift and not self._is_move(shift) and self._absorb(instruction, operands, "lshr"):
                kind = "shift"
        elif kind == "shift" and self._is_move(instruction):
            return
        elif name == "shl" and amount is not None and amount <= 4:
            kind, name = "integer", "add"  # an add shifts one operand by up to 4
        elif name == "add" and type.bits <= 32 and self._absorb(instruction, operands, "mul"):
            kind = "multiply"
        if type.bits <= 32 or kind not in ("integer", "shift", "multiply"):
            yield kind, type.lanes
        elif name == "mul":
            yield "multiply32x32" if all(map(self._is_narrow, operands)) else "multiply64", 1
        elif name in ("add", "sub"):
            yield "add64", type.lanes
        else:
            yield kind, 2 * type.lanes

    def _is_move(self, shift: Instruction) -> bool:
        amount = literal(shift.operands[1]) if shift.opcode in ("shl", "lshr") else None
        return amount is not None and amount % 16 == 0

    def _is_narrow(self, operand: str) -> bool:
        """Whether a 64-bit value is a 32-bit one, extended."""
        if choice := self._source(operand, "select"):
            return all(map(self._is_narrow, choice.operands[1:]))
        if cut := self._source(operand, "ashr", "lshr", "and"):
            return literal(cut.operands[1]) == (0xFFFFFFFF if cut.opcode == "and" else 32)
        return literal(operand) is not None or self._source(operand, "sext", "zext") is not None

    def _division(self, instruction: Instruction, type: Type) -> Iterator[tuple[str, int]]:
        divisor, words = literal(instruction.operands[1]), -(-type.bits // 32)
        if divisor is None:
            yield "integer divide", words * words
        elif divisor & (divisor - 1):
            yield from (("multiply32x32", words * words), ("shift", words))
        else:  # signed, or the optimiser would have shifted
            yield from (("shift", words), ("integer", 2 * words))

    def _offset(self, offset: Instruction) -> Iterator[tuple[str, int]]:
        steps = [
            (index.split()[-1], stride)
            for index, stride, _ in self.graph.steps(offset)
            if literal(index.split()[-1]) is None
        ]
        is_wide = self.graph.space_of(offset.fields[1]) in (dataflow.DEVICE, dataflow.CONSTANT)
        for index, stride in steps:
            if stride & (stride - 1) and index not in self.uniform:
                yield "multiply", 1
        if not self._is_only_accessed(offset):
            yield "add64" if is_wide else "integer", max(1, len(steps))
        elif is_wide:
            wide = [x for x, _ in steps if not self._is_narrow(x) and x not in self.uniform]
            yield "add64", max(len(wide), len(steps) - 1, 0)
        else:
            yield "integer", len(steps) - (bool(steps) and self._is_uniform(offset.operands[1]))

    def _is_only_accessed(self, offset: Instruction) -> bool:
        """Perhaps after a constant offset."""
        return all(
            user.opcode in ("load", "store")
            or user.opcode.startswith("llvm.mem")
            or (
                user.opcode in ("getelementptr", "addrspacecast")
                and all(literal(index) is not None for index in user.operands[2:])
                and self._is_only_accessed(user)
            )
            for user in self.graph.users[offset.result]
        )

    def _is_in_tensor_operation(self, condition: str) -> bool:
        """The simulator's one lane that does a collective's work is chosen by such a branch."""
        test = self._source(condition, "icmp")
        return bool(test and self._source(test.operands[0], "__sim_gather"))


def _has_effect(instruction: Instruction) -> bool:
    if instruction.opcode in _UNPRICED_HOOKS:
        return False
    effects = ("atomicrmw", "cmpxchg", "__sim_barrier", "__sim_simd_barrier")
    return not instruction.result or instruction.opcode in effects


def _positions(graph: Graph) -> set[str]:
    """What msl/launch.h makes of the hook's answers alone, for a position along each axis."""
    found: set[str] = set()
    for each in graph.instructions:
        is_step = each.opcode in ("freeze", "udiv", "urem", "mul", "add", "sub")
        if each.opcode == "__sim_query" or (is_step and found.issuperset(each.operands)):
            found.add(each.result)
    return found


def _uniform_values(graph: Graph) -> set[str]:
    """Those that follow from `constant` inputs and the launch's sizes, outside any loop."""
    exits = {each.block: each for each in graph.instructions}
    entrances = defaultdict(list)
    for block, last in exits.items():
        for target in TARGET.findall(" ".join(last.fields)):
            entrances[f"%{target}"].append(block)
    uniform: set[str] = set()

    def are_uniform(values: list[str]) -> bool:
        return all(value in uniform or value not in graph.definitions for value in values)

    def is_reached_uniformly(block: str) -> bool:
        """Judged by the nearest branches that lead there."""
        near = [*entrances[block]]
        near += [far for each in near if len(exits[each].fields) == 1 for far in entrances[each]]
        return all(are_uniform(exits[each].values) for each in near)

    def follows(each: Instruction) -> bool:
        if each.opcode == "__sim_query":
            return each.operands[0] in _UNIFORM_QUERIES
        if each.opcode.startswith(("__sim_", "atomic", "cmpxchg", "alloca")):
            return False
        if each.opcode == "load" and graph.space_of(each.fields[1]) != dataflow.CONSTANT:
            return False
        return are_uniform(each.values) and (
            each.opcode != "phi" or is_reached_uniformly(each.block)
        )

    rest = list(graph.definitions.values())
    while True:
        known = len(uniform)
        uniform.update(each.result for each in rest if follows(each))
        if len(uniform) == known:
            return uniform
        rest = [each for each in rest if each.result not in uniform]
