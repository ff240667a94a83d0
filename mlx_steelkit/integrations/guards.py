"""Guards: the facts that a decision rests on, as one function that checks them again.

Code that looks at a module makes every read through a `Guard`. The guard evaluates the expression,
and also keeps its text, so what is checked later cannot differ from what was read. Expressions
start from the module, and so a guard serves any module of which the same facts are true.
"""

import functools
import types
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, NamedTuple, TypeVar

import mlx.core as mx

Result = TypeVar("Result")
# The root, and then each value that `Guard.hold` was given, as they are at this call.
Held = tuple[Any, ...]

_SCALARS = (type(None), type(...), bool, int, float, str, mx.Dtype)
_MAX_KEYS, _MAX_CASES, _FEW_CASES = 64, 512, 16


class Unfamiliar(Exception):
    """The module's own code must run. The message says why."""


class Read(NamedTuple):
    """A value, and the variable that has it in the guard's function."""

    name: str
    value: Any


def is_plain(value: object) -> bool:
    """Whether it is immutable, and its `repr` tells all about it."""
    return type(value) in _SCALARS or (type(value) is tuple and all(map(is_plain, value)))


def _same(value: object, plain: object) -> bool:
    """Unlike ==, this tells 1 from 1.0 and 0.0 from -0.0, and runs no code of the value's."""
    if type(plain) in (int, str) or (type(plain) is float and 0 != plain == plain):
        return type(value) is type(plain) and value == plain
    return is_plain(value) and repr(value) == repr(plain)


_HELPERS: dict[str, Any] = {"same": _same, "get": dict.get}


class Guard:
    """A template is a Python expression with a {} for each operand: a `Read`, or a constant."""

    def __init__(self, root: object) -> None:
        self.root = Read("root", root)
        self._lines: dict[str, None] = {}
        self._reads: dict[str, Read] = {}
        self._constants: dict[int, Read] = {}
        self._held = [self.root]

    def read(self, template: str, *operands: Any) -> Read:
        """Evaluates it. Nothing is guarded until the result is tested."""
        text = self._text(template, operands)
        if text not in self._reads:
            try:
                value = self._evaluate(template, operands)
            except (AttributeError, LookupError, ValueError):
                self._lines[f"try: {text}\n  except Exception: pass\n  else: return"] = None
                raise
            self._reads[text] = found = Read(f"v{len(self._reads)}", value)
            self._lines[f"{found.name} = {text}"] = None
        return self._reads[text]

    def test(self, template: str, *operands: Any) -> bool:
        """Whether it is true. The guard holds only while the answer is the same."""
        answer = bool(self._evaluate(template, operands))
        self._lines[f"if {'not ' * answer}({self._text(template, operands)}): return"] = None
        return answer

    def fix(self, read: Read) -> Any:
        """The value, which must stay this very object, or an equal one if it is plain."""
        may_be_copied = is_plain(read.value) and type(read.value) not in (type(None), bool)
        self.test("{0} is {1}" + " or same({0}, {1})" * may_be_copied, read, read.value)
        return read.value

    def kind(self, read: Read) -> Any:
        """The value's class, which must stay the same."""
        self.test("type({}) is {}", read, type(read.value))
        return type(read.value)

    def hold(self, read: Read) -> int:
        """Has the guard's function return this value too. Gives its place in `Held`."""
        self._held.append(read)
        return len(self._held) - 1

    def held_read(self, place: int) -> Read:
        return self._held[place]

    @property
    def held(self) -> Held:
        return tuple(read.value for read in self._held)

    def compiled(self) -> Callable[[Any], Held | None]:
        """Takes a root, and gives None unless every fact is true of it. It keeps only constants."""
        lines = [*self._lines, f"return {', '.join(read.name for read in self._held)},"]
        # A call copies a closure's cells, but not globals. Python tunes this copy of the code.
        code = _code("\n  ".join(lines)).replace()
        return types.FunctionType(code, _HELPERS | dict(self._constants.values()))

    def _text(self, template: str, operands: tuple[Any, ...]) -> str:
        return template.format(*(self._named(each).name for each in operands))

    def _named(self, x: Any) -> Read:
        if type(x) is Read:
            return x
        return self._constants.setdefault(id(x), Read(f"c{len(self._constants)}", x))

    def _evaluate(self, template: str, operands: tuple[Any, ...]) -> Any:
        values = [x.value if type(x) is Read else x for x in operands]
        return _evaluator(template, len(values))(*values)


@functools.lru_cache(maxsize=1024)
def _evaluator(template: str, count: int) -> Callable[..., Any]:
    names = [f"x{i}" for i in range(count)]
    return eval(f"lambda {', '.join(names)}: {template.format(*names)}", dict(_HELPERS))


@functools.lru_cache(maxsize=256)
def _code(body: str) -> types.CodeType:
    scope: dict[str, Any] = {}
    source = f"def holds(root):\n try:\n  {body}\n except Exception: return"
    exec(compile(source, "<guard>", "exec"), scope)
    return scope["holds"].__code__


class Case(NamedTuple):
    """What was decided, and whether that applies to a root."""

    holds: Callable[[Any], Held | None]
    result: Any  # None if the root was unfamiliar
    reason: str = ""  # why it was


class Guarded(Generic[Result]):
    """A bounded cache of `decide(guard, *args, **kwargs)`, which reads its root through `guard`."""

    def __init__(self, decide: Callable[..., Result], per_key: int = _FEW_CASES) -> None:
        self._decide, self._per_key = decide, per_key
        self._cases = OrderedDict[Hashable, tuple[Case, ...]]()  # the last used are at the end

    def __call__(self, root: object) -> Result | None:
        """For a decision that has no arguments, and holds nothing."""
        for holds, result, _ in self._cases.get(None, ()):
            if holds(root):
                return result
        return self.find(root, None)[0].result

    def known(self, root: object, key: Hashable) -> tuple[Case, Held] | None:
        for case in self._cases.get(key, ()):
            if held := case.holds(root):
                try:  # noqa: SIM105
                    self._cases.move_to_end(key)
                except KeyError:  # another thread dropped it
                    pass
                return case, held
        return None

    def count(self, key: Hashable) -> int:
        return len(self._cases.get(key, ()))

    def trim(self, key: Hashable) -> None:
        self._cases[key] = self._cases.get(key, ())[: _FEW_CASES - 1]

    def find(self, root: object, key: Hashable, /, *args: Any, **kwargs: Any) -> tuple[Case, Held]:
        """`key` must cover whatever `decide` reads of the arguments."""
        if found := self.known(root, key):
            return found
        guard, result, reason = Guard(root), None, ""
        try:
            result = self._decide(guard, *args, **kwargs)
        except Exception as why:  # whatever went wrong, the root's own code is right
            reason = str(why) if isinstance(why, Unfamiliar) else f"looking at it raised {why!r}"
        case, cases = Case(guard.compiled(), result, reason), self._cases.pop(key, ())
        self._cases[key] = (case, *cases[: self._per_key - 1])
        while len(self._cases) > _MAX_KEYS or sum(map(len, [*self._cases.values()])) > _MAX_CASES:
            self._cases.popitem(last=False)
        return case, guard.held
