"""MLPs and mixtures of experts, whose activations join the product before them.

A module looks at its layers on every call, and runs its own code if it cannot fuse them.
"""

from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlx_steelkit.integrations import probing, shortcuts
from mlx_steelkit.integrations.classes import (
    LEARNT,
    Change,
    Method,
    Unfamiliar,
    original_class,
    require_inherited,
    stock_class,
)
from mlx_steelkit.integrations.hedging import Attempt, is_allowed, pays, unless_declined
from mlx_steelkit.integrations.layers import Projection, kind_of, shortcut_of, weight_of
from mlx_steelkit.ops.layers import gated_call, gated_linear, linear
from mlx_steelkit.ops.moe import MIN_ROWS_TO_SORT, moe
from mlx_steelkit.ops.weights import Quantized
from mlx_steelkit.tracer.tracers import is_followed

Found = TypeVar("Found")

_EXPERT_LAYERS = ("gate_proj", "up_proj", "down_proj")


class _Learnt(NamedTuple):
    layers: tuple[str, ...]
    settings: list[Any]
    found: Any  # None if it was unfamiliar


def change_for(module: nn.Module) -> Change | None:
    own = original_class(module).__call__
    if isinstance(module, switch := stock_class("mlx_lm.models.switch_layers", "SwitchGLU")):
        require_inherited(module, switch, "__call__")
        _learn(module, _expert_activation)
        return Change("SwitchGLU, as moe", {"__call__": _mixture(own)})

    layers = [x for x in module.values() if probing.is_layer(x)]
    are_linear = all(kind_of(x) not in (None, "experts") for x in layers)
    if len(layers) not in (2, 3) or not are_linear or not probing.takes_one_array(module):
        return None
    wiring = _learn(module, probing.wiring_of)
    is_gated = wiring.is_joined or len(wiring.firsts) == 2
    text = "MLP, as gated_linear" if is_gated else "MLP, as linear with an epilogue"
    return Change(text, {"__call__": _fused(own)})


def _learn(module: Any, probe: Callable[[Any], Found]) -> Found:
    found = probe(module)
    _remember(module, found)
    return found


def _remember(module: Any, found: Any) -> None:
    layers = tuple(name for name, x in module.items() if probing.is_layer(x))
    vars(module)[LEARNT] = _Learnt(layers, probing.settings(module, layers), found)


def _recalled(module: Any, probe: Callable[[Any], Found]) -> Found | None:
    """Probes again if a setting or an activation has changed."""
    learnt = vars(module).get(LEARNT)
    if learnt and probing.settings(module, learnt.layers) == learnt.settings:
        return learnt.found
    try:
        return _learn(module, probe)
    except Unfamiliar:
        _remember(module, None)
        return None


def _is_learning(module: Any, x: mx.array) -> bool:
    """A fused activation's gradient repeats its products, which would cost more than it saved."""
    if not module.training:
        return False
    return is_followed(x, *dict(tree_flatten(module.trainable_parameters())).values())


def _fused(own: Method) -> Method:
    def attempt(self: Any, x: mx.array) -> mx.array | None:
        wiring = _recalled(self, probing.wiring_of)
        firsts = [Projection.of(self[name]) for name in wiring.firsts] if wiring else [None]
        gate, up = firsts[0], firsts[-1]
        if not (wiring and gate and up) or _is_learning(self, x):
            return None
        if (format := gate.format) != up.format:
            return None

        def hidden() -> mx.array:
            return _hidden(wiring, gate, up, gate.received(x))

        # Asking would run an adapter's dropout.
        is_adapted = gate.adapter is not None or up.adapter is not None
        key = (format[0], wiring.activation)
        if is_allowed() if is_adapted else pays(x, key, hidden):
            return self[wiring.last](hidden())
        return None

    return unless_declined(own, attempt, _shortened)


def _shortcut_of(
    layers: Sequence[Any], activation: probing.Activation, indices: mx.array | None = None
) -> Callable[..., mx.array]:
    if len(layers) == 1:
        return shortcut_of(layers[0], indices, activation)
    gate, up = ((weight_of(layer), layer.get("bias"), None) for layer in layers)
    return shortcuts.product(gated_call(gate, up, indices, False)[0], activation)


def _shortened(module: Any) -> Attempt | None:
    """For plain layers that are not in training, which would have to be asked about each time."""
    firsts, last, activation, is_joined = vars(module)[LEARNT].found
    layers = [module[name] for name in firsts]
    is_unchanged = shortcuts.family_unchanged(module, but=last)
    if not is_unchanged or module.training or is_joined or set(map(kind_of, layers)) != {"linear"}:
        return None
    hidden, gate, up = _shortcut_of(layers, activation), firsts[0], firsts[-1]

    def again(self: Any, x: mx.array) -> mx.array | None:
        return self[last](hidden(x, (self[gate], self[up]))) if is_unchanged(self) else None

    return again


def _hidden(wiring: probing.Wiring, gate: Projection, up: Projection, x: mx.array) -> mx.array:
    w, bias, lora = weight_of(gate.base), gate.base.get("bias"), gate.lora(x)
    sides: Iterable[tuple[Any, Any, Any]]
    if len(wiring.firsts) == 2:
        sides = (w, bias, lora), (weight_of(up.base), up.base.get("bias"), up.lora(x))
    elif wiring.is_joined:
        sides = zip(
            w.split(2) if isinstance(w, Quantized) else mx.split(w, 2),
            [None] * 2 if bias is None else mx.split(bias, 2),
            [None] * 2 if lora is None else [(lora[0], b) for b in mx.split(lora[1], 2, 1)],
            strict=True,
        )
    else:
        return linear(x, w, bias, epilogue=wiring.activation, lora=lora)
    (w_gate, gate_bias, gate_lora), (w_up, up_bias, up_lora) = sides
    return gated_linear(
        *(x, w_gate, w_up),
        gate_bias=gate_bias,
        up_bias=up_bias,
        gate_lora=gate_lora,
        up_lora=up_lora,
        activation=wiring.activation,
    )


def _expert_activation(module: Any) -> probing.Activation:
    return probing.activation_of(module.activation, lambda function, gate, up: function(up, gate))


def _mixture(own: Method) -> Method:
    def attempt(self: Any, x: mx.array, indices: mx.array) -> mx.array | None:
        activation, layers = _recalled(self, _expert_activation), [self[x] for x in _EXPERT_LAYERS]
        is_known = activation and all(kind_of(each) == "experts" for each in layers)
        if not is_known or _is_learning(self, x) or x.shape[:-1] != indices.shape[:-1]:
            return None
        if (format := Projection(layers[0]).format) != Projection(layers[1]).format:
            return None

        def kit() -> mx.array:
            gate, up, down = map(weight_of, layers)
            biases = [each.get("bias") for each in layers]
            return moe(x, gate, up, down, indices, biases=biases, activation=activation)

        return kit() if pays(x, (format, indices.shape), kit) else None

    return unless_declined(own, attempt, _shortened_mixture)


def _shortened_mixture(module: Any, indices: mx.array) -> Attempt | None:
    """`moe` where it sorts nothing."""
    is_unchanged, shape = shortcuts.family_unchanged(module), indices.shape
    if not is_unchanged or module.training or indices.size >= MIN_ROWS_TO_SORT:
        return None
    layers_of = itemgetter(*_EXPERT_LAYERS)
    *firsts, last = layers_of(module)
    hidden = _shortcut_of(firsts, vars(module)[LEARNT].found, indices)
    down = shortcut_of(last, indices)

    def again(self: Any, x: mx.array, indices: mx.array) -> mx.array | None:
        if indices.shape != shape or not is_unchanged(self):
            return None
        layers, indices = layers_of(self), mx.stop_gradient(indices)
        rows = x.reshape(*shape[:-1], 1, 1, -1)
        return down(hidden(rows, layers, indices), layers[2:], indices).squeeze(-2)

    return again
