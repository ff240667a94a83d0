"""Preprocessed source as tokens that can be respelled, and where each line came from."""

import bisect
import re
from dataclasses import dataclass

from ..places import Place

_MARKER = re.compile(r'# (\d+) "((?:[^"\\]|\\.)*)"([ \d]*)')
_TOKEN = re.compile(
    r"""(\s*)(
        ^\#.*                                       # a pragma
      | (?:u8|[uUL])?R"([^\s()]*)\((?s:.*?)\)\3"    # a raw string
      | "(?:[^"\\\n]|\\.)*" | '(?:[^'\\\n]|\\.)*'
      | \.?\d(?:[eEpP][+-]|[\w.'])*
      | [\w$\x80-\xff]+ | :: | -> | \S
    )""",
    re.VERBOSE | re.MULTILINE | re.ASCII,
)
_CLOSERS = {"(": ")", "[": "]", "{": "}"}
_OPENERS = {")": "(", "]": "[", "}": "{", ">": "<"}


@dataclass(frozen=True)
class Listing:
    """For each line that clang sees: its file, its number there, its text and its translation."""

    lines: list[tuple[str, int, str, str]]

    def place(self, line: int) -> Place:
        file, number, text, _ = self.lines[min(line, len(self.lines)) - 1]
        return Place(file, number, text.encode("latin-1").decode(errors="replace").strip())

    def code(self, line: int) -> str:
        return self.lines[line - 1][3] if line else ""


class Token:
    """`text` is what the author wrote, and `spelling` what clang gets."""

    __slots__ = ("line", "space", "spelling", "text")

    def __init__(self, space: str, text: str, line: int) -> None:
        self.space = space
        self.text = self.spelling = text
        self.line = line


class Source:
    """Respelling never adds or removes a line, so line numbers hold from start to finish."""

    def __init__(self, preprocessed: str) -> None:
        self._lines: list[tuple[str, int, str]] = []
        self.library_lines: set[int] = set()
        file, number, in_library = "", 1, False
        for text in preprocessed.split("\n"):
            if marker := _MARKER.fullmatch(text):
                file, number, in_library = _unescape(marker[2]), int(marker[1]), "3" in marker[3]
                continue
            if text.strip():
                self._lines.append((file, number, text))
                if in_library:
                    self.library_lines.add(len(self._lines))
            number += 1

        self.tokens: list[Token] = []
        line = 1
        for space, text, _ in _TOKEN.findall("\n".join(text for _, _, text in self._lines)):
            line += space.count("\n")
            self.tokens.append(Token(space, text, line))
            line += text.count("\n")
        self.texts = [token.text for token in self.tokens]
        self._token_lines = [token.line for token in self.tokens]

    def render(self) -> str:
        return "".join([token.space + token.spelling for token in self.tokens]) + "\n"

    def listing(self) -> Listing:
        code = self.render().split("\n")
        return Listing([(*origin, text) for origin, text in zip(self._lines, code, strict=False)])

    def text(self, index: int) -> str:
        return self.texts[index] if 0 <= index < len(self.texts) else ""

    def token_at(self, line: int, column: int) -> int:
        """The index of the token whose spelling covers that position of `render()`."""
        index, end = bisect.bisect_left(self._token_lines, line), 0
        while index < len(self.tokens) and self.tokens[index].line == line:
            token = self.tokens[index]
            end += len(token.space.rpartition("\n")[2]) + len(token.spelling)
            if column <= end:
                return index
            index += 1
        return index - 1

    def closer(self, index: int) -> int:
        """The index of the bracket that closes the one at `index`, or of the last token."""
        opener, depth = self.texts[index], 0
        closer = _CLOSERS[opener]
        for position in range(index, len(self.texts)):
            depth += (self.texts[position] == opener) - (self.texts[position] == closer)
            if depth == 0:
                return position
        return len(self.texts) - 1

    def opener(self, index: int) -> int:
        """The index of the bracket that the one at `index` closes, or 0."""
        closer, depth = self.texts[index], 0
        opener = _OPENERS[closer]
        for position in range(index, -1, -1):
            depth += (self.texts[position] == closer) - (self.texts[position] == opener)
            if depth == 0:
                return position
        return 0

    def operand_start(self, last: int) -> int:
        """Where a chain of calls, subscripts and members, such as `f<T>(x).y[0]`, begins."""
        first = last
        while first > 0:
            if self.texts[first] in _OPENERS:
                first = self.opener(first)
                before = self.text(first - 1)
                named = before.isidentifier() and before not in ("return", "else")
                templated = before == ">" and not self.tokens[first - 1].space
                if not (named or templated or before == "]"):
                    break
                first -= 1
            elif self.text(first - 1) in (".", "->", "::"):
                first -= 2
            else:
                break
        return first

    def outermost(self, start: int, stop: int) -> list[int]:
        """The indices in a declaration that lie outside all brackets, openers included."""
        indices, angles, index = [], 0, start
        while index < stop:
            text = self.texts[index]
            if angles == 0:
                indices.append(index)
            if text in _CLOSERS:
                index = self.closer(index)
            elif text == "<":
                angles += 1
            elif text == ">" and angles:
                angles -= 1
            index += 1
        return indices


def _unescape(quoted: str) -> str:
    escaped = quoted.encode("latin-1").decode("unicode_escape", errors="replace")
    return escaped.encode("latin-1", errors="replace").decode(errors="replace")
