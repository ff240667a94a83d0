"""Respells Metal as C++ for OpenCL, the one dialect of clang with address spaces on members.

`device`, `threadgroup` and `constant` become OpenCL's. `thread` becomes the generic space, since
OpenCL's private one cannot hold temporaries; `lint` then refuses whatever else reaches it.
"""

import itertools
import re
from dataclasses import dataclass, field

from . import deduction
from .diagnostics import Finding
from .tokens import Source

SPACES = {"device": "__global", "threadgroup": "__local", "constant": "__constant", "thread": ""}

# Keywords of OpenCL that are ordinary names in Metal.
_OPENCL_WORDS = re.compile(
    r"local|global|generic|pipe|read_only|write_only|read_write|vec_step|addrspace_cast"
    r"|image[123]d\w*_t|sampler_t|event_t|clk_event_t|queue_t|reserve_id_t"
    r"|atomic_(?:u?int|u?long|float|half|flag)"
)
_RESERVED = {"vertex", "fragment", "threadgroup_imageblock", "ray_data", "object_data", "bfloat16"}
_QUALIFIERS = {"const", "volatile", *SPACES}
_UNSUPPORTED = {
    "double", "goto", "new", "virtual", "try", "throw", "typeid", "dynamic_cast", "register",
    "thread_local", "asm", "__asm", "__asm__",
}  # fmt: skip
_RECORDS = {"struct", "union", "class"}
_KERNEL_ATTRIBUTES = {"kernel", "host_name", "max_total_threads_per_threadgroup"}
_BFLOAT_LITERAL = re.compile(r"((?!0[xX])[\d.].*|0[xX].*[pP].*)(?:bf|BF)")
_LONG_LONG_LITERAL = re.compile(r"(\d[\w']*?)(?:ll|LL)([uU]?)")


@dataclass
class Translation:
    """`variables` are the names and lines of the threadgroup variables, by their number."""

    findings: list[Finding] = field(default_factory=list)
    variables: list[tuple[str, int]] = field(default_factory=list)


def translate(source: Source, version: int, checked: bool) -> Translation:
    """Respells `source` in place, and notes the words that Metal refuses."""
    translation = Translation()
    for index, token in enumerate(source.tokens):
        if token.text in SPACES:
            token.spelling = SPACES[token.text]
        elif token.text[0].isdigit() or token.text[0] == ".":
            token.spelling = _number(token.text)
        elif _OPENCL_WORDS.fullmatch(token.text):
            token.spelling = f"__sim_name_{token.text}"
        elif token.text == "always_inline" and checked:
            token.spelling = "__sim_ignored"  # inlined, there would be more code to instrument
        if token.line not in source.library_lines and (why := _objection(source, index, version)):
            translation.findings.append(Finding(token.line, why))

    kernels = _erase_kernel_marks(source)
    for index, text in enumerate(source.texts):
        if text == "threadgroup":
            _allocate_threadgroup(source, index, kernels, translation)
        elif text == "coherent":
            translation.findings += _erase_coherent(source, index, version)
        elif text == "&" and source.text(index + 1) in (">", ")"):
            _cast_through_pointer(source, index)
        elif text == "template" and source.tokens[index].line not in source.library_lines:
            deduction.protect(source, index)
    return translation


def _number(text: str) -> str:
    if literal := _BFLOAT_LITERAL.fullmatch(text):
        return f"__bf16({literal[1]}f)"
    # OpenCL's long long has 128 bits.
    literal = _LONG_LONG_LITERAL.fullmatch(text)
    return f"{literal[1]}l{literal[2]}" if literal else text


def _objection(source: Source, index: int, version: int) -> str | None:
    text = source.texts[index]
    if len(text) < 3 and text.isascii():
        return None
    before, after = source.text(index - 1), source.text(index + 1)
    if text == "new" and after == "(" and version >= 410:
        return None
    if text in _UNSUPPORTED or (text == "delete" and before != "="):
        return f"'{text}' is not supported in Metal"
    if text == "long" and after == "long":
        return "'long long' is not supported in Metal; 'long' has 64 bits"
    if text == "main" and after == "(" and before not in (".", "->"):
        return "a Metal function cannot be called 'main'"
    # An address space used as a name: `int thread = 0` would otherwise lose its name.
    is_name = after in ("=", ",", ")", "[", ".", ";") and before not in (")", "const", "[")
    if text in SPACES and is_name and source.text(index - 2) != "coherent":
        return f"'{text}' is a reserved word in Metal"
    if text == "bfloat" and is_name and before.isidentifier() and before not in _QUALIFIERS:
        return "'bfloat' is a reserved word in Metal"
    if text in _RESERVED or (text == "kernel" and after != "void" and before != "["):
        return f"'{text}' is a reserved word in Metal"
    if text == "threads_per_simdgroup" and before == "[" and _has_both_widths(source, index):
        return "a kernel cannot take both threads_per_simdgroup and thread_execution_width"
    if not text.isascii() and text[-1] not in "\"'":
        return "Metal source must be ASCII outside comments and strings"
    return None


def _has_both_widths(source: Source, index: int) -> bool:
    """The two attributes are one to Apple's compiler, which refuses a repeated attribute."""
    signature = source.texts[_statement_start(source, index) : _statement_stop(source, index)]
    return ("[", "thread_execution_width") in itertools.pairwise(signature)


def _erase_coherent(source: Source, index: int, version: int) -> list[Finding]:
    """If this `coherent` qualifies a type, drops it: all of the host's memory is coherent."""
    has_scope = source.text(index + 1) == "(" and source.text(index + 3) == ")"
    stop = index + (4 if has_scope else 1)
    if not {source.text(index - 1), source.text(stop)} & _QUALIFIERS:
        return []
    for token in source.tokens[index:stop]:
        token.spelling = ""
    line = source.tokens[index].line
    if version < 320:
        return [Finding(line, "'coherent' needs Metal 3.2 (macOS 15)")]
    if has_scope and source.text(index + 2) != "device":
        return [Finding(line, "the simulator lacks every scope of 'coherent' but 'device'")]
    if "device" not in source.texts[max(0, index - 3) : index] + source.texts[stop : stop + 3]:
        return [Finding(line, "only device memory can be 'coherent'")]
    return []


def _cast_through_pointer(source: Source, ampersand: int) -> None:
    """If a cast to a thread reference ends here, casts the address: clang crashes otherwise."""
    opener = source.opener(ampersand + 1)
    target = source.texts[opener + 1 : ampersand]
    if not target or target[-1] == "&" or {"device", "threadgroup", "constant"} & set(target):
        return
    tokens, before = source.tokens, source.text(opener - 1)
    if before == "reinterpret_cast" and source.text(ampersand + 2) == "(":
        tokens[opener - 1].spelling = "(*reinterpret_cast"
        tokens[ampersand + 2].spelling = "(&("
        tokens[source.closer(ampersand + 2)].spelling += "))"
    elif source.texts[opener] == "(" and (before == "return" or before in set("=(,;{}+-/?:")):
        if source.text(opener - 2) == "operator" or source.text(opener - 3) == "operator":
            return
        tokens[opener].spelling = " *("
        tokens[ampersand + 1].spelling = ")&"
    else:
        return
    tokens[ampersand].spelling = "*"


def _erase_kernel_marks(source: Source) -> list[range]:
    """Makes kernels ordinary functions. Returns the tokens of their bodies."""
    bodies = []
    for index, text in enumerate(source.texts):
        if text not in _KERNEL_ATTRIBUTES:
            continue
        if source.text(index - 2) == source.text(index - 1) == "[":
            marks = range(index - 2, source.closer(index - 2) + 1)
        elif text == "kernel" and source.text(index + 1) == "void":
            marks = range(index, index + 1)
        else:
            continue
        for mark in marks:
            source.tokens[mark].spelling = ""
        if "kernel" in source.texts[marks.start : marks.stop]:
            start = marks.stop
            while source.text(start) not in ("{", ";", ""):
                start = source.closer(start) + 1 if source.texts[start] == "(" else start + 1
            if source.text(start) == "{":
                bodies.append(range(start, source.closer(start)))
    return bodies


def _allocate_threadgroup(
    source: Source, index: int, kernels: list[range], translation: Translation
) -> None:
    """If the `threadgroup` at `index` declares variables, binds them to the runtime's memory.

        threadgroup T a[N], b;   ->   struct S { T a[N], b; };  auto& a = ...;  auto& b = ...;

    The struct lets clang work out each one's type, size and alignment.
    """
    start, stop = _statement_start(source, index), _statement_stop(source, index)
    if source.text(start - 1) == "}" and _opens_record(source, source.opener(start - 1)):
        start = _statement_start(source, source.opener(start - 1))
    elif source.text(stop) == "{" and _opens_record(source, stop):
        stop = _statement_stop(source, source.closer(stop))
    outer = source.outermost(start, stop)
    words = [source.texts[position] for position in outer]
    if index not in outer or {"*", "&", "typedef", "using", "template"} & set(words):
        return
    # Parentheses mean a function or a pointer to an array, unless they hold an attribute.
    openers = [source.texts[position - 1] for position in outer if source.texts[position] == "("]
    if set(openers) - {"alignas", "__attribute__", "decltype"}:
        return

    line = source.tokens[index].line
    if not any(index in body for body in kernels):
        message = "threadgroup variables can be declared only in a kernel function"
        translation.findings.append(Finding(line, message))
        return
    if "=" in words or source.text(stop) != ";":
        translation.findings.append(Finding(line, "a threadgroup variable takes no initialiser"))
        return

    holder, ending, after = f"__sim_shared_{index}", "; };", ""
    body = next((at for at in outer if source.texts[at] == "{"), None)
    names = _declared(words if body is None else words[words.index("{") :])
    if body is not None and (tag := source.text(body - 1)) not in _RECORDS:
        after = f" using {_spelled(tag)} = typename {holder}::{_spelled(tag)};"
    elif body is not None and not names:
        # An anonymous union is one variable, whose members are names of the kernel's.
        names, ending = [f"__sim_union_{index}"], f" __sim_union_{index}; }};"
        members = [source.texts[at] for at in source.outermost(body + 1, source.closer(body))]
        for member in map(_spelled, _declared(members)):
            after += f" auto& {member} = {names[0]}.{member};"
    source.tokens[index].spelling = ""
    source.tokens[start].spelling = f"struct {holder} {{ {source.tokens[start].spelling}"
    for name in names:
        member, number = f"{holder}::{_spelled(name)}", len(translation.variables)
        ending += (
            f" auto& {_spelled(name)} = *(__local decltype({member})*)__sim_threadgroup({number}, "
            f"sizeof({member}), __alignof__({member}), __sim::item_size<decltype({member})>);"
        )
        translation.variables.append(("union" if name.startswith("__sim_") else name, line))
    source.tokens[stop].spelling = ending + after


def _statement_start(source: Source, index: int) -> int:
    while index > 0 and source.texts[index - 1][0] not in "{};#":
        index -= 1
    return index


def _statement_stop(source: Source, index: int) -> int:
    while source.text(index) not in (";", "{", ""):
        index += 1
    return index


def _opens_record(source: Source, brace: int) -> bool:
    return source.text(brace - 1) in _RECORDS or source.text(brace - 2) in _RECORDS


def _declared(words: list[str]) -> list[str]:
    """The last name of each declarator, given the outermost words of some declarations."""
    names = [""]
    for word in words:
        if word in (",", ";"):
            names.append("")
        elif word.isidentifier() and word not in ("__attribute__", *_QUALIFIERS):
            names[-1] = word
    return [name for name in names if name]


def _spelled(name: str) -> str:
    return f"__sim_name_{name}" if _OPENCL_WORDS.fullmatch(name) else name
