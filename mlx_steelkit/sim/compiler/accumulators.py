"""Finds the matrices that a loop only adds products to.

Such a sum can stay in its slot (batching.py) from one iteration to the next. Otherwise each lane
would copy it to its stack and back around every barrier.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from .ir import LABEL, NAME, TARGET

# A pair of floats travels as a double on x86-64, and as a vector on arm64.
_PAIR = r"(?:double|<2 x float>)"
_OPERAND = re.compile(rf"({_PAIR}) (?:noundef )?(.+?)(?=, {_PAIR} |$)")
_MMA = re.compile(rf"  (?:(%{NAME}) = )?(?:tail )?call [^@]*@__sim_mma\((.*)\)")
_CAST = re.compile(rf"  (%{NAME}) = bitcast {_PAIR} (%{NAME}) to {_PAIR}")
_EDGE = rf"\[ ([^][]+), %({NAME}) \]"
_PHI = re.compile(rf"  (%{NAME}) = phi ({_PAIR}) {_EDGE}, {_EDGE}$")

Blocks = dict[str, list[str]]


@dataclass(frozen=True)
class Accumulator:
    entrance: str  # the block that enters the loop
    initial: str  # with its type
    addends: list[str]  # the c of each MMA in an iteration, which nothing else reads


def parse_mma(text: str) -> tuple[str | None, list[tuple[str, str]]] | None:
    """An MMA's result, and the type and value of each of a, b and c."""
    mma = _MMA.match(text)
    return (mma[1], _OPERAND.findall(mma[2])) if mma else None


def split_blocks(body: list[str]) -> Blocks:
    """Each block's lines, from its label on."""
    blocks: Blocks = {}
    lines: list[str] = []
    for text in body:
        if label := LABEL.match(text):
            lines = blocks[label[1]] = []
        lines.append(text)
    return blocks


def find(blocks: Blocks, mentions: Counter[str]) -> Iterator[Accumulator]:
    """`mentions` counts each value's uses and its definition."""
    for header, lines in blocks.items():
        for phi in filter(None, map(_PHI.match, lines)):
            edges = [phi.group(3, 4), phi.group(5, 6)]
            for (initial, entrance), (final, latch) in (edges, edges[::-1]):
                addends = _addends(blocks[latch], phi[1], final, mentions)
                # The slot is overwritten in these two blocks, and only the header renews the sum.
                if addends and latch not in _reached(blocks, [entrance, latch], without=header):
                    yield Accumulator(entrance, f"{phi[2]} {initial}", addends)
                    break


def _addends(lines: list[str], first: str, final: str, mentions: Counter[str]) -> list[str]:
    """Empty unless MMAs in `lines` turn `first` into `final`, and are all that read on the way."""
    value, addends = first, []
    for text in lines:
        if value == final or value not in text:
            continue
        if (cast := _CAST.match(text)) and cast[2] == value:
            following: str | None = cast[1]
        elif (mma := parse_mma(text)) and mma[1][2][1] == value:
            following = mma[0]
            addends.append(value)
        else:
            continue
        if mentions[value] != 2 or following is None:
            return []
        value = following
    return addends if value == final else []


def _reached(blocks: Blocks, sources: list[str], without: str) -> set[str]:
    reached: set[str] = set()
    while sources:
        text = "\n".join(blocks[sources.pop()])
        fresh = set(TARGET.findall(text)) - reached - {without}
        reached |= fresh
        sources += fresh
    return reached
