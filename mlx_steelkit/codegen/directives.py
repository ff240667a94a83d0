"""Finds the preprocessor's directives in a user's text, past its comments and strings."""

import bisect
import re
from collections.abc import Iterator
from typing import NamedTuple

NEWLINE = re.compile(r"\r\n?|\n")
# Clang lets blanks follow the backslash.
SPLICE = re.compile(rf"\\[ \t\f\v]*(?:{NEWLINE.pattern})")

_TOKEN = re.compile(
    r"""(?P<newline> \r\n? | \n | \Z )
      | (?P<comment> //[^\r\n]* | /\*.*?(?:\*/|\Z) )
      | (?:u8|[uUL])?R"(?P<raw>[^\s()\\]{0,16})\(
      | "(?:\\.|[^"\\\r\n])*"? | '(?:\\.|[^'\\\r\n])*'?   # an unclosed one ends with its line
      | [0-9](?:[eEpP][+-]|'?\w|\.)*                      # 1'000 opens no character
      | [\w$]+ | .""",
    re.VERBOSE | re.DOTALL,
)
_DIRECTIVE = re.compile(r"\s*(?:#|%:)\s*(\w*)\s*(.*?)\s*", re.DOTALL)


class Directive(NamedTuple):
    """`#keyword rest`, less comments. It fills text[start:stop], with its last newline."""

    keyword: str
    rest: str
    start: int
    stop: int


def directives(text: str) -> Iterator[Directive]:
    for code, start, stop in _logical_lines(text):
        if found := _DIRECTIVE.fullmatch(code):
            yield Directive(found[1], found[2], start, stop)


def _logical_lines(text: str) -> Iterator[tuple[str, int, int]]:
    """Each line once continuations are joined and comments are blanks, and its range in `text`."""
    spliced = {at for found in SPLICE.finditer(text) for at in range(*found.span())}
    origins = [at for at in range(len(text)) if at not in spliced]
    joined = SPLICE.sub("", text)

    code, start, at = "", 0, 0
    while start < len(text):
        token = _TOKEN.match(joined, at)
        assert token is not None
        at = token.end()
        if token["newline"] is not None:
            stop = origins[at - 1] + 1 if token["newline"] else len(text)
            yield code, start, stop
            code, start = "", stop
        elif token["raw"] is not None:
            # A raw string keeps its continuations, so its end is found in the text as written.
            closer = f'){token["raw"]}"'
            end = text.find(closer, origins[at - 1])
            at = len(joined) if end < 0 else bisect.bisect_left(origins, end + len(closer))
            code += '""'
        else:
            code += " " if token["comment"] else token[0]
