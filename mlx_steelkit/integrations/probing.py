"""Finds out what an MLP computes, by running its code with stand-ins for its linear layers.

No weight is read. What lies between the layers must trace to an element-wise program of their
results alone, or else match a known activation.
"""

import contextlib
import copy
import inspect
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlx_steelkit.integrations.classes import Unfamiliar, original_class, own_attributes
from mlx_steelkit.tracer.captures import known_pure, names_used_by
from mlx_steelkit.tracer.trace import Trace, complete

Activation = Callable[..., mx.array]

# Code that reads these may do something else on another input, or at another time.
_CAPRICIOUS = frozenset(("shape", "size", "ndim", "len", "float16", "bfloat16", "random"))
_SHAPE = (2, 3, 8)


class Wiring(NamedTuple):
    """`last(activation(*(layer(x) for layer in firsts)))`, by the layers' names."""

    firsts: tuple[str, ...]
    last: str
    activation: Activation
    is_joined: bool = False  # the one first layer gives the activation's two arguments, in halves


def is_layer(x: object) -> bool:
    """Any module with parameters stands for a linear layer here: it is called, or else checked."""
    return isinstance(x, nn.Module) and any(
        isinstance(each, mx.array) for module in x.modules() for each in module.values()
    )


def settings(module: Any, layers: tuple[str, ...]) -> list[Any]:
    """All that its code can read, besides those layers. Compare two to notice a change."""
    found: list[Any] = [original_class(module), own_attributes(module) | {"_no_grad": None}]
    for name, x in module.items():
        if name not in layers:
            is_array = isinstance(x, mx.array)
            found += [
                name,
                settings(x, ()) if isinstance(x, nn.Module) else id(x) if is_array else x,
            ]
    return found


def takes_one_array(module: nn.Module) -> bool:
    method = original_class(module).__call__
    if not inspect.isfunction(method):
        return False
    return method.__code__.co_argcount == len(inspect.signature(method).parameters) == 2


def wiring_of(module: Any) -> Wiring:
    """Raises Unfamiliar."""
    layers = tuple(name for name, x in module.items() if is_layer(x))
    with _probing():
        hollow = _hollow(module, layers)
        *firsts, last = _order(hollow, layers)

        def between(*results: mx.array) -> mx.array:
            given = dict(zip(firsts, map(mx.array, results), strict=True))  # which *= may change
            # No shape broadcasts with this input, so an activation that read it would raise.
            return _run(hollow, layers, mx.zeros((0, 0, 0)), given)[0][last]

        if len(firsts) == 1 and between(mx.zeros(_SHAPE)).shape != _SHAPE:
            return Wiring((firsts[0],), last, _matching(between), is_joined=True)
        return Wiring(tuple(firsts), last, _fusable(module, between, len(firsts)))


def activation_of(module: Any, call: Callable[..., mx.array]) -> Activation:
    """`call(module, gate, up)` as a function that reads nothing else. Raises Unfamiliar."""
    with _probing():
        hollow = _hollow(module, ()) if isinstance(module, nn.Module) else module
        return _fusable(module, lambda gate, up: call(hollow, gate, up), 2)


@contextlib.contextmanager
def _probing() -> Iterator[None]:
    try:
        with mx.stream(mx.cpu):
            yield
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        raise Unfamiliar(f"its code does not run on stand-ins: {error!r}") from error


def _hollow(module: Any, layers: tuple[str, ...]) -> Any:
    """A copy of today's settings, without the layers."""
    rest = {name: x for name, x in module.items() if name not in layers}
    if any(isinstance(x, mx.array) for x in dict(tree_flatten(rest)).values()):
        raise Unfamiliar("its activation has parameters")
    hollow = dict.__new__(original_class(module))
    vars(hollow).update(own_attributes(module))
    dict.update(hollow, copy.deepcopy(rest))
    for each in hollow.modules():
        if isinstance(each, nn.Dropout):
            if each.training and each._p_1 != 1:
                raise Unfamiliar("it applies dropout")
        elif names := names_used_by(type(each).__call__) & _CAPRICIOUS:
            raise Unfamiliar(f"its code reads {', '.join(sorted(names))}")
    return hollow


def _run(
    hollow: Any, layers: tuple[str, ...], x: mx.array, results: dict[str, mx.array]
) -> tuple[dict[str, mx.array], bool]:
    """What each layer was given, in order, and whether the last one's result was returned."""
    given: dict[str, mx.array] = {}
    returned: list[mx.array] = []

    def stand_in(name: str) -> Callable[[mx.array], mx.array]:
        def layer(argument: mx.array) -> mx.array:
            if name in given:
                raise Unfamiliar(f"it calls {name} twice")
            given[name] = argument
            returned.append(results[name] if name in results else mx.zeros(_SHAPE))
            return returned[-1]

        return layer

    module = copy.copy(hollow)
    dict.update(module, {name: stand_in(name) for name in layers})
    before = settings(module, layers)
    result = module(x)
    if settings(module, layers) != before:
        raise Unfamiliar("a call changes its state")
    return given, bool(returned) and result is returned[-1]


def _order(hollow: Any, layers: tuple[str, ...]) -> list[str]:
    x = mx.full((*_SHAPE[:2], 1), 2.0)
    results = {name: mx.full(_SHAPE, 3.0) for name in layers}
    given, is_returned = _run(hollow, layers, x, results)
    order = list(given) or [""]
    firsts, last = order[:-1], order[-1]
    if len(given) != len(layers) or any(given[name] is not x for name in firsts) or (x != 2).any():
        raise Unfamiliar("its layers do not all take its input")
    # An operator such as *= changes an array, and not its identity.
    if not is_returned or (results[last] != 3).any():
        raise Unfamiliar("it does more after its last layer")
    return order


# Layers that compute the same share a function, and so a kernel and its plans.
_activations: dict[Hashable, Activation] = {}


def _fusable(module: Any, function: Activation, count: int) -> Activation:
    traced = Trace("[patch] its activation", function, count, _SHAPE, 0, (), True, is_literal=True)
    try:
        program = complete(traced).program
    except (TypeError, ValueError) as error:
        raise Unfamiliar("its activation is not element-wise") from error
    if program is None or program.inputs:
        raise Unfamiliar(traced.obstacle or "its activation reads other arrays")
    # A program has lost any stop_gradient, so the code counts too.
    key = (program, original_class(module) if isinstance(module, nn.Module) else module)
    if key not in _activations:
        _activations[key] = known_pure(function)
    return _activations[key]


def _gated_by(function: Activation, is_swapped: bool) -> Activation:
    return known_pure(lambda a, b: function(b) * a if is_swapped else function(a) * b)


_KNOWN = [_gated_by(x, y) for x in (nn.silu, nn.gelu, nn.gelu_approx) for y in (False, True)]


def _matching(between: Activation) -> Activation:
    """The known activation that agrees with it, on halves that span any limit."""
    values = mx.sinh(mx.linspace(-9, 9, 64))
    a, b = (x.reshape(1, -1, 8) for x in mx.meshgrid(values, values))
    found = between(mx.concatenate([a, b], -1))
    for known in _KNOWN:
        scale = mx.maximum(mx.abs(a), 1) * mx.maximum(mx.abs(b), 1)
        if found.shape == a.shape and (mx.abs(found - known(a, b)) <= 1e-6 * scale).all().item():
            return known
    raise Unfamiliar("what it does with the halves of its first layer is no known activation")
