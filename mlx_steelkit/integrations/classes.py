"""The classes that `patch` gives modules. They add behaviour, and no parameters."""

import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

Method = Callable[..., Any]


class Change(NamedTuple):
    """What a rule would do to a module."""

    text: str
    methods: Mapping[str, Method]


class Unfamiliar(Exception):
    """The module is of a kind that the kit serves, but must be left alone. The message says why."""


class Patched:
    """Marks a class that `patch` made. Its last base is the class that it replaced."""

    _change: str
    # See `hedging.unless_declined`.
    _steelkit_declined: int = -1
    _steelkit_last: Any = (None, None)

    def __reduce_ex__(self: Any, protocol: Any) -> tuple[Any, ...]:
        """Pickle cannot find the class by name. Where it was never made, the original serves."""
        identity = original_class(self), self._change
        return _blank, identity, own_attributes(self), None, iter(self.items())


# The attributes that a patched module may gain.
LEARNT, DECLINED, LAST = GAINED = "_steelkit", "_steelkit_declined", "_steelkit_last"

_made: dict[tuple[type, str], type] = {}


def original_class(module: object) -> Any:
    return type(module).__bases__[-1] if isinstance(module, Patched) else type(module)


def own_attributes(module: object) -> dict[str, Any]:
    return {name: x for name, x in vars(module).items() if name not in GAINED}


def patched_class(original: type, change: Change) -> type:
    key = original, change.text
    if key not in _made:
        _made[key] = type(
            f"Kit{original.__name__}",
            (Patched, original),
            {**change.methods, "_change": change.text},
        )
    return _made[key]


def stock_class(module: str, name: str) -> Any:
    """Matches nothing until its module is imported, as no model can hold one before that."""
    return getattr(sys.modules.get(module), name, Unfamiliar)


def require_inherited(module: object, stock: type, method: str) -> None:
    original = original_class(module)
    if getattr(original, method) is not getattr(stock, method):
        raise Unfamiliar(f"{original.__name__} has its own {method}")


def _blank(original: type, change: str) -> Any:
    cls: Any = _made.get((original, change), original)
    return cls.__new__(cls)
