"""Finds and replaces the arrays in nested lists, tuples, dicts and modules."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn

_CONSTANTS = (bool, int, float, str, type(None))
_SETTINGS = frozenset((*_CONSTANTS, mx.Dtype))
_CONTAINERS = (dict, list, tuple)
_NOTES = "_steelkit_"  # begins what a patched module remembers of its last call
RANDOM_STATE: Any = mx.random.state  # acts as a list of one key

Undo = list[tuple[Any, Any, Any]]  # a container, a key, and what was there


class Leaves:
    """The arrays of some trees in order, and a key that is equal if they would trace alike."""

    def __init__(self) -> None:
        self.arrays: list[mx.array] = []
        self.key: list[Any] = []
        self.modules: list[nn.Module] = []  # among the arguments
        self.named: list[Any] = []  # in the key by their addresses, which must not be reused
        self._seen: dict[int, int] = {}  # the order of each list and dict of state, by its address

    def add_arguments(self, tree: Any) -> "Leaves":
        if isinstance(tree, mx.array):
            return self.add_state(tree)
        if isinstance(tree, nn.Module):
            self.key.append(nn.Module)
            self.modules.append(tree)
        elif isinstance(tree, _CONTAINERS):
            for item in self._items(tree):
                self.add_arguments(item)
        elif isinstance(tree, _CONSTANTS):
            self.key.append((type(tree), repr(tree)))
        else:
            raise ValueError(
                "[compile] arguments must be trees of arrays, modules or constants (numbers, "
                f"strings or None), but one is a {type(tree).__name__}"
            )
        return self

    def add_state(self, tree: Any, in_module: bool = False) -> "Leaves":
        """Anything but an array is ignored, as mx.compile does, unless it is a module's."""
        if isinstance(tree, mx.array):
            self.arrays.append(tree)
            self.key += (tree.shape, tree.dtype)
        elif id(tree) in self._seen:  # it is shared, and its arrays are listed once
            self.key += (id, self._seen[id(tree)])
        elif isinstance(tree, _CONTAINERS):
            if not isinstance(tree, tuple):
                self._seen[id(tree)] = len(self._seen)
            if isinstance(tree, nn.Module):
                in_module = True
                for name, setting in vars(tree).items():
                    if name.startswith(_NOTES):
                        continue
                    is_frozen = name == "_no_grad"  # the names of the frozen parameters
                    self.key += (name, frozenset(setting) if is_frozen else self._setting(setting))
            for item in self._items(tree):
                self.add_state(item, in_module)
        elif tree is RANDOM_STATE:
            self.add_state(tree[0])
        elif in_module:
            self.key.append(self._setting(tree))
        return self

    def _items(self, tree: Any) -> Any:
        self.key += (type(tree), tuple(tree) if isinstance(tree, dict) else len(tree))
        return dict.values(tree) if isinstance(tree, dict) else tree

    def _setting(self, value: Any) -> Any:
        if type(value) in _SETTINGS:
            return repr(value)
        self.named.append(value)
        return id(value)


def mapped(tree: Any, change: Callable[[mx.array], Any], keep_modules: bool = False) -> Any:
    """A copy in which each array is changed, in order."""
    return _mapped(tree, change, keep_modules, {})


def _mapped(tree: Any, change: Any, keep_modules: bool, copies: dict[int, Any]) -> Any:
    """`copies` has the dataclasses so far, by their addresses, as one may refer back to another."""
    if isinstance(tree, mx.array):
        return change(tree)
    if isinstance(tree, list | tuple):
        return _like(tree, [_mapped(item, change, keep_modules, copies) for item in tree])
    if keep_modules and isinstance(tree, nn.Module):
        return tree
    if isinstance(tree, dict):
        tree = copy.copy(tree)
        for name, item in list(dict.items(tree)):
            tree[name] = _mapped(item, change, keep_modules, copies)
    elif id(tree) in copies:
        return copies[id(tree)]
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        tree = copies.setdefault(id(tree), copy.copy(tree))
        fields = [each.name for each in dataclasses.fields(tree) if hasattr(tree, each.name)]
        for name in dict.fromkeys([*fields, *getattr(tree, "__dict__", ())]):
            object.__setattr__(tree, name, _mapped(getattr(tree, name), change, False, copies))
    return tree


def _like(sequence: Any, items: list[Any]) -> Any:
    return getattr(sequence, "_make", type(sequence))(items)


def fill(
    tree: Any, arrays: Iterator[mx.array | None], undo: Undo, seen: set[int] | None = None
) -> Any:
    """Puts the next of `arrays` in the place of each of its own. None leaves one as it is."""
    seen = set() if seen is None else seen
    if isinstance(tree, mx.array):
        return tree if (new := next(arrays)) is None else new
    if tree is RANDOM_STATE:
        undo.append((tree, 0, tree[0]))
        _put(tree, 0, fill(tree[0], arrays, undo))
    elif isinstance(tree, tuple):
        items = [fill(item, arrays, undo, seen) for item in tree]
        if any(new is not old for new, old in zip(items, tree, strict=True)):
            return _like(tree, items)
    elif isinstance(tree, list | dict) and id(tree) not in seen:
        seen.add(id(tree))
        for key, old in list(dict.items(tree) if isinstance(tree, dict) else enumerate(tree)):
            if (new := fill(old, arrays, undo, seen)) is not old:
                undo.append((tree, key, old))
                tree[key] = new
    return tree


@contextlib.contextmanager
def filled(tree: Any, arrays: Iterator[mx.array]) -> Iterator[None]:
    """Afterwards each array is back in its place, if that place is still there."""
    undo: Undo = []
    try:
        fill(tree, arrays, undo)
        yield
    finally:
        for container, key, old in reversed(undo):
            if key in (container if isinstance(container, dict) else range(len(container))):
                _put(container, key, old)


def saved(*trees: Any) -> Callable[[], None]:
    """A function that gives every container and module in them the contents that it has now."""
    contents: dict[int, tuple[Any, Any]] = {}
    pending = list(trees)
    while pending:
        tree = pending.pop()
        if tree is RANDOM_STATE:
            contents[id(tree)] = tree, tree[0]
        elif isinstance(tree, tuple):
            pending += tree
        elif isinstance(tree, list | set | dict) and id(tree) not in contents:
            contents[id(tree)] = tree, list(dict.items(tree) if isinstance(tree, dict) else tree)
            pending += dict.values(tree) if isinstance(tree, dict) else tree
            pending += [vars(tree)] if isinstance(tree, nn.Module) else []

    def restore() -> None:
        for container, items in contents.values():
            if container is RANDOM_STATE:
                _put(container, 0, items)
            elif isinstance(container, list):
                container[:] = items
            elif isinstance(container, set):
                container.clear()
                container.update(items)
            else:
                container.clear()
                for key, item in items:
                    container[key] = item

    return restore


def _put(container: Any, key: Any, value: Any) -> None:
    if container is RANDOM_STATE:
        # It takes no assignment. A seed gives it a new array, which nobody else holds.
        mx.random.seed(0)
        container[0][...] = value
    else:
        container[key] = value
