"""The classes that `patch` gives modules. They add behaviour, and no parameters."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

Method = Callable[..., Any]


class Change(NamedTuple):
    """What a rule would do to a module."""

    text: str
    methods: Mapping[str, Method]
    is_fused: bool = False  # its graphs take in its children's work


class Patched:
    """Marks a class that `patch` made. Its last base is the class that it replaced."""

    _steelkit_change: Change
    # The size that a module last declined, and the case that it last took.
    _steelkit_declined: int = -1
    _steelkit_last: Any = (None, None)

    def __init_subclass__(cls) -> None:
        """Keeps the original's hook, which may register its subclasses, from running."""

    def __reduce_ex__(self: Any, protocol: Any) -> tuple[Any, ...]:
        """Pickle cannot find the class by name. Where it was never made, the original serves."""
        identity = original_class(self), self._steelkit_change.text
        state = {name: x for name, x in vars(self).items() if name not in GAINED}
        return _blank, identity, state, None, iter(self.items())


# The attributes that a patched module may gain.
DECLINED, LAST = GAINED = "_steelkit_declined", "_steelkit_last"

_made: dict[tuple[type, str], Any] = {}


def original_class(module: object) -> Any:
    return type(module).__bases__[-1] if isinstance(module, Patched) else type(module)


def patched_class(original: type, change: Change) -> type:
    """Modules share it, until one of the methods that it stands in for is replaced."""
    key, methods = (original, change.text), [getattr(original, name) for name in change.methods]
    sources = [(each, getattr(each, "__code__", None)) for each in methods]
    if key not in _made or _made[key]._steelkit_sources != sources:
        members = {**change.methods, "_steelkit_change": change, "_steelkit_sources": sources}
        _made[key] = type(f"Kit{original.__name__}", (Patched, original), members)
    return _made[key]


def _blank(original: type, change: str) -> Any:
    cls: Any = _made.get((original, change), original)
    return cls.__new__(cls)
