"""Runs a module's Python where it can touch nothing, to learn what it computes and what it reads.

The code gets symbols for its arrays, and read-only proxies for everything else: `self`, globals,
closures and defaults. A proxy makes each read through a guard, and refuses whatever it does not
know to be free of side effects. So if the code runs to its end, its tape stands for it exactly,
for arrays of these shapes and dtypes and for as long as the guard holds.
"""

import builtins
import functools
import math
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import mlx.core as mx

from mlx_steelkit.integrations import library, lookups
from mlx_steelkit.integrations.bytecode import summary
from mlx_steelkit.integrations.guards import Guard, Read, Unfamiliar, is_plain
from mlx_steelkit.integrations.tape import Node, Symbol, Tape, as_list, mapped, node_of, nodes_in

_BUILTINS = "abs all any bool dict divmod enumerate float int iter len list map max min next"
_BUILTINS += " pow range reversed round slice sorted str sum tuple zip"
# They reach an object only through its special methods, which a proxy sees.
_HARMLESS = {id(getattr(builtins, name)) for name in _BUILTINS.split()} | {id(mx.finfo)}
_HARMLESS |= {id(x) for x in (AssertionError, NotImplementedError, TypeError, ValueError)}
_HARMLESS |= {id(x) for x in vars(math).values() if type(x) is types.BuiltinFunctionType}


class Proxy:
    """Python finds special methods on the class, so those that are not here raise TypeError."""

    __slots__ = ("parts",)

    def __getattribute__(self, name: str) -> Any:
        return _forward(self, "attribute", name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _forward(self, "call", args, kwargs)

    def __getitem__(self, key: Any) -> Any:
        return _forward(self, "container", "__getitem__", "{}[{}]", key)

    def __contains__(self, key: Any) -> bool:
        return _forward(self, "contains", key)

    def __len__(self) -> int:
        return _forward(self, "container", "__len__", "len({})")

    def __bool__(self) -> bool:
        return _forward(self, "truth")

    def __iter__(self) -> Iterator[Any]:
        return _forward(self, "items")

    def _changes(self, *_: Any) -> NoReturn:
        raise Unfamiliar("a call changes its state")

    def _inspects(self, *_: Any) -> NoReturn:
        raise Unfamiliar("it compares or prints an object")

    __setattr__ = __delattr__ = __setitem__ = __delitem__ = _changes
    __eq__ = __ne__ = __hash__ = __repr__ = __format__ = __reversed__ = _inspects


def parts(proxy: Proxy) -> tuple["Recorder", Read]:
    return object.__getattribute__(proxy, "parts")


def _forward(proxy: Proxy, method: str, *args: Any) -> Any:
    recorder, read = parts(proxy)
    return getattr(recorder, method)(read, *args)


def _refuse_import(*_: Any) -> NoReturn:
    raise Unfamiliar("its code imports a module")


class _Globals(dict[str, Any]):
    def __init__(self, recorder: "Recorder", scope: dict[str, Any]) -> None:
        self.recorder, self.scope = recorder, scope
        self["__builtins__"] = {"__import__": _refuse_import}

    def __missing__(self, name: str) -> Any:
        guard, scope = self.recorder.guard, self.scope
        if name not in scope and not guard.test(f"{name!r} in {{}}", scope):
            return self.recorder.stand_in(guard.read(f"{{}}[{name!r}]", vars(builtins)))
        return self.recorder.named(guard.read(f"{{}}[{name!r}]", scope), name)


class Recorder:
    """`inputs` has a node for each value that the guard holds for the tape, with its place."""

    def __init__(self, guard: Guard, tape: Tape, is_compiled: bool = False) -> None:
        self.guard, self.tape, self._is_compiled = guard, tape, is_compiled
        self.inputs: dict[Node, int] = {}
        self.compares_identities = self._may_be_stale = False
        self._known: dict[int, tuple[Read, Any]] = {}  # by the object's address

    def stand_in(self, read: Read) -> Any:
        """What the code gets for a value from outside."""
        guard, value = self.guard, read.value
        if is_plain(value) or id(value) in _HARMLESS:
            return guard.fix(read)
        if _is_constant(value):
            guard.fix(read)
        elif (known := self._known.get(id(value))) and known[0].name != read.name:
            guard.test("{} is {}", read, known[0])
        else:
            guard.kind(read)
        if id(value) not in self._known:
            self._known[id(value)] = read, self.new_stand_in(read)
        return self._known[id(value)][1]

    def new_stand_in(self, read: Read) -> Any:
        if type(read.value) is mx.array:
            return self.held(read, self.tape.symbol(read.value.shape, read.value.dtype))
        object.__setattr__(proxy := Proxy(), "parts", (self, read))
        return proxy

    def held(self, read: Read, symbol: Symbol) -> Symbol:
        symbol.node.is_shared = True
        self.inputs[symbol.node] = self.guard.hold(read)
        return symbol

    def node_of(self, x: Any) -> Any:
        """As the tape's `node_of`, but it takes any object."""
        if type(x) is not Proxy:
            return node_of(x)
        self.inputs[node := Node()] = self.guard.hold(parts(x)[1])
        return node

    def finish(self) -> None:
        """`is` must give the same answers on any other objects that pass the guard."""
        if self.compares_identities:
            reads = [read for read, _ in self._known.values()]
            self.guard.test(f"len({{{{{'id({}), ' * len(reads)}}}}}) == {len(reads)}", *reads)
        self._known.clear()  # its proxies refer back here, and so would keep the call's arrays

    def named(self, read: Read, name: str) -> Any:
        """A compiled function keeps the values of its first call, which nobody can read back."""
        found = self.stand_in(read)
        if self._is_compiled and not library.is_own(read.value, name):
            if type(read.value) not in (types.FunctionType, library.COMPILED):
                raise Unfamiliar(f"a compiled function reads {name}")
            self._may_be_stale = True
        return found

    def attribute(self, owner: Read, name: str) -> Any:
        guard, cls = self.guard, type(owner.value)
        member = lookups.on_class(cls, name)
        if type(member) is property:
            guard.fix(guard.read(f"{{}}.{name}", cls))
            return self.call(guard.read("{}.fget", member), (self.stand_in(owner),), {})
        if member is dict.get:
            return lambda key, default=None: (
                self.container(owner, "get", "{}.get({})", key)
                if self.contains(owner, key)
                else default
            )
        read = lookups.attribute(guard, owner, name)
        if lookups.is_patched_method(guard, owner, read, name):
            function = self.stand_in(lookups.method(guard, owner, name))
            return functools.partial(function, self.stand_in(owner))
        if cls is types.ModuleType and not is_plain(read.value):
            # A replay calls MLX's ops by their names, so a wrapper would apply twice.
            if owner.value in (mx, mx.fast) and not _is_from_mlx(guard.fix(read), name):
                raise Unfamiliar(f"{name} has been replaced")
            return self.named(read, name)
        return self.stand_in(read)

    def container(self, owner: Read, method: str, template: str, *keys: Any) -> Any:
        builtin = lookups.require_builtin(self.guard, owner, method)
        if not is_plain(keys):
            raise Unfamiliar("it indexes a container with an object")
        if builtin in (dict.__getitem__, dict.__contains__):  # a subclass looks them up each time
            return self.stand_in(self.guard.read("{}({}, {})", builtin, owner, *keys))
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
        if kind is library.Watched:
            return self._call_watched(guard.fix(callee), args, kwargs)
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
        if type(lookups.on_class(kind, "__call__")) is types.FunctionType:
            function = lookups.method(guard, callee, "__call__")
            return self._run(function, (self.stand_in(callee), *args), kwargs)
        name = value.__name__ if _is_constant(value) or kind in library.NATIVE else kind.__name__
        raise Unfamiliar(f"it calls {name}, which may have side effects")

    def _call_watched(self, op: library.Watched, args: Sequence[Any], kwargs: Any) -> Any:
        """No rule rebuilds a layer norm that a CPU spelled out, so its watcher would miss it."""
        result = self.tape.apply(op.__wrapped__, args, kwargs)
        if op.__wrapped__.__name__ == "layer_norm":
            self.tape.steps[-1] = self.tape.steps[-1]._replace(function=op, is_apart=True)
        return result

    def _run(self, function: Read, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        def part(name: str) -> Read:
            return self.guard.read(f"{{}}.{name}", function)

        code, scope = self.guard.fix(part("__code__")), self.guard.fix(part("__globals__"))
        if obstacle := summary(code).obstacle:
            raise Unfamiliar(f"its code {obstacle}")
        self.compares_identities |= summary(code).compares_identities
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
        if any(x.varies for x in nodes_in(mapped(node_of, (tuple(args), kwargs)))):
            raise Unfamiliar("it gives a compiled function an array of the cache's length")
        inner = Recorder(self.guard, tape := Tape(), is_compiled=True)
        given = mapped(
            lambda x: Symbol(tape, Node(x.node.blank, True)) if type(x) is Symbol else x,
            (tuple(args), kwargs),
        )
        try:
            result = inner._run(callee, *given)
        finally:
            inner._known.clear()
        if inner._may_be_stale:  # only a real call is sure to get the function that it first saw
            self._may_be_stale = True
            result = mapped(lambda x: self.tape.symbol(x.shape, x.dtype), result)
            self.tape.call(callee.value, args, kwargs, *(x.node for x in as_list(result)))
            return result
        names = [step.function.__name__ for step in tape.steps]
        return self.tape.apply(callee.value, args, kwargs, names)

    def _real(self, x: Any) -> Any:
        """Its class is guarded, and a class itself is fixed."""
        if type(x) is Proxy:
            return parts(x)[1].value
        if type(x) is Symbol and (x.node.is_offset or (x.node.varies and not x.node.is_mask)):
            raise Unfamiliar("it asks what kind of thing the cache gave")
        return x.node.blank if type(x) is Symbol else x

    def _is_instance(self, x: Any, classes: Any) -> bool:
        real = self._real(classes)
        if type(real) is tuple:
            return any(self._is_instance(x, each) for each in classes)
        if not _is_constant(real) or type(real).__instancecheck__ is not type.__instancecheck__:
            raise Unfamiliar("it asks isinstance about something other than a plain class")
        return isinstance(self._real(x), real)

    def _reflect(self, builtin: Any, x: Any, name: str, *default: Any) -> Any:
        if type(x) is not Proxy:
            is_there = hasattr(self._real(x), name)
        else:
            is_there = lookups.has_attribute(self.guard, parts(x)[1], name)
        if builtin is hasattr:
            return is_there
        return getattr(x, name) if is_there or not default else default[0]

    def _super(self, *args: Any) -> Any:
        if not args:
            frame: Any = sys._getframe()
            while type(frame.f_globals) is not _Globals:
                frame = frame.f_back
            args = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
        return _Super(self, *(parts(x)[1] for x in args))


class _Super:
    """What `super()` gives, for methods alone."""

    def __init__(self, recorder: Recorder, cls: Read, owner: Read) -> None:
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
    if type(value) is types.BuiltinFunctionType:  # a method is new at each read, and has an owner
        return isinstance(value.__self__, types.ModuleType | None)
    kinds = (types.ModuleType, library.COMPILED, *library.NATIVE)
    return type(value) in kinds or issubclass(type(value), type)


def _is_from_mlx(value: object, name: str) -> bool:
    return library.is_op(value) or library.is_own(value, name)
