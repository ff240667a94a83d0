"""Python's own look-ups, made through a guard. None of them runs a user's code."""

import collections
import inspect
import types
from typing import Any

import mlx.nn as nn

from mlx_steelkit.integrations.classes import Patched, original_class
from mlx_steelkit.integrations.guards import Guard, Read, Unfamiliar
from mlx_steelkit.integrations.library import require_unmodified

_MISSING = object()
_ORDINARY = (object, type, dict, list, tuple, types.SimpleNamespace, types.ModuleType)
_QUIET_DESCRIPTORS = (
    *(types.FunctionType, staticmethod, classmethod, types.MemberDescriptorType),
    type(collections.namedtuple("Fields", "first").first),  # type: ignore[attr-defined]
)


def on_class(cls: type, name: str) -> Any:
    """What the class or a base defines under that name, or None."""
    return next((vars(each)[name] for each in cls.__mro__ if name in vars(each)), None)


def attribute(guard: Guard, owner: Read, name: str) -> Read:
    is_entry = _require_quiet(guard, owner, name)
    if is_entry and dict.get(owner.value, name) is not None:
        return _entry(guard, owner, name)
    try:
        return guard.read(f"{{}}.{name}", owner)
    except AttributeError:
        raise Unfamiliar(f"{original_class(owner.value).__name__} has no {name}") from None


def _entry(guard: Guard, module: Read, name: str) -> Read:
    """What `Module.__getattr__` would give. Getting there takes Python ten times as long."""
    cls = type(module.value)
    guard.fix(guard.read("{}.__mro__", cls))
    guard.test(f"{name!r} in {{}}", guard.read("{}.__dict__", module))
    for base in cls.__mro__:
        if base not in _ORDINARY:
            guard.test(f"{name!r} in {{}}", guard.read("{}.__dict__", base))
    return guard.read(f"get({{}}, {name!r})", module)


def has_attribute(guard: Guard, owner: Read, name: str) -> bool:
    _require_quiet(guard, owner, name)
    return guard.test(f"hasattr({{}}, {name!r})", owner)


def _require_quiet(guard: Guard, owner: Read, name: str) -> bool:
    """That reading it runs no user's code. Tells whether it would be among a module's entries."""
    cls, value, is_entry = guard.kind(owner), owner.value, False
    found = inspect.getattr_static(value, name, _MISSING)
    getters = [on_class(each, name) for each in (cls, value) if isinstance(each, type)]
    if found is _MISSING:
        fallback = on_class(cls, "__getattr__")
        if cls is types.ModuleType:
            fallback = vars(value).get("__getattr__")
        if is_entry := fallback is nn.Module.__getattr__:
            require_unmodified(guard, guard.read("{}.__getattr__", cls), "Module.__getattr__")
            require_builtin(guard, owner, "get")
        else:
            getters.append(fallback and property(fallback))
    is_computed = any(hasattr(type(x), "__get__") and not _is_quiet(x) for x in getters)
    if is_computed or not _is_builtin(on_class(cls, "__getattribute__")):
        raise Unfamiliar(f"{cls.__name__} computes its {name}")
    if not name.isidentifier():
        raise Unfamiliar(f"it reads an attribute named {name!r}")
    return is_entry


def _is_quiet(descriptor: object) -> bool:
    return type(descriptor) in _QUIET_DESCRIPTORS or isinstance(descriptor, types.FunctionType)


def _is_builtin(method: object) -> bool:
    kinds = types.WrapperDescriptorType, types.MethodDescriptorType
    return isinstance(method, kinds) and method.__objclass__ in _ORDINARY


def require_builtin(guard: Guard, owner: Read, name: str) -> Any:
    """Guards that its method of that name is a dict's, a list's or a tuple's, and returns it."""
    cls = guard.kind(owner)
    found = guard.fix(guard.read(f"getattr({{}}, {name!r}, None)", cls))
    if not _is_builtin(found) or hasattr(cls, "__missing__"):
        raise Unfamiliar(f"it uses {cls.__name__}.{name}")
    return found


def is_patched_method(guard: Guard, owner: Read, found: Read, name: str) -> bool:
    """Whether an attribute is a method that `patch` gave its owner."""
    ours = isinstance(owner.value, Patched) and owner.value._steelkit_change.methods.get(name)
    if not ours or guard.kind(found) is not types.MethodType:
        return False
    return guard.test("{0}.__func__ is {1} and {0}.__self__ is {2}", found, ours, owner)


def method(guard: Guard, owner: Read, name: str) -> Read:
    """The function behind a method, as it would be if `patch` had left the class alone."""
    cls = guard.kind(owner)
    found = guard.read(f"getattr({{}}, {name!r}, None)", cls)
    ours = issubclass(cls, Patched) and cls._steelkit_change.methods.get(name)
    if ours and guard.test("{} is {}", found, ours):
        cls = original_class(owner.value)
        found = guard.read(f"{{}}.{name}", cls)
    if type(on_class(cls, name)) is not types.FunctionType:
        guard.kind(found)
        raise Unfamiliar(f"{cls.__name__}.{name} is no Python function")
    return found


def require_stock_method(guard: Guard, owner: Read, stock: type, name: str) -> Any:
    """Guards that the method is the one that the library wrote for `stock`, and returns it."""
    found = method(guard, owner, name)
    if guard.fix(found) is not getattr(stock, name):
        raise Unfamiliar(f"{original_class(owner.value).__name__} has its own {name}")
    require_unmodified(guard, found, f"{stock.__name__}.{name}")
    return found.value
