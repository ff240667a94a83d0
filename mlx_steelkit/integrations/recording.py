"""Runs a module's Python where it can touch nothing, to learn what it computes and what it reads.

The code gets symbols for its arrays, and read-only proxies for everything else: `self`, globals,
closures and defaults. A proxy makes each read through a guard, and refuses whatever it does not
know to be free of side effects. So if the code runs to its end, its tape stands for it exactly,
for inputs of these shapes and dtypes and for as long as the guard holds.
"""

import builtins
import functools
import math
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import mlx.core as mx
import mlx.nn as nn

from mlx_steelkit.integrations import library, lookups
from mlx_steelkit.integrations.bytecode import summary
from mlx_steelkit.integrations.guards import Guard, Read, Unfamiliar, is_plain
from mlx_steelkit.integrations.tape import Node, Step, Symbol, Tape, mapped

_BUILTINS = "abs all any bool dict divmod enumerate float int len list map max min pow range"
_BUILTINS += " reversed round slice str sum tuple zip"
# They reach an object only through its special methods, which a proxy sees.
_HARMLESS = {id(getattr(builtins, name)) for name in _BUILTINS.split()} | {id(mx.finfo)}
_HARMLESS |= {id(x) for x in (AssertionError, NotImplementedError, TypeError, ValueError)}
_HARMLESS |= {id(x) for x in vars(math).values() if type(x) is types.BuiltinFunctionType}


class Recording(NamedTuple):
    inputs: list[Node]
    steps: list[Step]
    result: Node
    numbers: set[float]  # those that are written in the code, and are no setting's value


def is_layer(x: object) -> bool:
    """A module with parameters. A call to one is a single step, and its code is not entered."""
    return isinstance(x, nn.Module) and _has_arrays(x, set())


def _has_arrays(x: object, seen: set[int]) -> bool:
    if not isinstance(x, dict | list | tuple) or id(x) in seen:
        return isinstance(x, mx.array)
    seen.add(id(x))
    return any(_has_arrays(each, seen) for each in (dict.values(x) if isinstance(x, dict) else x))


def record(
    guard: Guard,
    callee: Read,
    args: Sequence[mx.array],
    kwargs: dict[str, mx.array],
    result_of: Callable[[Read, mx.array], mx.array],
) -> Recording:
    """Of `callee(*args, **kwargs)`. See `Tape` for `result_of`. Raises Unfamiliar."""
    tape = Tape(result_of)
    recorder = _Recorder(guard, tape, callee)
    symbols, named = mapped(tape.input, (args, kwargs))
    try:
        result = recorder.stand_in(callee)(*symbols, **named)
    except Unfamiliar:
        raise
    except Exception as error:  # the code may raise anything, and will again when it really runs
        raise Unfamiliar(f"its code raises {type(error).__name__} on stand-ins") from error
    if type(result) is not Symbol:
        raise Unfamiliar("it does not return one array")
    return Recording(tape.inputs, tape.steps, result.node, recorder.numbers - recorder.settings)


class _Proxy:
    """Python finds special methods on the class, so those that are not here raise TypeError."""

    __slots__ = ("parts",)

    def __getattribute__(self, name: str) -> Any:
        return _forward(self, _Recorder.attribute, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _forward(self, _Recorder.call, args, kwargs)

    def __getitem__(self, key: Any) -> Any:
        return _forward(self, _Recorder.container, "__getitem__", "{}[{}]", key)

    def __contains__(self, key: Any) -> bool:
        return _forward(self, _Recorder.contains, key)

    def __len__(self) -> int:
        return _forward(self, _Recorder.container, "__len__", "len({})")

    def __bool__(self) -> bool:
        return _forward(self, _Recorder.truth)

    def __iter__(self) -> Iterator[Any]:
        return _forward(self, _Recorder.items)

    def _changes(self, *_: Any) -> NoReturn:
        raise Unfamiliar("a call changes its state")

    def _inspects(self, *_: Any) -> NoReturn:
        raise Unfamiliar("it compares or prints an object")

    __setattr__ = __delattr__ = __setitem__ = __delitem__ = _changes
    __eq__ = __ne__ = __hash__ = __repr__ = __format__ = __reversed__ = _inspects


def _parts(proxy: _Proxy) -> tuple["_Recorder", Read]:
    return object.__getattribute__(proxy, "parts")


def _forward(proxy: _Proxy, method: Callable[..., Any], *args: Any) -> Any:
    recorder, read = _parts(proxy)
    recorder.tape.settle()
    return method(recorder, read, *args)


class _Globals(dict[str, Any]):
    def __init__(self, recorder: "_Recorder", scope: dict[str, Any]) -> None:
        self.recorder, self.scope = recorder, scope

    def __missing__(self, name: str) -> Any:
        self.recorder.tape.settle()
        guard, scope = self.recorder.guard, self.scope
        if name not in scope and not guard.test(f"{name!r} in {{}}", scope):
            return self.recorder.stand_in(guard.read(f"{{}}[{name!r}]", vars(builtins)))
        return self.recorder.named(guard.read(f"{{}}[{name!r}]", scope), name)


class _Recorder:
    def __init__(self, guard: Guard, tape: Tape, entry: Read, is_compiled: bool = False) -> None:
        self.guard, self.tape = guard, tape
        self.numbers: set[float] = set()  # written in the code
        self.settings: set[float] = set()  # read from outside
        self._entry, self._is_compiled = entry, is_compiled
        self._proxies: dict[int, _Proxy] = {}

    def stand_in(self, read: Read) -> Any:
        """What the code gets for a value from outside."""
        guard, value = self.guard, read.value
        if type(value) in (int, float):
            self.settings.add(value)
        if is_plain(value) or id(value) in _HARMLESS:
            return guard.fix(read)
        if _is_constant(value):
            guard.fix(read)
        else:
            # `is` must give the same answers on any other objects that pass the guard.
            kind = guard.kind(read)
            for _, other in map(_parts, self._proxies.values()):
                if type(other.value) is kind and other.name != read.name:
                    guard.test("{} is {}", read, other)
        if id(value) not in self._proxies:
            self._proxies[id(value)] = proxy = _Proxy()
            object.__setattr__(proxy, "parts", (self, read))
        return self._proxies[id(value)]

    def named(self, read: Read, name: str) -> Any:
        """A compiled function keeps the values of its first call, which nobody can read back."""
        found = self.stand_in(read)
        if self._is_compiled and not library.is_own(read.value, name):
            raise Unfamiliar(f"a compiled function reads {name}")
        return found

    def attribute(self, owner: Read, name: str) -> Any:
        guard, cls = self.guard, type(owner.value)
        member = lookups.on_class(cls, name)
        if type(member) is property and cls is not mx.array:
            guard.fix(guard.read(f"{{}}.{name}", cls))
            return self.call(guard.read("{}.fget", member), (self.stand_in(owner),), {})
        if member is dict.get:
            return lambda key, default=None: (
                self.container(owner, "get", "{}.get({})", key)
                if self.contains(owner, key)
                else default
            )
        read = lookups.attribute(guard, owner, name)
        if cls is types.ModuleType and not is_plain(read.value):
            return self.named(read, name)
        return self.stand_in(read)

    def container(self, owner: Read, method: str, template: str, *keys: Any) -> Any:
        lookups.require_builtin(self.guard, owner, method)
        if not is_plain(keys):
            raise Unfamiliar("it indexes a container with an object")
        return self.stand_in(self.guard.read(template, owner, *keys))

    def contains(self, owner: Read, key: Any) -> bool:
        if isinstance(owner.value, dict):
            return self.container(owner, "__contains__", "{1} in {0}", key)
        return any(each == key for each in self.items(owner))

    def items(self, owner: Read) -> Iterator[Any]:
        lookups.require_builtin(self.guard, owner, "__iter__")
        items = self.guard.read("tuple({})", owner)
        count = self.guard.fix(self.guard.read("len({})", items))
        return iter([self.stand_in(self.guard.read(f"{{}}[{i}]", items)) for i in range(count)])

    def truth(self, owner: Read) -> bool:
        for name in ("__bool__", "__len__"):
            if self.guard.test(f"hasattr({{}}, {name!r})", type(owner.value)):
                lookups.require_builtin(self.guard, owner, name)
        return self.guard.test("{}", owner)

    def call(self, callee: Read, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        guard, value, kind = self.guard, callee.value, type(callee.value)
        if library.is_op(value) or value is mx.array:
            return self.tape.apply(value, args, kwargs)
        if kind is types.FunctionType:
            return self._run(callee, args, kwargs)
        if kind is library.COMPILED and isinstance(value, types.FunctionType):
            return self._call_compiled(callee, args, kwargs)
        if kind is types.MethodType:
            owner = self.stand_in(guard.read("{}.__self__", callee))
            return self.stand_in(guard.read("{}.__func__", callee))(owner, *args, **kwargs)
        if kind is functools.partial:
            function, first, named = (
                self.stand_in(guard.read(f"{{}}.{name}", callee))
                for name in ("func", "args", "keywords")
            )
            return function(*first, *args, **{name: named[name] for name in named} | kwargs)
        if value is isinstance:
            return self._is_instance(*args)
        if value is hasattr or value is getattr:
            return self._reflect(value, *args)
        if value is super:
            return self._super(*args)
        if is_layer(value) and value is not self._entry.value:
            return self.tape.call_layer(callee, args, kwargs)
        if type(lookups.on_class(kind, "__call__")) is types.FunctionType:
            function = lookups.method(guard, callee, "__call__")
            return self._run(function, (self.stand_in(callee), *args), kwargs)
        if kind in library.NATIVE and value.__module__ == mx.random.__name__:
            raise Unfamiliar("it draws random numbers, as dropout does")
        name = value.__name__ if _is_constant(value) else kind.__name__
        raise Unfamiliar(f"it calls {name}, which may have side effects")

    def _run(self, function: Read, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        def part(name: str) -> Read:
            return self.guard.read(f"{{}}.{name}", function)

        code, scope = self.guard.fix(part("__code__")), self.guard.fix(part("__globals__"))
        if obstacle := summary(code).obstacle:
            raise Unfamiliar(f"its code {obstacle}")
        self.numbers |= summary(code).numbers
        cells = [
            types.CellType(self.named(part(f"__closure__[{i}].cell_contents"), name))
            for i, name in enumerate(code.co_freevars)
        ]
        copy = types.FunctionType(code, _Globals(self, scope), None, None, tuple(cells))
        if len(args) < code.co_argcount:
            copy.__defaults__ = tuple(self.stand_in(part("__defaults__")) or ())
        if code.co_kwonlyargcount and (named := self.stand_in(part("__kwdefaults__"))):
            copy.__kwdefaults__ = {name: named[name] for name in named}
        return copy(*args, **kwargs)

    def _call_compiled(self, callee: Read, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """It stays one step, as mx.grad and mx.vmap return the same class. Its code is vetted."""
        self.tape.settle()
        tape = Tape(no_layers)
        inner = _Recorder(self.guard, tape, callee, is_compiled=True)
        given = mapped(
            lambda x: tape.input(x.node.blank) if type(x) is Symbol else x, (tuple(args), kwargs)
        )
        inner._run(callee, *given)
        self.numbers |= inner.numbers
        return self.tape.apply(callee.value, args, kwargs, frozenset(tape.used))

    def _real(self, x: Any) -> Any:
        """Its class is guarded, and a class itself is fixed."""
        if type(x) is _Proxy:
            return _parts(x)[1].value
        return x.node.blank if type(x) is Symbol else x

    def _is_instance(self, x: Any, classes: Any) -> bool:
        real = self._real(classes)
        if type(real) is tuple:
            return any(self._is_instance(x, each) for each in classes)
        if not _is_constant(real) or type(real).__instancecheck__ is not type.__instancecheck__:
            raise Unfamiliar("it asks isinstance about something other than a plain class")
        return isinstance(self._real(x), real)

    def _reflect(self, builtin: Any, x: Any, name: str, *default: Any) -> Any:
        if type(x) is not _Proxy:
            is_there = hasattr(self._real(x), name)
        else:
            is_there = lookups.has_attribute(self.guard, _parts(x)[1], name)
        if builtin is hasattr:
            return is_there
        return getattr(x, name) if is_there or not default else default[0]

    def _super(self, *args: Any) -> Any:
        if not args:
            frame: Any = sys._getframe()
            while type(frame.f_globals) is not _Globals:
                frame = frame.f_back
            args = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
        return _Super(self, *(_parts(x)[1] for x in args))


class _Super:
    """What `super()` gives, for methods alone."""

    def __init__(self, recorder: _Recorder, cls: Read, owner: Read) -> None:
        object.__setattr__(self, "parts", (recorder, cls, owner))

    def __getattribute__(self, name: str) -> Any:
        recorder, cls, owner = object.__getattribute__(self, "parts")
        bases = type(owner.value).__mro__
        found = [vars(x)[name] for x in bases[bases.index(cls.value) + 1 :] if name in vars(x)]
        if type(found[0]) is not types.FunctionType:
            raise Unfamiliar(f"it reads {name} through super()")
        return recorder.stand_in(recorder.guard.read(f"super({{}}, {{}}).{name}", cls, owner))


def _is_constant(value: object) -> bool:
    """These are guarded by identity. Any other object may differ from one module to the next."""
    kinds = (types.ModuleType, library.COMPILED, *library.NATIVE)
    return type(value) in kinds or issubclass(type(value), type)


def no_layers(layer: Read, x: mx.array) -> NoReturn:
    raise Unfamiliar("its activation has parameters")
