"""mlx-lm's SwitchGLU, as `moe`."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_steelkit.families.gemm.ops.moe import MIN_ROWS_TO_SORT, moe
from mlx_steelkit.integrations import lookups
from mlx_steelkit.integrations.activations import activation_of
from mlx_steelkit.integrations.classes import Change, original_class
from mlx_steelkit.integrations.cost_rule import Replacement, pays, replacing
from mlx_steelkit.integrations.guards import Guard, Held, Unfamiliar
from mlx_steelkit.integrations.layers import product_of, projection_of
from mlx_steelkit.integrations.library import stock_class
from mlx_steelkit.integrations.mlps import is_learning, likely_inputs, require_alike
from mlx_steelkit.integrations.recording import no_layers, record

_LAYERS = ("gate_proj", "up_proj", "down_proj")


def _switch() -> Any:
    return stock_class("mlx_lm.models.switch_layers", "SwitchGLU")


def change_for(module: nn.Module) -> Change | None:
    if not isinstance(module, _switch()):
        return None
    lookups.require_stock_method(guard := Guard(module), guard.root, _switch(), "__call__")
    (x,) = likely_inputs([lookups.attribute(guard, guard.root, "gate_proj").value])
    _decide(guard, x, mx.zeros((*x.shape[:-1], 1), mx.uint32))
    return Change(
        "SwitchGLU, as moe", {"__call__": replacing(original_class(module), "__call__", _decide)}
    )


def _decide(
    guard: Guard, x: Any = None, indices: Any = None, *others: Any, **named: Any
) -> Replacement:
    lookups.require_stock_method(guard, guard.root, _switch(), "__call__")
    are_arrays = type(x) is type(indices) is mx.array and x.ndim and indices.ndim
    if others or named or not are_arrays or x.shape[:-1] != indices.shape[:-1]:
        raise Unfamiliar("its arguments are unusual")
    layers = [projection_of(guard, lookups.attribute(guard, guard.root, x)) for x in _LAYERS]
    shape, is_sorted = indices.shape, indices.size >= MIN_ROWS_TO_SORT
    rows = mx.zeros((indices.size, 1, 1) if is_sorted else (*shape, 1, 1), x.dtype)
    gate, up = (layer.result(guard, rows) for layer in layers[:2])
    require_alike(guard, layers[:2], ("experts",))
    require_alike(guard, layers[2:], ("experts",))

    function = lookups.attribute(guard, guard.root, "activation")
    recording = record(guard, function, (up, gate), {}, no_layers)
    if any(step.is_layer for step in recording.steps):
        raise Unfamiliar("its activation has parameters")
    activation = activation_of(recording, recording.inputs[::-1], recording.result)
    key = (layers[0].get(guard.held, "weight").shape, layers[0].coding, shape)
    hidden = product_of(guard, layers[:2], activation, indices)
    down = product_of(guard, layers[2:], None, indices)

    def kit(held: Held, x: mx.array, indices: mx.array) -> mx.array:
        if not is_sorted:  # what `moe` would do, with less Python
            rows, indices = x.reshape(*shape[:-1], 1, 1, x.shape[-1]), mx.stop_gradient(indices)
            return down(held, hidden(held, rows, indices), indices).squeeze(-2)
        w_gate, w_up, w_down = (layer.weight(held) for layer in layers)
        biases = [layer.get(held, "bias") for layer in layers]
        return moe(x, w_gate, w_up, w_down, indices, biases=biases, activation=activation)

    def run(held: Held, x: mx.array, indices: mx.array) -> mx.array | None:
        return None if is_learning(held, x) else kit(held, x, indices)

    def is_worth(held: Held, x: mx.array, indices: mx.array) -> bool | None:
        return not is_learning(held, x) and pays(x, key, lambda: kit(held, x, indices))

    return Replacement(run, is_worth)
