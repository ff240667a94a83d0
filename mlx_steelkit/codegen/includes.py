"""Resolves `#include <steelkit/...>`, since neither of MLX's compilers has an include path."""

import difflib
import functools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from mlx_steelkit.codegen.directives import NEWLINE, SPLICE, Directive, directives

_PACKAGE = Path(__file__).resolve().parent.parent
# The kit's own headers write an include in one way, which spares them the full scan.
_INCLUDE = re.compile(r"\s*#\s*include\s*<steelkit/([\w/]+\.h)>\s*")
_TARGET = re.compile(r'<steelkit/([^>]*)>|"steelkit/([^"]*)"')
_LINE = re.compile(r'([0-9]+)\s*(".*")?')
_OPENS = ("if", "ifdef", "ifndef")
_BRANCHES = ("else", "elif", "elifdef", "elifndef")


def installed_folder() -> Path | None:
    """The folder that holds `steelkit/` in an installed package. A checkout has none."""
    folder = _PACKAGE / "include"
    return folder if (folder / "steelkit").is_dir() else None


def header_path(name: str) -> Path:
    """Where `steelkit/<name>` is: inside an installed package, or beside it in a checkout."""
    if installed := installed_folder():
        return installed / "steelkit" / name
    return _PACKAGE.parent / (name if name.startswith("hopper/") else f"metal/{name}")


@functools.cache
def metal_headers() -> tuple[str, ...]:
    root = header_path("core").parent
    names = (path.relative_to(root).as_posix() for path in root.rglob("*.h"))
    return tuple(sorted(name for name in names if not name.startswith("hopper/")))


@functools.cache
def read_header(name: str) -> str:
    return header_path(name).read_text(encoding="ascii")


def flatten(names: Iterable[str]) -> str:
    """The headers and all that they include, once each. `#line` keeps errors on their own lines."""
    seen: set[str] = set()
    return "\n".join(line for name in names for line in _lines(name, seen, guarded=False)) + "\n"


def resolve(header: str, source: str) -> tuple[str, str]:
    """A user's header and source, with the kit's headers pasted in and every line's number kept.

    The source is a function's body, so what it includes goes to the end of the header.
    """
    # An editor's byte order mark would land in the middle of MLX's text.
    header, source = header.removeprefix("\ufeff"), source.removeprefix("\ufeff")
    seen: set[str] = set()
    header = _paste_in_place(_terminated(header), seen)
    source, hoisted = _take_includes(source)
    return header + "".join(_pasted(name, seen) for name in hoisted), source


def _lines(name: str, seen: set[str], guarded: bool) -> Iterator[str]:
    if name in seen:
        return
    seen.add(name)
    if guarded:
        guard = "STEELKIT_HAS_" + re.sub(r"\W", "_", name).upper()
        yield from (f"#ifndef {guard}", f"#define {guard}")
    in_step = False
    for number, line in enumerate(read_header(name).splitlines(), 1):
        if included := _INCLUDE.fullmatch(line):
            yield from _lines(included[1], seen, guarded)
            in_step = False
            continue
        if not in_step:
            yield f'#line {number} "steelkit/{name}"'
            in_step = True
        yield "" if line == "#pragma once" else line
    if guarded:
        yield "#endif"


def _pasted(name: str, seen: set[str]) -> str:
    return "".join(f"{line}\n" for line in _lines(name, seen, guarded=True))


def _paste_in_place(text: str, seen: set[str]) -> str:
    """Only the compiler knows which branch of an #if is taken, so each gets a guarded copy."""
    scopes = [seen]  # the headers that are certain to be there, in each open branch
    pieces, done = [], 0
    file, shift = '"<header>"', 0
    for directive in directives(text):
        following = _line_at(text, directive.stop)
        ends_branch = directive.keyword in (*_BRANCHES, "endif") and len(scopes) > 1
        if ends_branch:
            scopes.pop()
        if directive.keyword in _OPENS or (ends_branch and directive.keyword != "endif"):
            scopes.append(set(scopes[-1]))
        if directive.keyword == "line" and (moved := _LINE.fullmatch(directive.rest)):
            file, shift = moved[2] or file, int(moved[1]) - following

        name = _included(directive, "header", text, conditional=len(scopes) > 1)
        if name is not None:
            pieces += [text[done : directive.start], _pasted(name, scopes[-1])]
        elif ends_branch and pieces:  # a skipped branch takes its #line with it
            pieces.append(text[done : directive.stop])
        else:
            continue
        pieces.append(f"#line {following + shift} {file}\n")
        done = directive.stop
    return "".join(pieces) + text[done:]


def _take_includes(text: str) -> tuple[str, list[str]]:
    pieces, names, done, depth = [], [], 0, 0
    for directive in directives(text):
        depth += (directive.keyword in _OPENS) - (directive.keyword == "endif")
        name = _included(directive, "source", text, conditional=depth > 0)
        if name is None:
            continue
        names += [] if depth > 0 else [name]
        refusal = "#error an include under #if belongs in header, not in source" * (depth > 0)
        blanks = " \n" * len(NEWLINE.findall(text, directive.start, directive.stop))
        pieces += [text[done : directive.start], refusal, blanks]
        done = directive.stop
    return "".join(pieces) + text[done:], names


def _included(directive: Directive, argument: str, text: str, conditional: bool) -> str | None:
    """The kit's header that it names. An unknown one under #if is left for the compiler."""
    target = _TARGET.match(directive.rest) if directive.keyword == "include" else None
    if target is None:
        return None
    name = target[1] or target[2] or ""
    if name in metal_headers():
        return name
    if conditional:
        return None
    close = difflib.get_close_matches(name, metal_headers(), n=1)
    hint = f"; did you mean <steelkit/{close[0]}>?" if close else ""
    raise ValueError(
        f"line {_line_at(text, directive.start)} of {argument} includes {target[0]!r}, which is "
        f"not one of the kit's Metal headers{hint}"
    )


def _line_at(text: str, offset: int) -> int:
    return 1 + len(NEWLINE.findall(text, 0, offset))


def _terminated(text: str) -> str:
    """MLX writes the signature straight after the header, where a last comment would hide it."""
    while text and not SPLICE.sub(" ", text).endswith("\n"):
        text += "\n"
    return text
