"""Reasons to refuse a kernel, from clang or from our own rules."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from ..errors import CompileError
from ..places import Place, Places
from .gaps import explained
from .tokens import Listing, Source

# The preamble numbers its lines from here, which tells them from the kernel's.
PREAMBLE_LINE = 1_000_000
_SHOWN = 8
_GENERATED = ("<signature>", "<generated>")

_MESSAGE = re.compile(
    r"^(.*?):(\d+):(\d+):((?:\{[\d:-]+\})*):? (?:fatal )?(error|note): (.*)$", re.MULTILINE
)
_RANGE = re.compile(r"\{(\d+):(\d+)-(\d+):(\d+)\}")
_METAL_SPELLINGS = {
    "__global": "device",
    "__local": "threadgroup",
    "__constant": "constant",
    "__generic": "thread",
    "__private": "thread",
    "__bf16": "bfloat",
    "__vec": "vec",
}


class Finding(NamedTuple):
    """An error at a line of the listing."""

    line: int
    message: str


@dataclass
class Diagnostic:
    """One of clang's errors. A range is (line, column, last line, column past the end)."""

    file: str
    line: int
    column: int
    ranges: list[tuple[int, ...]]
    message: str
    notes: list["Diagnostic"] = field(default_factory=list)


class Refusal(Exception):
    """A CompileError that does not know yet which kernel and Python file it belongs to."""

    def __init__(self, errors: list[tuple[Place, str]]) -> None:
        self.errors = errors

    @classmethod
    def of(cls, findings: list[Finding], listing: Listing) -> "Refusal":
        return cls([(listing.place(line), message) for line, message in dict.fromkeys(findings)])

    def as_error(self, kernel: str, places: Places) -> CompileError:
        errors = [(places.resolve(place), message) for place, message in self.errors]
        lines = [f"kernel '{kernel}' does not compile:"]
        for place, message in errors[:_SHOWN]:
            lines.append(f"{place}: {explained(in_metal_terms(message))}")
            lines += [f"    {place.text[:200]}"] if place.text else []
        if len(errors) > _SHOWN:
            lines.append(f"and {len(errors) - _SHOWN} more")
        return CompileError("\n".join(lines), errors[0][0].file, errors[0][0].line)


def parse(output: str) -> list[Diagnostic]:
    errors: list[Diagnostic] = []
    for file, line, column, ranges, level, message in _MESSAGE.findall(output):
        spans = [tuple(map(int, span)) for span in _RANGE.findall(ranges)]
        diagnostic = Diagnostic(file, int(line), int(column), spans, message)
        if level == "error":
            errors.append(diagnostic)
        elif errors:
            errors[-1].notes.append(diagnostic)
    return errors


def finding(error: Diagnostic, library_lines: set[int]) -> Finding:
    """An error inside the library is placed at the kernel's line that led to it."""
    trail = (step.line for step in (error, *error.notes))
    line = next((n for n in trail if n < PREAMBLE_LINE and n not in library_lines), 1)
    reasons = [note.message for note in error.notes if "address space" in note.message]
    return Finding(line, "; ".join([error.message, *reasons[:1]]))


def unmatched_brace(source: Source) -> list[Finding]:
    """Clang would blame the code that is generated around the kernel's body."""
    excess = source.texts.count("{") - source.texts.count("}")
    if not excess:
        return []
    listing, unclosed = source.listing(), defaultdict[str, list[int]](list)
    for token in source.tokens:
        if token.text in ("{", "}") and (file := listing.place(token.line).file) not in _GENERATED:
            if token.text == "{":
                unclosed[file].append(token.line)
            elif unclosed[file]:
                unclosed[file].pop()
            elif excess < 0:
                return [Finding(token.line, "a '}' here closes nothing")]
    lines = sorted(line for lines in unclosed.values() for line in lines) if excess > 0 else []
    return [Finding(line, "a '{' here is never closed") for line in lines[-1:]]


def in_metal_terms(message: str) -> str:
    message = re.sub(r"(?<=[*&])__private\b|\b__private (?=[^'*&]*')|__sim_name_", "", message)
    return re.sub(r"\b__\w+", lambda word: _METAL_SPELLINGS.get(word[0], word[0]), message)
