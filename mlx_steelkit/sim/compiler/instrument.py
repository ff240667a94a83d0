"""Sends every memory access of a checked kernel through the runtime.

This happens before any optimisation, so a load whose value is never used is still checked.
"""

import itertools
import re
from collections.abc import Iterator

from .ir import NAME, Function, Module

_WRITES, _ATOMIC, _READS = 1, 2, 4  # as in runtime/worker.h
_RED_ZONE_WORDS = 8
_LINE = "%sim.line"  # where the thread keeps its source line

_POINTER = rf"ptr (?P<pointer>%{NAME}|null|inttoptr \([^()]*\))"
_ORDERING = r'(?: syncscope\("\w*"\))?(?: \w+)*, align (?P<align>\d+)'
_ACCESSES = {
    "load": (
        re.compile(rf"load (?:atomic |volatile )*(?P<type>.+), {_POINTER}{_ORDERING}"),
        _READS,
    ),
    "store": (
        re.compile(
            rf"store (?:atomic |volatile )*(?P<type>[\[{{<].*?[\]}}>]|%{NAME}|\w+) .+, "
            rf"{_POINTER}{_ORDERING}"
        ),
        _WRITES,
    ),
    "atomicrmw": (
        re.compile(rf"atomicrmw (?:volatile )?\w+ {_POINTER}, (?P<type>\w+) .*?{_ORDERING}"),
        _READS | _WRITES | _ATOMIC,
    ),
    "cmpxchg": (
        re.compile(rf"cmpxchg (?:weak |volatile )*{_POINTER}, (?P<type>\w+) .*?{_ORDERING}"),
        _READS | _WRITES | _ATOMIC,
    ),
}
_INSTRUCTION = re.compile(rf"  (?:(%{NAME}) = )?(\w+) ")
_BLOCK_OPERAND = re.compile(rf"(?<=\(|\s)ptr (?:align (?P<align>\d+) )?(?P<pointer>%{NAME}),")
_BLOCK_SIZE = re.compile(r", (i64 \S+), i1 ")
_FIELD = re.compile(rf"ptr (%{NAME}), i32 0, i32 \d+(?:, !|$)")
_LOCAL_ARRAY = re.compile(r"alloca (\[.*\]), align (\d+)")
_SIZES = {"ptr": 8, "half": 2, "bfloat": 2, "float": 4, "double": 8}


def instrument(module: Module) -> None:
    for function in module.functions:
        function.body = list(_Instrumenter(module).rewrite(function))
        if any(text.endswith(_LINE) for text in function.body):
            function.body.insert(1, f"  {_LINE} = call ptr @__sim_line()")
    module.declare(
        "ptr @__sim_access(ptr, i64, i32, i32, i32)",
        "void @__sim_mark_red_zone(ptr, i64, i1 zeroext)",
        "ptr @__sim_line()",
    )


class _Instrumenter:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.names = (f"%sim.{number}" for number in itertools.count())
        self.locals: set[str] = set()  # pointers to a whole local variable, or to a field of one
        self.local_this: set[str] = set()  # slots in which `this` is such a pointer
        self.red_zones: list[str] = []

    def rewrite(self, function: Function) -> Iterator[str]:
        for text in function.body:
            instruction = _INSTRUCTION.match(text)
            result, opcode = instruction.groups("") if instruction else ("", "")
            if opcode in _ACCESSES:
                yield from self._scalar_access(text, result, opcode)
            elif opcode == "alloca":
                yield from self._local(text, result)
            elif opcode == "call" and "@llvm.mem" in text:
                yield from self._block_access(text)
            else:
                yield from self._other(text, result, opcode)

    def _other(self, text: str, result: str, opcode: str) -> Iterator[str]:
        if opcode == "getelementptr":
            field = _FIELD.search(text)
            if result and field and field[1] in self.locals:
                self.locals.add(result)
        elif opcode == "ret":
            yield from (_mark(zone, "false") for zone in self.red_zones)
        elif (opcode == "call" or "!llvm.loop" in text) and (line := self.module.line(text)):
            # So that a hang, a crash or a fault inside the library has a line.
            yield f"  store volatile i32 {line}, ptr {_LINE}"
        yield text

    def _local(self, text: str, result: str) -> Iterator[str]:
        self.locals.add(result)
        array = _LOCAL_ARRAY.search(text)
        if not array or int(array[2]) > 8 * _RED_ZONE_WORDS:
            yield text
            return
        whole, after, zone = next(self.names), next(self.names), f"[{_RED_ZONE_WORDS} x i64]"
        layout = f"{{ {zone}, {array[1]}, {zone} }}"
        yield f"  {whole} = alloca {layout}, align {max(int(array[2]), 8)}"
        yield f"  {result} = getelementptr {layout}, ptr {whole}, i32 0, i32 1"
        yield f"  {after} = getelementptr {layout}, ptr {whole}, i32 0, i32 2"
        yield from (_mark(whole, "true"), _mark(after, "true"))
        self.red_zones += (whole, after)

    def _scalar_access(self, text: str, result: str, opcode: str) -> Iterator[str]:
        pattern, mode = _ACCESSES[opcode]
        access = pattern.search(text)
        if access is None:  # one of the kernel's own constants, by name
            yield text
        elif (pointer := access["pointer"]) in self.locals:
            if pointer in self.local_this:
                self.locals.add(result)
            elif pointer.startswith("%this.addr") and text.split()[2][:-1] in self.locals:
                self.local_this.add(pointer)
            yield text
        else:
            mode |= _ATOMIC * (f"{opcode} atomic " in text)
            yield from self._checked(text, [(access, mode)], _size_of(access["type"]))

    def _block_access(self, text: str) -> Iterator[str]:
        """memcpy, memmove or memset. The source is checked before the destination."""
        size = _BLOCK_SIZE.search(text)
        assert size, text
        operands = [
            (operand, _WRITES if text[operand.start() - 1] == "(" else _READS)
            for operand in _BLOCK_OPERAND.finditer(text)
            if operand["pointer"] not in self.locals
        ]
        yield from self._checked(text, operands[::-1], size[1])

    def _checked(
        self, text: str, operands: list[tuple[re.Match[str], int]], size: str
    ) -> Iterator[str]:
        line = self.module.line(text)
        for operand, mode in operands:
            address, (start, stop) = next(self.names), operand.span("pointer")
            yield (
                f"  {address} = call ptr @__sim_access(ptr {operand['pointer']}, {size}, "
                f"i32 {mode}, i32 {operand['align'] or 1}, i32 {line})"
            )
            text = text[:start] + address + text[stop:]
        yield text


def _mark(zone: str, live: str) -> str:
    return f"  call void @__sim_mark_red_zone(ptr {zone}, i64 {_RED_ZONE_WORDS}, i1 zeroext {live})"


def _size_of(type: str) -> str:
    if type in _SIZES:
        return f"i64 {_SIZES[type]}"
    if type[0] == "i":
        return f"i64 {-(-int(type[1:]) // 8)}"
    return f"i64 ptrtoint (ptr getelementptr ({type}, ptr null, i32 1) to i64)"
