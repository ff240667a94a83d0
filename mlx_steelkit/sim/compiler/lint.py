"""Refuses what Metal does and C++ for OpenCL does not, by reading clang's syntax tree.

The tree is `-ast-dump`'s text, which runs to megabytes. Each rule searches it for a rare pattern
and only then works out the node's parent and position.
"""

import bisect
import functools
import re
from collections.abc import Iterator

from .diagnostics import PREAMBLE_LINE, Finding
from .dialect import SPACES
from .tokens import Source

# A position repeats only what changed since the last one: file:line:column, line:... or col:...
_NEW_LINE = re.compile(r"[<,>] ?(?:<stdin>|line):(\d+):\d+")
_POSITION = re.compile(r"(?:(?:<stdin>|line):\d+|col):(\d+)")
_TYPE = re.compile(r"'([^']*)'(?::'([^']*)')?")
_BRANCHES = " |`-"

_SPACE = re.compile(r"__global|__local|__constant|__generic")
_SPACE_CONVERSION = re.compile(r"<AddressSpaceConversion>.*\n(?!.*__private)")
_INDIRECTION = re.compile(
    r"-(?:ParmVarDecl|VarDecl|FieldDecl|TypedefDecl|TypeAliasDecl|FunctionDecl|CXXMethodDecl|"
    r"CStyleCastExpr|CXXReinterpretCastExpr|CXXStaticCastExpr|CXXConstCastExpr) "
    r"[^'\n]*'[^'(\n]*[*&]"
)
_FLOAT_CONVERSION = re.compile(r"__bf16'? <FloatingCast>$", re.MULTILINE)
_HALF_CONVERSION = re.compile(r"'half' <FloatingCast>\n[^'\n]*'(?:[^']*':')?__bf16'")
_COMPOUND_ASSIGNMENT = re.compile(r"__bf16'? lvalue '.=' .*ComputeResultTy='float'")
_UNQUALIFIED_METHOD = re.compile(r"-CXXMethodDecl [^'\n]*'[^'(\n]*__generic [^'(\n]*[*&]\(")
_TENSOR = re.compile(
    r"(?:(?:const|__private) )*(?:metal::array<)?metal::(?:cooperative_)?tensor<.*>"
)
_AGGREGATE = re.compile(
    r"-(?:FieldDecl .*tensor<|VarDecl .*array<.*tensor<|"
    r"(?:InitList|CXXConstruct)Expr [^'\n]*'[^'\n]*\]')"
)


class _Node:
    """The line of the dump that contains `offset`."""

    def __init__(self, tree: "_Tree", offset: int) -> None:
        self.tree = tree
        self.start = tree.dump.rfind("\n", 0, offset) + 1
        self.end = tree.dump.find("\n", offset)
        line = tree.dump[self.start : self.end]
        self.text = line.lstrip(_BRANCHES)
        self.depth = len(line) - len(self.text)
        self.kind = self.text.partition(" ")[0]

    @property
    def type(self) -> str:
        found = _TYPE.search(self.text)
        return (found[2] or found[1]) if found else ""

    @property
    def child(self) -> "_Node":
        return _Node(self.tree, self.end + 1)

    @property
    def parent(self) -> "_Node":
        node = self
        while node.depth >= self.depth and node.start > 0:
            node = _Node(self.tree, node.start - 1)
        return node

    def positions(self) -> list[tuple[int, int]]:
        """Lines and columns: of the start, of the end if it differs, and of a declared name."""
        dump = self.tree.dump
        quote = dump.find("'", self.start, self.end)
        found = _POSITION.finditer(dump, self.start, self.end if quote < 0 else quote)
        return [(self.tree.line_before(position.end()), int(position[1])) for position in found]


class _Tree:
    def __init__(self, dump: str) -> None:
        self.dump = dump

    @functools.cached_property
    def _line_changes(self) -> tuple[list[int], list[str]]:
        found = list(_NEW_LINE.finditer(self.dump))
        return [change.end() for change in found], [change[1] for change in found]

    def line_before(self, offset: int) -> int:
        offsets, lines = self._line_changes
        return int(lines[bisect.bisect_right(offsets, offset) - 1])

    def find(self, pattern: re.Pattern[str] | str) -> Iterator[_Node]:
        return (_Node(self, match.start()) for match in re.finditer(pattern, self.dump))


Objections = Iterator[tuple[_Node, str]]


def check(dump: str, source: Source, version: int) -> list[Finding]:
    tree = _Tree(dump)
    rules = [_mixed_spaces(tree, source, version), _implicit_bfloat(tree), _static_locals(tree)]
    rules += [_missing_spaces(tree, source)] if version < 410 else [_generic_this(tree, source)]
    rules += [_lambdas(tree)] if version < 320 else []
    rules += [_aggregated_tensors(tree)] if "__blank_tensor" in dump else []
    findings = set()
    for rule in rules:
        for node, message in rule:
            line = next(iter(node.positions()), (PREAMBLE_LINE,))[0]
            if line < PREAMBLE_LINE and line not in source.library_lines:
                findings.add(Finding(line, message))
    return sorted(findings)


def _space(type: str) -> str:
    """Of the object that an expression of this type refers or points to."""
    outermost = _SPACE.findall(re.sub(r"<.*>", "", type))
    return outermost[-1] if outermost else "__generic"


def _mixed_spaces(tree: _Tree, source: Source, version: int) -> Objections:
    for node in tree.find(_SPACE_CONVERSION):
        origin, goal = node.child.type, node.type
        if _space(origin) == _space(goal) or "__sim" in origin:
            continue
        user = node.parent
        while user.kind == "ImplicitCastExpr":
            user = user.parent
        explicit = node.kind != "ImplicitCastExpr" or "part_of_explicit_cast" in node.text
        if "*" not in goal and not explicit and _takes_any_space(user, origin):
            continue
        if version >= 410 and user.kind == "MemberExpr" and not _is_thread_method(user, source):
            continue
        yield node, f"'{origin}' cannot be used as '{goal}': address spaces do not mix"


def _takes_any_space(user: _Node, operand_type: str) -> bool:
    """Copies work from any space, as do the library's members and operators."""
    if user.kind == "CXXConstructExpr":
        return _bare(user.type) == _bare(operand_type)
    if user.kind == "CXXOperatorCallExpr":
        return "'='" in user.text or "metal::" in operand_type
    if user.kind == "MemberExpr":
        return "metal::" in operand_type
    return user.kind == "CallExpr" and "'copied'" in user.child.child.text


def _bare(type: str) -> str:
    return re.sub(r"\b(?:const|volatile|struct|__global|__local|__generic|__private) ", "", type)


def _is_thread_method(call: _Node, source: Source) -> bool:
    address = call.text.split()[-1]
    declarations = call.tree.find(f"-CXXMethodDecl {address} ")
    return any(_trails_thread(declaration, source) for declaration in declarations)


def _trails_thread(method: _Node, source: Source) -> bool:
    index = source.token_at(*method.positions()[-1])
    index += 3 * (source.texts[index : index + 3] == ["operator", "(", ")"])
    index = source.closer(source.texts.index("(", index))
    return "thread" in source.texts[index + 1 : index + 3]


def _written_type(node: _Node, source: Source) -> list[str]:
    """The outermost words of a declaration before its name, or of a cast's target type."""
    positions = node.positions()
    if not positions or positions[0][0] >= PREAMBLE_LINE or " implicit " in node.text:
        return []
    start = source.token_at(*positions[0])
    if node.kind == "CStyleCastExpr":
        start, stop = start + 1, source.closer(start) if source.texts[start] == "(" else start
    elif node.kind.endswith("CastExpr"):
        start, stop = start + 2, source.outermost(start + 1, min(start + 99, len(source.texts)))[1]
    elif node.kind == "TypeAliasDecl":
        stop = source.texts.index(";", start)
    else:
        stop = source.token_at(*positions[-1])
        stop += source.texts[stop] in "*&"
    # Clang's range leaves out leading qualifiers, and the `thread` that it never saw.
    while source.text(start - 1) in ("thread", "const", "volatile"):
        start -= 1
    words = [source.texts[index] for index in source.outermost(start, stop)]
    # Of `int a = b * c, d`, a later declarator shares only the leading type.
    if node.kind != "TypeAliasDecl" and "," in words:
        last_comma = len(words) - words[::-1].index(",")
        words = [word for word in words[:last_comma] if word.isidentifier()] + words[last_comma:]
    return words


def _missing_spaces(tree: _Tree, source: Source) -> Objections:
    seen = set()
    for node in tree.find(_INDIRECTION):
        # A dependent type shows no address space until it is instantiated.
        placed = "__generic" not in node.text and _SPACE.search(node.type.partition("(")[0])
        if placed or (at := tuple(node.positions())) in seen:
            continue
        seen.add(at)
        words = set(_written_type(node, source))
        if words & {"*", "&"} and not words & {*SPACES, "auto", "decltype"}:
            what = "pointer" if "*" in words else "reference"
            yield node, f"a {what} type needs an address space, such as thread or device"


def _generic_this(tree: _Tree, source: Source) -> Objections:
    for node in tree.find(_UNQUALIFIED_METHOD):
        is_member = not node.text.endswith((" static", " static inline"))
        if is_member and "thread" in _written_type(node, source):
            method_type = node.type.rpartition(")")[2]
            if _space(method_type) == "__generic" and not _trails_thread(node, source):
                message = "in Metal 4.1 a member function that returns thread memory "
                yield node, message + "needs a trailing 'thread'"


def _implicit_bfloat(tree: _Tree) -> Objections:
    for pattern in (_FLOAT_CONVERSION, _COMPOUND_ASSIGNMENT):
        for node in tree.find(pattern):
            yield node, "nothing converts implicitly from float to bfloat; write bfloat(...)"
    for node in tree.find(_HALF_CONVERSION):
        yield node, "half and bfloat do not mix; convert one of them to float"


def _static_locals(tree: _Tree) -> Objections:
    for node in tree.find(r"-VarDecl [^'\n]*'[^'\n]*__global(?! [^'\n]*[*&])"):
        if _space(node.type) != "__global":  # only a template argument is
            continue
        if node.parent.kind != "DeclStmt":
            yield node, "a program-scope or static member variable must be in constant space"
        elif "const" not in node.type:
            yield node, "a static local variable must be constant"


def _aggregated_tensors(tree: _Tree) -> Objections:
    for node in tree.find(_AGGREGATE):
        element = node.child if node.kind == "InitListExpr" else node
        if _TENSOR.fullmatch(element.type) or "__blank_tensor" in element.text:
            yield node, "a tensor cannot be a member of a struct or an array"


def _lambdas(tree: _Tree) -> Objections:
    for node in tree.find("-LambdaExpr "):
        yield node, "lambdas need Metal 3.2 (macOS 15)"
