"""Places a kernel's threadgroup variables, and holds them to Metal's limit."""

import re
from typing import NamedTuple

from ..abi import MAX_VARIABLES
from .diagnostics import Finding
from .ir import Module

LIMIT = 32768
# Kernels cast threadgroup arrays to vectors freely, so none starts less aligned than this.
_ALIGNMENT = 16
_ALLOCATION = re.compile(r"(@__sim_threadgroup\(i32 [a-z ]*)(\d+)((?:, i64 [a-z ]*\d+){3})")


class Variable(NamedTuple):
    """Sizes are in bytes; `item_size` is the unit of the indices in fault reports."""

    name: str
    offset: int
    size: int
    item_size: int


def place(module: Module, declared: list[tuple[str, int]]) -> tuple[list[Variable], list[Finding]]:
    """Renumbers the variables that were instantiated from 0, in order of their offsets."""
    variables: list[Variable] = []
    findings = []
    used = end = 0
    for function in module.functions:
        for at, text in enumerate(function.body):
            if "@__sim_threadgroup(" not in text or not (call := _ALLOCATION.search(text)):
                continue
            name, line = declared[int(call[2])]
            size, alignment, item_size = map(int, re.findall(r" (\d+)", call[3]))
            function.body[at] = f"{text[: call.end(1)]}{len(variables)}{text[call.end(2) :]}"
            offset = _round_up(end, max(alignment, _ALIGNMENT))
            variables.append(Variable(name, offset, size, item_size))
            used, end = _round_up(used, alignment) + size, offset + size
            if used > LIMIT:
                message = f"'{name}' brings threadgroup memory to {used} bytes"
                findings.append(Finding(line, f"{message}, and Metal allows {LIMIT}"))
            elif len(variables) > MAX_VARIABLES:
                message = f"the simulator takes at most {MAX_VARIABLES} threadgroup variables"
                findings.append(Finding(line, message))
    return variables, findings


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
