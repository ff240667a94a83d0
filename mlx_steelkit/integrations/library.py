"""Tells MLX's and mlx-lm's own code from whatever has been put in its place."""

import functools
import os
import re
import sys
import types
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from mlx_steelkit.integrations.bytecode import summary
from mlx_steelkit.integrations.guards import Guard, Guarded, Read, Unfamiliar, is_plain

_PACKAGES = ("mlx", "mlx_lm", "math")
_BINDING: Any = type(mx.get_peak_memory)
NATIVE = types.BuiltinFunctionType, _BINDING  # the classes of functions that are not Python
# The class of what mx.compile returns, which poses as the function inside.
COMPILED: Any = type(mx.compile(lambda: None))
_OP_SIGNATURE = re.compile(r"stream: StreamOrDevice.* -> (list\[)?array\]?$")


class Watched:
    """A library's function while the kit itself notes its calls. It counts as unmodified."""

    def __init__(self, function: Callable[..., Any], noting: Callable[..., Any]) -> None:
        self.__wrapped__, self._noting = function, noting

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._noting(*args, **kwargs)


def stock_class(module: str, name: str) -> Any:
    """Matches nothing until its module is imported, as no model can hold one before that."""
    return getattr(sys.modules.get(module), name, Unfamiliar)


def is_op(value: Any) -> bool:
    """Whether it is a function of MLX's that only makes arrays from its arguments."""
    return type(value) is _BINDING and _gives_arrays(value, "mlx.core", "mlx.core.fast")


def is_draw(value: Any) -> bool:
    """Whether it is a function of MLX's that makes an array of random numbers."""
    return type(value) is _BINDING and _gives_arrays(value, mx.random.__name__)


@functools.cache
def _gives_arrays(function: Any, *modules: str) -> bool:
    is_local = function.__module__ in modules
    return is_local and bool(_OP_SIGNATURE.search(function.__nb_signature__[0][0]))


def is_own(value: Any, name: str) -> bool:
    """Whether one of the libraries defined it, under that qualified name."""
    if isinstance(value, types.FunctionType):
        # functools.wraps copies a function's names, but not its code or its globals.
        code, scope = value.__code__, value.__globals__
        return (
            (value.__qualname__, code.co_name) == (name, name.rpartition(".")[2])
            and _stem(code.co_filename) == _stem(scope.get("__file__") or "")
            and _is_library(scope.get("__name__"))
        )
    if type(value) is types.ModuleType:
        return _is_library(value.__name__)
    if type(value) in NATIVE or isinstance(value, type):
        return value.__name__ == name and _is_library(value.__module__)
    return type(value) in (_CACHED, Watched) and is_own(value.__wrapped__, name)


_CACHED: Any = type(_gives_arrays)


def _stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def _is_library(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _PACKAGES


def require_unmodified(guard: Guard, function: Read, name: str) -> None:
    """Guards that it is the library's own `name`, and so is every global that it can reach."""
    pending, seen = [(function, name, frozenset[str]())], set()
    while pending:
        read, name, attributes = pending.pop()
        value = guard.fix(read)
        code = guard.fix(guard.read("{}.__code__", value)) if _is_python(value) else None
        if not is_own(value, name) and (read is function or not is_plain(value)):
            raise Unfamiliar(f"{name} has been replaced")
        if (key := (id(value), attributes if code is None else None)) in seen:
            continue
        seen.add(key)
        if code:
            found, scope = summary(code), value.__globals__
            if value.__defaults__:
                guard.fix(guard.read("{}.__defaults__", value))
            for each in found.globals:
                if each in scope or guard.test(f"{each!r} in {{}}", scope):
                    pending.append((guard.read(f"{{}}[{each!r}]", scope), each, found.names))
        elif type(value) is types.ModuleType:
            for each in sorted(attributes & vars(value).keys()):
                pending.append((guard.read(f"{{}}.{each}", value), each, attributes))


@Guarded
def is_unmodified(guard: Guard) -> bool:
    """Takes a function, and answers for it under the name that it gives itself."""
    require_unmodified(guard, guard.root, guard.root.value.__qualname__)
    return True


def _is_python(value: object) -> bool:
    return type(value) is types.FunctionType
