"""An optimised function as a graph of instructions: who uses what, and where accesses point."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ..compiler.ir import LABEL, NAME, Function, callee

STACK, DEVICE, THREADGROUP, CONSTANT = 0, 1, 3, 4  # LLVM's address spaces
WIDEST_ACCESS = 16  # bytes

_FLAGS = (
    r"(?:(?:nsw|nuw|nusw|exact|disjoint|nneg|samesign|inbounds|contract|volatile|atomic"
    r"|fast|nnan|ninf|nsz|arcp|afn|reassoc) )*"
)
_INSTRUCTION = re.compile(rf"  (?:(%{NAME}) = )?(?:tail |notail )?([a-z]\w*) ?{_FLAGS}(.*)")
_VALUE = re.compile(rf"[%@]{NAME}")
_SCALAR = re.compile(r"(?:<(\d+) x )?\b(i\d+|half|bfloat|float|double|ptr)\b")
_SPACE = re.compile(r"ptr addrspace\((\d)\)")
_DEVICE_ORDERING = re.compile(r"(addrspace\(1\) \S+) monotonic")
_CONSTANT_OFFSET = re.compile(rf"getelementptr [a-z ]*\(i8, ptr [^@]*(@{NAME}), i64 (-?\d+)\)")
_POINTER_FIELDS = {
    "getelementptr": slice(1, 2),
    "select": slice(1, 3),
    **dict.fromkeys(("phi", "addrspacecast", "freeze"), slice(None)),
}
_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64, "ptr": 64}


@dataclass(eq=False)
class Instruction:
    block: str
    line: int  # in the function's body
    result: str
    opcode: str  # for a call, the function's name
    fields: list[str]  # what stands between its commas

    @property
    def operands(self) -> list[str]:
        """Each field's last word: a value's name or a literal."""
        return [field.rpartition(" ")[2] for field in self.fields]

    @property
    def values(self) -> list[str]:
        return _VALUE.findall(" ".join(self.fields))


class Type(NamedTuple):
    element: str
    lanes: int

    @classmethod
    def of(cls, field: str) -> "Type":
        found = _SCALAR.search(field)
        return cls(found[2], int(found[1] or 1)) if found else cls("i32", 1)

    @property
    def bits(self) -> int:
        return _BITS.get(self.element) or int(self.element[1:])


class Sum(NamedTuple):
    """An integer or an address: each value times its factor, plus a constant."""

    terms: frozenset[tuple[str, int]] = frozenset()
    constant: int = 0

    def plus(self, other: "Sum", factor: int = 1) -> "Sum":
        terms = defaultdict(int, self.terms)
        for value, times in other.terms:
            terms[value] += factor * times
        return Sum(frozenset(terms.items()), self.constant + factor * other.constant)


class Access(NamedTuple):
    instruction: Instruction
    field: int  # the one that holds the pointer
    space: int
    writes: bool
    address: Sum
    size: int

    @property
    def end(self) -> int:
        return self.address.constant + self.size

    @property
    def pointer(self) -> str:
        """With its type, but without attributes or an atomic's operation and ordering."""
        field = self.instruction.fields[self.field].removesuffix(" monotonic")
        field = field[field.index("ptr") :]
        return re.sub(r"(?:noundef|nonnull|align \d+|dereferenceable\(\d+\)) ", "", field)


class Graph:
    def __init__(self, function: Function, types: dict[str, str]) -> None:
        """`types` has the body of each named struct."""
        self.function = function
        self.types = types
        self.instructions = list(_parse(function))
        self.definitions = {each.result: each for each in self.instructions if each.result}
        self.users: dict[str, list[Instruction]] = defaultdict(list)
        for each in self.instructions:
            for value in each.values:
                self.users[value].append(each)
        self._sums: dict[str, Sum] = {}

    def runs(self) -> Iterator[list[Access]]:
        """Each basic block's accesses, joined where their bytes adjoin, and lowest first."""
        groups: dict[object, list[Access]] = defaultdict(list)
        barriers = 0
        for instruction in self.instructions:
            barriers += instruction.opcode == "__sim_barrier"
            for access in self._accesses(instruction):
                place = (instruction.block, barriers, access.writes, access.address.terms)
                groups[place].append(access)
        for group in groups.values():
            run: list[Access] = []
            for access in sorted(group, key=lambda each: each.address.constant):
                if run and access.address.constant > max(each.end for each in run):
                    yield run
                    run = []
                run.append(access)
            yield run

    def origins(self, pointer: str) -> set[str]:
        """A pointer, and the values that it may have been computed from, without its indices."""
        seen, pending = {pointer}, [pointer]
        while pending:
            source = self.definitions.get(pending.pop())
            if source is not None and source.opcode in _POINTER_FIELDS:
                fields = " ".join(source.fields[_POINTER_FIELDS[source.opcode]])
                fresh = {*_VALUE.findall(fields)} - seen
                seen |= fresh
                pending += fresh
        return seen

    def space_of(self, field: str) -> int:
        """Of a typed pointer. A generic one is in the space that it was cast from."""
        if not (space := _SPACE.search(field)):
            sources = map(self.definitions.get, sorted(self.origins(field.rpartition(" ")[2])))
            space = _SPACE.search(" ".join(" ".join(each.fields) for each in sources if each))
        return int(space[1]) if space else STACK

    def _accesses(self, instruction: Instruction) -> Iterator[Access]:
        opcode, fields = instruction.opcode, instruction.fields
        if opcode in ("load", "store"):
            size, pointers = self.layout(fields[0])[0], [(1, opcode == "store")]
        elif opcode in ("atomicrmw", "cmpxchg"):
            size, pointers = self.layout(fields[1])[0], [(0, True)]
        elif opcode.startswith("llvm.mem"):
            size = literal(instruction.operands[2]) or WIDEST_ACCESS
            pointers = [(0, True)] + [(1, False)] * ("memset" not in opcode)
        else:
            return
        for field, writes in pointers:
            pointer = fields[field]
            yield Access(
                instruction, field, self.space_of(pointer), writes, self.sum_of(pointer), size
            )

    def sum_of(self, field: str) -> Sum:
        """Takes it that no index wraps, as a compiler that merges accesses has to prove."""
        if offset := _CONSTANT_OFFSET.search(field):
            return Sum(frozenset({(offset[1], 1)}), int(offset[2]))
        value = field.partition(" to ")[0].rpartition(" ")[2]
        if (number := literal(value)) is not None:
            return Sum(constant=number)
        if value not in self._sums:
            source = self.definitions.get(value)
            self._sums[value] = (source and self._expanded(source)) or Sum(frozenset({(value, 1)}))
        return self._sums[value]

    def _expanded(self, source: Instruction) -> Sum | None:
        opcode, fields = source.opcode, source.fields
        if opcode in ("sext", "zext", "addrspacecast"):
            return self.sum_of(fields[0])
        if opcode == "add" or (opcode == "or" and "disjoint" in self.function.body[source.line]):
            return self.sum_of(fields[0]).plus(self.sum_of(fields[1]))
        if opcode in ("mul", "shl") and (factor := literal(source.operands[1])) is not None:
            return Sum().plus(self.sum_of(fields[0]), factor if opcode == "mul" else 1 << factor)
        if opcode in ("ashr", "lshr") and (amount := literal(source.operands[1])) is not None:
            terms, constant = self.sum_of(fields[0])
            if not any(each % 2**amount for each in (constant, *(times for _, times in terms))):
                shifted = frozenset((value, times >> amount) for value, times in terms)
                return Sum(shifted, constant >> amount)
        if opcode != "getelementptr":
            return None
        address = self.sum_of(fields[1])
        for index, stride, offset in self.steps(source):
            address = address.plus(self.sum_of(index), stride).plus(Sum(constant=offset))
        return address

    def steps(self, offset: Instruction) -> Iterator[tuple[str, int, int]]:
        """Each index of a getelementptr, with its stride in bytes, or else a member's offset."""
        type = f"[0 x {offset.fields[0]}]"
        for index in offset.fields[2:]:
            type = self.types.get(type, type)
            if array := re.fullmatch(r"[\[<]\d+ x (.*)[\]>]", type):
                type = array[1]
                yield index, self.layout(type)[0], 0
            else:
                type, start = self._members(type)[0][int(index.split()[-1])]
                yield index, 0, start

    def layout(self, type: str) -> tuple[int, int]:
        """Size and alignment, of the type that a field starts with."""
        if (name := _VALUE.match(type)) and name[0] in self.types:
            type = self.types[name[0]]
        if array := re.match(r"\[(\d+) x (.*)\]", type):
            size, alignment = self.layout(array[2])
            return int(array[1]) * size, alignment
        if type.startswith(("{", "<{")):
            return self._members(type)[1:]
        scalar = Type.of(type)
        size = -(-scalar.bits * scalar.lanes // 8)
        return size, size

    def _members(self, struct: str) -> tuple[list[tuple[str, int]], int, int]:
        """Each one's type and offset, then the struct's size and alignment."""
        members, end, widest = [], 0, 1
        for member in split(struct[struct.index("{") + 1 : struct.rindex("}")]):
            size, alignment = self.layout(member)
            alignment = 1 if struct.startswith("<") else alignment
            members.append((member, end + -end % alignment))
            end, widest = members[-1][1] + size, max(widest, alignment)
        return members, end + -end % widest, widest


def named_types(code: str) -> dict[str, str]:
    return dict(re.findall(rf"^(%{NAME}) = type (.*)$", code, re.MULTILINE))


def literal(operand: str) -> int | None:
    found = re.fullmatch(r"(-?\d+)\)?", operand)  # a splat ends in a bracket
    return int(found[1]) if found else None


def split(text: str) -> list[str]:
    """At the commas that no bracket or quote encloses."""
    fields, depth, start = [], 0, 0
    for token in re.finditer(r'"[^"]*"|[,()\[\]{}<>]', text):
        depth += (token[0] in "([{<") - (token[0] in ")]}>")
        if token[0] == "," and depth == 0:
            fields.append(text[start : token.start()].strip())
            start = token.end()
    return [*fields, text[start:].strip()] if text.strip() else []


def _parse(function: Function) -> Iterator[Instruction]:
    block = ""
    for line, text in enumerate(function.body):
        if label := LABEL.match(text):
            block = f"%{label[1]}"
        elif found := _INSTRUCTION.match(text):
            result, opcode, rest = found.groups("")
            rest = _DEVICE_ORDERING.sub(r"\1", rest)  # or it would be taken for the address
            if name := callee(text):
                opcode, rest = (
                    name,
                    rest[rest.index(f"@{name}(") + len(name) + 2 : rest.rindex(")")],
                )
            fields = [field for field in split(rest) if not field.startswith(("!", "align "))]
            yield Instruction(block, line, result, opcode, fields)
