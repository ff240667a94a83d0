"""Respells valid Metal that C++ for OpenCL refuses, where clang's own errors point.

These cases depend on types, which only clang knows, so `dialect` cannot find them.
"""

import re

from .diagnostics import PREAMBLE_LINE, Diagnostic
from .tokens import Source

_SWIZZLE = re.compile(r"no member named '([xyzw]{1,4}|[rgba]{1,4})' in '.*__vec<")
_SMALL_FLOAT_CAST = re.compile(r"cast from '.*(?:half|__bf16).* to '.*(?:half|__bf16).* is not")
_CONSTANT_COPY = re.compile(
    r"implicit copy (?:constructor|assignment operator)\) not viable: "
    r"cannot bind reference in address space '__constant'"
)
# A temporary has no address space, so members for every space seem to fit it.
_AMBIGUOUS_MEMBER = re.compile(r"call to member function '\w+' is ambiguous")
_AMBIGUOUS_SUBSCRIPT = "use of overloaded operator '[]' is ambiguous"
# In Metal a vector is a value, so `c ? device_vector : vector` has no address space to disagree on.
_VECTOR_BRANCHES = re.compile(r"incompatible operand types \(.*vec<")
_POINTER_STEP = re.compile(r"invalid operands to binary expression \('[^']*\*[^']*'.* and '")
_ASSIGNMENT = re.compile(r"(?:[-+*/%&|^]|<<|>>)?=(?!=)")


def repair(source: Source, errors: list[Diagnostic]) -> bool:
    """Returns whether anything changed. Each place is repaired once, so that rounds end."""
    swizzles, wrapped = set(), set()
    for error in errors:
        if error.line >= PREAMBLE_LINE:
            continue
        if _SWIZZLE.match(error.message):
            swizzles.add(source.token_at(error.line, error.column))
        elif _AMBIGUOUS_MEMBER.match(error.message):
            dot = source.token_at(error.line, error.column) - 1
            if source.text(dot) == ".":
                wrapped.add(("__sim::in_thread", source.operand_start(dot - 1), dot - 1))
        elif error.ranges and error.message.startswith(_AMBIGUOUS_SUBSCRIPT):
            wrapped.add(("__sim::in_thread", *_tokens(source, error.ranges[0])))
        elif _VECTOR_BRANCHES.match(error.message):
            wrapped |= {("__sim::by_value", *_tokens(source, span)) for span in error.ranges}
        elif error.ranges and _POINTER_STEP.match(error.message):
            wrapped.add(("__sim::offset", *_tokens(source, error.ranges[-1])))
        elif error.ranges and (wrapper := _wrapper(error)):
            wrapped.add((wrapper, *_tokens(source, error.ranges[-1])))

    changed = [_swizzle(source, index) for index in swizzles]
    changed += [_wrap(source, *operand) for operand in sorted(wrapped)]
    return any(changed)


def _tokens(source: Source, span: tuple[int, ...]) -> tuple[int, int]:
    line, column, last_line, end = span
    return source.token_at(line, column), source.token_at(last_line, end - 1)


def _wrapper(error: Diagnostic) -> str | None:
    if _SMALL_FLOAT_CAST.search(error.message):
        return "__sim::widened"
    if any(_CONSTANT_COPY.search(note.message) for note in error.notes):
        return "__sim::copied"
    return None


def _swizzle(source: Source, index: int) -> bool:
    token = source.tokens[index]
    if "__read" in token.spelling or "__write" in token.spelling:
        return False
    lanes = ", ".join(str("xyzwrgba".index(letter) % 4) for letter in token.text)
    following = "".join(after.space + after.text for after in source.tokens[index + 1 : index + 5])
    method = "__write" if _ASSIGNMENT.match(following.lstrip()) else "__read"
    token.spelling = token.spelling.replace(token.text, f"template {method}<{lanes}>()", 1)
    return True


def _wrap(source: Source, wrapper: str, first: int, last: int) -> bool:
    opening = source.tokens[first]
    if wrapper in opening.spelling:
        return False
    if opening.text == "(" and source.closer(first) == last:
        opening.spelling += f"{wrapper}("
    else:
        opening.spelling = f" {wrapper}({opening.spelling}"
    source.tokens[last].spelling += ")"
    return True
