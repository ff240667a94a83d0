"""What a Python function can see besides its arguments.

Exporting a function inlines the whole history of any lazy array that it captured, and cuts that
array's gradient. So captured arrays are found first, and swapped for placeholders in a copy.
"""

import builtins
import contextlib
import copy
import dis
import functools
import math
import sys
import types
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

Function = Callable[..., Any]

_MAX_VISITS = 400
_ACTIVATIONS = "mlx.nn.layers.activations"
_PURE_MODULES = ("math", "mlx.core", "mlx.nn")
_PURE_BUILTINS = "abs bool enumerate float int isinstance len max min pow range round sum zip"
_EFFECTS = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR", "IMPORT_NAME")
_SIZES = frozenset(("shape", "size", "len"))
_own: list[Function] = []


class Captures(NamedTuple):
    arrays: list[mx.array]
    # Equal keys trace alike. None if the function can reach state that the key would miss.
    key: Hashable | None
    # Whether every number in it is written in its code, and so can be compiled in.
    is_literal: bool


def find(function: Function) -> Captures:
    walk = _Walk(None)
    walk.visit(function, frozenset())
    key = tuple(walk.key) if walk.is_closed else None
    return Captures(
        [array for _, array in walk.arrays.values()], key, walk.is_closed and walk.is_literal
    )


def snapshot(function: Function, old: Sequence[mx.array], new: Sequence[mx.array]) -> Function:
    """A copy that keeps today's captured values, with the `new` arrays in place of the `old`."""
    return _Walk(dict(zip(map(id, old), new, strict=True))).visit(function, frozenset())


def known_pure(function: Function) -> Function:
    """Spares a function of the kit's own the search for what it captured."""
    _own.append(function)
    _pure.cache_clear()
    return function


class Sealed:
    """A callable that the kit made at run time. It reads only its arguments, and never changes."""

    is_literal = True  # its numbers can be compiled in


def is_known_pure(function: object) -> bool:
    """Whether it is one of MLX's functions or the kit's own, which capture nothing."""
    return id(function) in _pure(sys.modules.get(_ACTIVATIONS)) or isinstance(function, Sealed)


class _Code(NamedTuple):
    globals: tuple[str, ...]
    names: frozenset[str]  # of globals and attributes
    has_effects: bool


@functools.lru_cache(maxsize=1024)
def _read(code: types.CodeType) -> _Code:
    inner = [_read(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    steps = list(dis.get_instructions(code))
    loaded = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    # A store to one of the function's own cells is only an assignment.
    effects = any(step.opname in _EFFECTS and step.argval not in code.co_cellvars for step in steps)
    return _Code(
        tuple(sorted(loaded.union(*(each.globals for each in inner)))),
        frozenset(code.co_names).union(*(each.names for each in inner)),
        effects or any(each.has_effects for each in inner),
    )


@functools.cache
def _pure(activations: types.ModuleType | None) -> dict[int, Any]:
    """Functions of their arguments alone, by id."""
    found = _own + [getattr(builtins, name) for name in _PURE_BUILTINS.split()]
    for module in filter(None, (math, mx, activations)):
        found += [x for x in vars(module).values() if callable(x) and not isinstance(x, type)]
    return {id(each): each for each in found}


class _Walk:
    """Visits all that a function can reach. Given `replacements`, it returns copies."""

    def __init__(self, replacements: dict[int, mx.array] | None) -> None:
        self.arrays: dict[int, tuple[int, mx.array]] = {}  # by id, with their order
        self.key: list[Any] = []
        self.is_closed = self.is_literal = True
        self._replacements = replacements
        self._pure = _pure(sys.modules.get(_ACTIVATIONS))
        self._open: set[int] = set()

    def visit(self, value: Any, names: frozenset[str]) -> Any:
        """`names` are the attributes that the code at hand may read."""
        if isinstance(value, mx.array):
            order, _ = self.arrays.setdefault(id(value), (len(self.arrays), value))
            self.key.append((mx.array, order))
            return (self._replacements or {}).get(id(value), value)
        if id(value) in self._pure:
            self.key.append(id(value))
        elif isinstance(value, Sealed):
            self.key.append(value)
            self.is_literal &= value.is_literal
        elif value is None or type(value) in (str, bool, mx.Dtype):
            self.key.append((str(value), type(value)))
        elif type(value) in (int, float):
            self.key.append(repr(value))
            self.is_literal = False
        elif isinstance(value, types.ModuleType):
            self.key.append(value)
            self.is_closed &= value.__name__ in _PURE_MODULES and "random" not in names
        elif id(value) in self._open or len(self.key) > _MAX_VISITS:
            self.is_closed = False
        else:
            self._open.add(id(value))
            self.key.append(type(value))
            copied = self._visit_parts(value, names)
            self._open.remove(id(value))
            return copied
        return value

    def _visit_parts(self, value: Any, names: frozenset[str]) -> Any:
        if value.__class__ is not type(value):
            return self._visit_wrapper(value, names)
        if isinstance(value, types.FunctionType):
            return self._visit_function(value, names)
        if type(value) is functools.partial:
            names = names | names_used_by(value.func)
            self.key.append(tuple(value.keywords))
            parts = (value.func, value.args, tuple(value.keywords.values()))
            function, args, keywords = self.visit(parts, names)
            keywords = dict(zip(value.keywords, keywords, strict=True))
            return functools.partial(function, *args, **keywords)
        if isinstance(value, types.MethodType):
            parts = self.visit((value.__func__, value.__self__), names_used_by(value))
            return types.MethodType(*parts)

        if type(value).__module__ == _ACTIVATIONS:
            # MLX's own modules read nothing but their settings and parameters.
            held = sorted({*vars(value), *value} - {"_no_grad"})
            self.key.append(tuple(held))
            return self._with_attributes(value, frozenset(held))
        self.is_closed &= type(value) is tuple
        if type(value) in (tuple, list, dict) and len(value) > _MAX_VISITS:
            self.is_closed = False
            return value
        if type(value) is dict:
            return {key: self.visit(item, names) for key, item in value.items()}
        if type(value) in (tuple, list) or (isinstance(value, tuple) and hasattr(value, "_make")):
            self.key.append(len(value))
            items = [self.visit(item, names) for item in value]
            return getattr(value, "_make", type(value))(items)
        return self._visit_attributes(value, names)

    def _visit_wrapper(self, wrapper: Any, names: frozenset[str]) -> Any:
        """What mx.compile and mx.grad return poses as the function inside, so cannot be copied."""
        inside = _Walk(None)
        inside._open, inside.key = self._open, self.key
        if is_function := isinstance(wrapper, types.FunctionType):
            self.key.append(wrapper)
            inside._visit_function(wrapper, names)
        self.is_closed &= is_function and inside.is_closed and inside.is_literal
        self.is_closed &= not inside.arrays
        return wrapper

    def _visit_function(self, function: types.FunctionType, names: frozenset[str]) -> Function:
        code = _read(function.__code__)
        self.key.append(function.__code__)
        if code.has_effects:
            # A copy would keep its assignments to itself.
            self.is_closed = False
            return function
        self.is_literal &= not code.names & _SIZES

        seen = {}
        for name in code.globals:
            if name in function.__globals__:
                seen[name] = self.visit(function.__globals__[name], code.names)
            else:
                self.key.append(name)
                self.is_closed &= id(getattr(builtins, name, self)) in self._pure
        cells = [self._visit_cell(cell, code.names) for cell in function.__closure__ or ()]
        defaults = function.__defaults__ and self.visit(function.__defaults__, code.names)
        keywords = function.__kwdefaults__ and self.visit(function.__kwdefaults__, code.names)
        own = vars(function)
        self.is_closed &= own.keys() <= {"__wrapped__"} and "__wrapped__" not in names
        attributes = {name: self.visit(own[name], names) for name in sorted(names & own.keys())}
        if self._replacements is None:
            return function
        copied = types.FunctionType(function.__code__, seen, None, defaults, tuple(cells))
        copied.__kwdefaults__ = keywords
        vars(copied).update(own | attributes)
        return copied

    def _visit_cell(self, cell: types.CellType, names: frozenset[str]) -> types.CellType:
        try:
            contents = cell.cell_contents
        except ValueError:  # not assigned yet
            self.is_closed = False
            return cell
        return types.CellType(self.visit(contents, names))

    def _visit_attributes(self, value: Any, names: frozenset[str]) -> Any:
        if isinstance(value, type) or not isinstance(getattr(value, "__dict__", None), dict):
            return value
        if hasattr(type(value), "__del__"):  # a copy would release what the original holds
            return value
        pending = {*names, "__call__"}
        while pending:
            more = names_used_by(getattr(type(value), pending.pop(), None)) - names
            names, pending = names | more, pending | more
        return self._with_attributes(value, names)

    def _with_attributes(self, value: Any, names: frozenset[str]) -> Any:
        """An mlx.nn.Module is a dict, and keeps its arrays and children as items."""
        stores = [vars(value), value] if isinstance(value, dict) else [vars(value)]
        wanted = [(i, name) for i, store in enumerate(stores) for name in sorted(names & {*store})]
        parts = [self.visit(stores[i][name], names) for i, name in wanted]
        if not wanted or self._replacements is None:
            return value
        try:
            copied = copy.copy(value)
        except Exception:  # its own hooks may raise anything
            return value
        if vars(copied) is vars(value):
            return value
        # The copy may come to live in the graph of a compiled step that its original holds, and
        # Python's collector cannot see a cycle through that graph.
        for name, held in vars(value).items():
            if callable(held) and held.__class__ is not type(held):  # see `_visit_wrapper`
                with contextlib.suppress(TypeError):  # it takes no weak references
                    vars(copied)[name] = functools.partial(_call, weakref.proxy(value), name)
        for (i, name), part in zip(wanted, parts, strict=True):
            (vars(copied), copied)[i][name] = part
        return copied


def _call(owner: object, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(owner, name)(*args, **kwargs)


def names_used_by(member: Any) -> frozenset[str]:
    code = getattr(getattr(member, "fget", member), "__code__", None)
    return _read(code).names if isinstance(code, types.CodeType) else frozenset()
