"""Names a line of a kernel the way its author knows it."""

import linecache
from dataclasses import dataclass
from typing import NamedTuple

from .signature import Definition


class Place(NamedTuple):
    """A line. `file` is "<source>", "<header>", or what a #line directive named."""

    file: str
    line: int
    text: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True)
class Places:
    """Moves a place in a kernel's strings to the Python file that spells them out, if one does."""

    definition: Definition
    python_file: str
    python_line: int

    def resolve(self, place: Place) -> Place:
        strings = {"<source>": self.definition.source, "<header>": self.definition.header}
        string = strings.get(place.file)
        if not string or place.line > string.count("\n") + 1:
            return place
        place = place._replace(text=string.split("\n")[place.line - 1].strip())

        python = "".join(linecache.getlines(self.python_file))
        starts, offset = [], python.find(string)
        while offset >= 0:
            if python[offset - 1] in "'\"" or python[offset - 2 : offset] == "\\\n":
                starts.append(python.count("\n", 0, offset))
            offset = python.find(string, offset + 1)
        if not starts:
            return place
        nearest = min(starts, key=lambda start: abs(start - self.python_line))
        return Place(self.python_file, nearest + place.line, place.text)
