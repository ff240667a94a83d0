"""Resolves `#include <steelkit/...>`, since neither of MLX's compilers has an include path."""

import functools
import re
from collections.abc import Iterable
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent.parent
_INCLUDE = re.compile(r"\s*#\s*include\s*<steelkit/([\w/]+\.h)>\s*")


def header_path(name: str) -> Path:
    """Where `steelkit/<name>` is: inside an installed package, or beside it in a checkout."""
    installed = _PACKAGE / "include" / "steelkit"
    if installed.is_dir():
        return installed / name
    return _PACKAGE.parent / (name if name.startswith("hopper/") else f"metal/{name}")


@functools.cache
def read_header(name: str) -> str:
    return header_path(name).read_text(encoding="ascii")


def flatten(names: Iterable[str]) -> str:
    """The headers and all that they include, once each. `#line` keeps errors on their own lines."""
    seen: set[str] = set()
    lines: list[str] = []

    def visit(name: str) -> None:
        if name in seen:
            return
        seen.add(name)
        in_step = False
        for number, line in enumerate(read_header(name).splitlines(), 1):
            if included := _INCLUDE.fullmatch(line):
                visit(included[1])
                in_step = False
                continue
            if not in_step:
                lines.append(f'#line {number} "steelkit/{name}"')
                in_step = True
            lines.append("" if line == "#pragma once" else line)

    for name in names:
        visit(name)
    return "\n".join(lines) + "\n"
