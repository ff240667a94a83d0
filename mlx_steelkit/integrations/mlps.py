"""MLPs, whose activations join the products before them."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from mlx_steelkit.core.quantized import Quantized
from mlx_steelkit.core.quirks.tracers import is_followed
from mlx_steelkit.families.gemm.ops.layers import gated_linear, linear
from mlx_steelkit.integrations.activations import Activation, activation_of
from mlx_steelkit.integrations.classes import Change, original_class
from mlx_steelkit.integrations.cost_rule import Replacement, pays, replacing
from mlx_steelkit.integrations.guards import Guard, Held, Read, Unfamiliar
from mlx_steelkit.integrations.layers import Projection, kind_of, product_of, projection_of
from mlx_steelkit.integrations.recording import is_layer, record
from mlx_steelkit.integrations.tape import Node, Step

_FIRST = ("linear", "scattering", "lora")


class _MLP(NamedTuple):
    """`last(activation(*(layer(x) for layer in firsts)))`."""

    firsts: list[Projection]
    last: int  # its place in what the guard holds
    activation: Activation
    is_joined: bool  # the one first layer gives the activation's two arguments, in halves


def change_for(module: nn.Module) -> Change | None:
    layers = [x for x in dict.values(module) if is_layer(x)]
    are_linear = all(kind_of(x)[0] in (*_FIRST, "gathering") for x in layers)
    if len(layers) not in (2, 3) or not are_linear or not _takes_one_array(module):
        return None
    reasons = []
    for x in likely_inputs(layers):
        try:
            found = _understood(Guard(module), x)
        except Unfamiliar as why:
            reasons.append(why)
            continue
        is_gated = found.is_joined or len(found.firsts) == 2
        text = "MLP, as gated_linear" if is_gated else "MLP, as linear with an epilogue"
        return Change(text, {"__call__": replacing(original_class(module), "__call__", _decide)})
    raise reasons[0]


def _takes_one_array(module: nn.Module) -> bool:
    method = original_class(module).__call__
    if not inspect.isfunction(method):
        return False
    return method.__code__.co_argcount == len(inspect.signature(method).parameters) == 2


def likely_inputs(layers: Iterable[nn.Module]) -> Iterable[mx.array]:
    """One for each layer. They serve the report alone: a real call is recorded with its own."""
    for layer in layers:
        guard = Guard(layer)
        found = projection_of(guard, guard.root)
        arrays = [guard.held[place] for place in found.arrays.values()]
        floats = [x.dtype for x in arrays if mx.issubdtype(x.dtype, mx.floating)]
        width = arrays[0].shape[-1] * 32 // (found.coding[1] if found.coding else 32)
        yield mx.zeros((2, 3, width), next(iter(floats), mx.bfloat16))


def _understood(guard: Guard, /, *args: Any, **kwargs: Any) -> _MLP:
    if len(args) + len(kwargs) != 1:
        raise Unfamiliar("it takes more than one array")
    known: dict[str, Projection] = {}

    def result_of(layer: Read, x: mx.array) -> mx.array:
        known[layer.name] = projection_of(guard, layer)
        if known[layer.name].kind == "experts":
            raise Unfamiliar("it calls experts")
        return known[layer.name].result(guard, x)

    recording = record(guard, guard.root, args, kwargs, result_of)
    calls = [step for step in recording.steps if step.is_layer]
    for name, child in dict.items(guard.root.value):
        if sum(step.function.value is child for step in calls) > 1:
            raise Unfamiliar(f"it calls {name} twice")
    if len(calls) not in (2, 3) or any(step.inputs() != recording.inputs for step in calls[:-1]):
        raise Unfamiliar("its layers do not all take its input")
    if calls[-1].outputs != [recording.result]:
        raise Unfamiliar("it does more after its last layer")

    firsts = [known[step.function.name] for step in calls[:-1]]
    require_alike(guard, firsts, _FIRST)
    sums = [step.outputs[0] for step in calls[:-1]]
    halves = _halves(recording.steps, sums[0]) if len(sums) == 1 else None
    activation = activation_of(recording, halves or sums, calls[-1].args[0])
    return _MLP(firsts, guard.hold(calls[-1].function), activation, bool(halves))


def require_alike(guard: Guard, layers: list[Projection], kinds: tuple[str, ...]) -> None:
    """That they can share a kernel. `Projection.result` has guarded their shapes."""
    held = guard.held
    formats = {(x.get(held, "weight").shape, x.coding, "group" in x.places) for x in layers}
    groups = [guard.held_read(x.places["group"]) for x in layers if "group" in x.places]
    if len(formats) > 1 or (groups and not guard.test("{} is {}", groups[0], groups[-1])):
        raise Unfamiliar("its first layers differ in shape or format")
    if any(layer.kind not in kinds for layer in layers):
        raise Unfamiliar("the kit cannot fuse its first layers")


def _halves(steps: list[Step], whole: Node) -> list[Node] | None:
    """The two halves of its last axis, if the tape takes them."""
    *rest, width = whole.blank.shape
    found = {}
    for step in steps:
        if step.is_layer or step.inputs() != [whole] or step.inside:
            continue
        if width % 2 or any(x.blank.shape != (*rest, width // 2) for x in step.outputs):
            continue
        if step.function.__name__ == "split" and len(step.outputs) == 2:
            return step.outputs
        if step.function.__name__ == "__getitem__" and type(step.args[1]) is tuple:
            *others, part = step.args[1]
            if type(part) is slice and all(x in (..., slice(None)) for x in others):
                found[range(width)[part]] = step.outputs[0]
    halves = range(width // 2), range(width // 2, width)
    return [found[half] for half in halves] if found.keys() >= {*halves} else None


def is_learning(held: Held, x: mx.array) -> bool:
    """A fused activation's gradient repeats its products, which would cost more than it saved."""
    if not vars(held[0]).get("_training"):
        return False
    return is_followed(x, *[each for each in held if type(each) is mx.array])


def _decide(guard: Guard, /, *args: Any, **kwargs: Any) -> Replacement:
    mlp = _understood(guard, *args, **kwargs)
    kinds, last = {layer.kind for layer in mlp.firsts}, mlp.last
    is_adapted = "lora" in kinds
    key = (mlp.firsts[0].get(guard.held, "weight").shape, len(mlp.firsts), mlp.activation.functions)
    hidden: Callable[[Held, mx.array], mx.array]
    if kinds == {"linear"} and not mlp.is_joined:
        hidden = product_of(guard, mlp.firsts, mlp.activation)
    else:
        hidden = lambda held, x: _hidden(mlp, held, x)  # noqa: E731

    def run(held: Held, /, *args: mx.array, **kwargs: mx.array) -> mx.array | None:
        (x,) = args or kwargs.values()
        return None if is_learning(held, x) else held[last](hidden(held, x))

    def is_worth(held: Held, /, *args: mx.array, **kwargs: mx.array) -> bool | None:
        (x,) = args or kwargs.values()
        # Asking would run an adapter's dropout.
        return not is_learning(held, x) and (is_adapted or pays(x, key, lambda: hidden(held, x)))

    return Replacement(run, is_worth)


def _hidden(mlp: _MLP, held: Held, x: mx.array) -> mx.array:
    x = mlp.firsts[0].received(held, x)
    sides: Any = [(y.weight(held), y.get(held, "bias"), y.lora(held, x)) for y in mlp.firsts]
    w, bias, lora = sides[0]
    if mlp.is_joined:
        sides = zip(
            w.split(2) if isinstance(w, Quantized) else mx.split(w, 2),
            [None] * 2 if bias is None else mx.split(bias, 2),
            [None] * 2 if lora is None else [(lora[0], b) for b in mx.split(lora[1], 2, 1)],
            strict=True,
        )
    elif len(sides) == 1:
        return linear(x, w, bias, epilogue=mlp.activation, lora=lora)
    (w_gate, gate_bias, gate_lora), (w_up, up_bias, up_lora) = sides
    return gated_linear(
        *(x, w_gate, w_up),
        gate_bias=gate_bias,
        up_bias=up_bias,
        gate_lora=gate_lora,
        up_lora=up_lora,
        activation=mlp.activation,
    )
