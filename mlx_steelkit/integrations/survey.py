"""What the report needs to know beyond the rules: which layers never run, and what was missed.

It also picks the modules that are worth a trace. Nothing that a model computes depends on this
file, so it may judge by names.
"""

import functools
import re
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import mlx.nn as nn
from mlx.utils import tree_flatten

from mlx_steelkit.integrations.attention import ATTEND
from mlx_steelkit.integrations.bytecode import Summary, summary
from mlx_steelkit.integrations.classes import original_class
from mlx_steelkit.integrations.layers import kind_of
from mlx_steelkit.integrations.lookups import on_class

_PRODUCTS = frozenset(("einsum", "matmul", "quantized_matmul", "tensordot"))
_ATTENTION = re.compile(r"(Attention|Attn)(Block)?$")
_RECURRENCE = re.compile(r"DeltaNet|GRU|LSTM|Mamba|RNN|Recurren|SSM")
_LISTED = re.compile(r"(^|\.)\d+\.")  # the path of something inside an item of a list
_STATE = frozenset(("cache", "cell", "hidden", "state"))


class Place(NamedTuple):
    path: str
    module: nn.Module
    ancestors: tuple[nn.Module, ...]  # from the model down to its parent


def places(model: nn.Module) -> list[Place]:
    """Every module, by path. A child may refer back to an ancestor."""
    found, pending = [], [Place("", model, ())]
    while pending:
        found.append(place := pending.pop())
        line = (*place.ancestors, place.module)
        children = tree_flatten(nn.Module.children(place.module), is_leaf=nn.Module.is_module)
        for name, child in dict(children).items():
            if isinstance(child, nn.Module) and not any(child is each for each in line):
                pending.append(Place(f"{place.path}.{name}" if place.path else name, child, line))
    return sorted(found, key=lambda place: place.path)


def _functions(cls: type, names: Sequence[str]) -> Iterator[Any]:
    """Those methods, and the methods and global functions that they name, and so on."""
    pending, seen = [on_class(cls, name) for name in names], set()
    while pending:
        function = pending.pop()
        function = getattr(function, "fget", getattr(function, "__func__", function))
        if not isinstance(function, types.FunctionType) or function.__code__ in seen:
            continue
        seen.add(function.__code__)
        yield function
        found = summary(function.__code__)
        pending += [function.__globals__.get(name) for name in found.globals]
        pending += [vars(base).get(name) for base in _own_bases(cls) for name in found.names]


def _own_bases(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if base not in nn.Module.__mro__]


@functools.lru_cache(maxsize=512)
def _code(cls: type, *names: str) -> list[Summary]:
    return [summary(function.__code__) for function in _functions(cls, names)]


def _calls(module: nn.Module) -> list[Summary]:
    return _code(original_class(module), "__call__", "as_linear")


def _methods(module: nn.Module) -> list[Summary]:
    cls = original_class(module)
    return _code(cls, *(x for base in _own_bases(cls) for x in vars(base) if x != "__init__"))


def has_matrices(module: nn.Module) -> bool:
    """Whether it is likely to be a linear layer, though perhaps of a class that is not known."""
    rank = getattr(dict.get(module, "weight"), "ndim", 0)
    return rank in (2, 3) and kind_of(module)[0] != "head"


def may_fuse(module: nn.Module) -> bool:
    """Whether it has layers or attention, but no list of blocks. Those then share one trace."""
    method = on_class(original_class(module), "__call__")
    if kind_of(module)[0] or type(method) is not types.FunctionType:
        return False
    layers = [place for place in places(module)[1:] if has_matrices(place.module)]
    # An adapter in a list is a layer, and no block.
    paths = (x.path.removesuffix(".linear" * ("lora_a" in x.ancestors[-1])) for x in layers)
    is_stack = any(map(_LISTED.search, paths))
    return not is_stack and (len(layers) > 1 or attends(module))


def is_bypassed(place: Place) -> bool:
    """Whether its parent takes this layer's weight, and never calls it."""
    if not place.ancestors or kind_of(place.module)[0] in ("", "head"):
        return False
    name, code = place.path.rpartition(".")[2], _calls(place.ancestors[-1])
    is_read = any((name, "weight") in each.chains for each in code)
    return is_read and not any(name in each.called for each in code)


def is_only_looked_up(place: Place) -> bool:
    """Whether it is an embedding that the model does not use as its head."""
    if not place.ancestors or kind_of(place.module)[0] != "head":
        return False
    *rest, name = place.path.split(".")
    if wrapper := _code(original_class(place.ancestors[-1]), "as_linear"):  # an adapter
        if "as_linear" not in wrapper[0].names or not rest:
            return "as_linear" not in wrapper[0].names
        name = rest[-1]
    for ancestor in place.ancestors:
        for code in _methods(ancestor):
            if {"as_linear", name} <= code.names:
                return "lm_head" in code.names and "lm_head" in ancestor
    return True


def left_out(module: nn.Module, unfused: str) -> str | None:
    """For a module that runs its own code, if a user would look for it. `unfused` may say why."""
    name = original_class(module).__name__
    if name.endswith("Linear"):
        return f"{name} is no linear layer that the kit knows"
    if recurs(module):
        return f"{name} is a recurrence or keeps a state, and the kit has no kernel for that"
    if unfused:
        return unfused
    if name.endswith(("MLP", "FeedForward")):
        return f"{name} is no MLP that the kit can fuse"
    is_block = any(attends(place.module) for place in places(module)[1:])
    if attends(module) or (_ATTENTION.search(name) and not is_block):
        return f"{name} calls no attention function that the kit knows"
    return None


def attends(module: nn.Module) -> bool:
    """Whether its own code calls an attention function, or has a softmax and two products."""
    names = frozenset[str]().union(*(each.names for each in _methods(module)))
    return ATTEND in names or ("softmax" in names and _products(_methods(module)) > 1)


def attends_by_hand(module: nn.Module) -> bool:
    """Whether its own code also multiplies arrays, which may be its keys."""
    return attends(module) and _products(_unquantized(module)) > 0


def masks_scores(module: nn.Module) -> bool:
    """Whether its own code applies a mask before a softmax."""
    return any({"softmax", "where"} <= each.names for each in _unquantized(module))


def _unquantized(module: nn.Module) -> list[Summary]:
    """Its code, without mlx-lm's attention over a quantized cache."""
    return [each for each in _methods(module) if "quantized_matmul" not in each.names]


def _products(code: list[Summary]) -> int:
    return sum(each.products + 2 * bool(each.names & _PRODUCTS) for each in code)


def recurs(module: nn.Module) -> bool:
    own, inside = _calls(module)[:1], [place.module for place in places(module)[1:]]
    if any(map(attends, (module, *inside))):
        return False
    if any(map(_takes_state, inside)):  # it may only be passing the state on
        return _takes_state(module) and any(x.has_item_store and not x.has_loop for x in own)
    is_scan = any(x.has_loop and "stack" in x.names for x in own)
    return is_scan or _takes_state(module) or bool(_RECURRENCE.search(type(module).__name__))


def _takes_state(module: nn.Module) -> bool:
    code = getattr(on_class(original_class(module), "__call__"), "__code__", None)
    return code is not None and bool(_STATE & {*code.co_varnames[2 : code.co_argcount]})
