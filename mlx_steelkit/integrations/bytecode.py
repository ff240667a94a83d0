"""What a function's code mentions, nested functions included."""

import dis
import functools
import itertools
import sys
import types
from typing import NamedTuple

_WRITES_GLOBALS = frozenset(("STORE_GLOBAL", "DELETE_GLOBAL"))
# Instructions that reach past a function's globals and arguments, or that a stand-in would mislead.
_OBSTACLES = {
    **dict.fromkeys(_WRITES_GLOBALS, "assigns a global"),
    **dict.fromkeys(("LOAD_BUILD_CLASS",), "defines a class"),
    **dict.fromkeys(("PUSH_EXC_INFO", "SETUP_FINALLY", "SETUP_WITH"), "has a try or with block"),
    **dict.fromkeys(("MATCH_CLASS", "MATCH_MAPPING", "MATCH_SEQUENCE"), "matches a pattern"),
}


class Summary(NamedTuple):
    globals: tuple[str, ...]
    names: frozenset[str]  # of globals and attributes
    called: frozenset[str]  # attributes that it calls at once, as in self.name(x)
    chains: frozenset[tuple[str, str]]  # attributes of attributes, as in self.name.weight
    products: int  # uses of the @ operator
    has_item_store: bool
    has_loop: bool
    compares_identities: bool  # it has an `is` whose right side is no constant
    needs_real_globals: bool  # a view of them would not do
    obstacle: str | None  # why it cannot be run on stand-ins


@functools.lru_cache(maxsize=2048)
def summary(code: types.CodeType) -> Summary:
    steps = _instructions(code)
    names = frozenset(step.argval for step in steps if step.opcode in dis.hasname)
    loaded = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    operations = {step.opname for step in steps}
    obstacles = [_OBSTACLES[name] for name in sorted(operations & _OBSTACLES.keys())]
    for step in steps:
        if step.opname in ("STORE_DEREF", "DELETE_DEREF") and step.argval in code.co_freevars:
            obstacles.append("assigns a nonlocal")
    pairs = list(itertools.pairwise(steps))
    return Summary(
        tuple(sorted(loaded)),
        names,
        frozenset(step.argval for step in steps if _loads_a_method(step)),
        frozenset((a.argval, b.argval) for a, b in pairs if a.opname == b.opname == "LOAD_ATTR"),
        sum("MATRIX_MULTIPLY" in step.opname or step.argrepr in ("@", "@=") for step in steps),
        "STORE_SUBSCR" in operations,
        "FOR_ITER" in operations,
        any(b.opname == "IS_OP" and a.opname != "LOAD_CONST" for a, b in pairs),
        bool(operations & _WRITES_GLOBALS or loaded & {"globals", "eval", "exec"}),
        next(iter(obstacles), None),
    )


def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    steps = list(dis.get_instructions(code))
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            steps += _instructions(constant)
    return steps


def _loads_a_method(step: dis.Instruction) -> bool:
    if sys.version_info >= (3, 12):
        return step.opname == "LOAD_ATTR" and bool((step.arg or 0) & 1)
    return step.opname == "LOAD_METHOD"
