"""Shows that a model's logits are one linear layer's output, through an element-wise function.

The layer is made to return a stand-in, and the graph from that to the logits is read. So a scale or
a softcap is found by what the model does, whatever its config calls it.
"""

import contextlib
import copy
import itertools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_unflatten

from mlx_steelkit.families.gemm.ops.layers import Weight
from mlx_steelkit.integrations.guards import Guard, Unfamiliar
from mlx_steelkit.integrations.layers import kind_of, projection_of
from mlx_steelkit.runtime.context import policy
from mlx_steelkit.tracer import graph
from mlx_steelkit.tracer.captures import Sealed
from mlx_steelkit.tracer.lowering import lower
from mlx_steelkit.tracer.program import Program

_METHODS = {"linear": "__call__", "head": "as_linear"}
# Of the tokens. Nothing is computed at these sizes.
_SHAPES = ((1, 2), (4, 2048))

_swapping = threading.RLock()  # classes must be given back in the reverse order


@dataclass(frozen=True)
class Tail(Sealed):
    """What the model does to its head's output."""

    program: Program

    def __call__(self, y: mx.array) -> mx.array:
        return self.program.evaluate([y], [])

    def __str__(self) -> str:
        steps = [node.op for node in self.program.nodes if node.args and node.op != "AsType"]
        return ", ".join(step.removeprefix("Fast").lower() for step in steps)


class Head(NamedTuple):
    path: str
    tail: Tail | None

    def run(self, model: nn.Module, tokens: mx.array) -> tuple[mx.array, Weight, mx.array | None]:
        """Calls the model once, and gives the head's input, weight and bias. Raises Unfamiliar."""
        layer = _at(model, self.path)
        y = mx.zeros((*tokens.shape, len(layer.weight)))
        logits, x = _with_output(model, layer, y, tokens)
        if logits.shape != y.shape or (self.tail is None and logits is not y):
            raise Unfamiliar("its logits are no longer made as they were")
        return x, *_arrays_of(layer)  # only now, as the model's call may have set them


def head_of(model: nn.Module) -> Head:
    """Raises Unfamiliar. The model is left as it is."""
    try:
        with policy("stock"):
            return _head_of(copy.deepcopy(model))
    except Unfamiliar:
        raise
    except Exception as error:  # a model's own code may raise anything
        raise Unfamiliar(f"tracing the model raised {error!r}") from error


def _head_of(model: nn.Module) -> Head:
    vocabulary = _in_mode(model, False)(mx.zeros(_SHAPES[0], mx.int32)).shape[-1]
    paths = [
        path
        for path, each in model.named_modules()
        if kind_of(each)[0] in _METHODS and len(each.weight) == vocabulary
    ]
    reason = Unfamiliar("no linear layer or embedding has a row for each logit")
    # An embedding that is not tied has the right size too, and says least about what went wrong.
    for path in sorted(paths, key=lambda path: kind_of(_at(model, path))[0]):
        try:
            return Head(path, _tail_of(model, _at(model, path)))
        except Unfamiliar as why:
            reason = Unfamiliar(f"{path} is not a plain head: {why}")
    raise reason


def _tail_of(model: nn.Module, layer: nn.Module) -> Tail | None:
    _arrays_of(layer)
    programs = {
        _program_of(_in_mode(model, training), layer, shape)
        for training, shape in itertools.product((False, True), _SHAPES)
    }
    if len(programs) > 1:
        raise Unfamiliar("what follows it changes with the length, or in training")
    tail, tokens = Tail(programs.pop()), mx.zeros(_SHAPES[0], mx.int32)
    y = mx.linspace(-100, 100, tokens.size * len(layer.weight)).reshape(*tokens.shape, -1)

    def own(y: mx.array) -> mx.array:
        return _with_output(model, layer, y, tokens)[0].astype(mx.float32)

    # A program has lost any stop_gradient, so its slope might not be the model's.
    if not mx.allclose(_slope(own, y), _slope(tail, y), rtol=1e-4, atol=1e-6):
        raise Unfamiliar("what follows it has a derivative of its own")
    # `y *= scale` gives back y itself too.
    is_bare = [node.op for node in tail.program.nodes] == ["Sum", "AsType"]
    return None if is_bare and _with_output(model, layer, y, tokens)[0] is y else tail


def _program_of(model: nn.Module, layer: nn.Module, shape: tuple[int, ...]) -> Program:
    """The tokens and the parameters are arguments, so that any use of them shows."""
    parameters = dict(tree_flatten(model.parameters()))

    def logits(y: mx.array, tokens: mx.array, *arrays: mx.array) -> list[mx.array]:
        model.update(tree_unflatten(list(zip(parameters, arrays, strict=True))))
        try:
            return [_with_output(model, layer, y, tokens)[0]]
        finally:
            model.update(tree_unflatten(list(parameters.items())))

    y = mx.zeros((*shape, len(layer.weight)))
    others = [mx.zeros(shape, mx.int32), *parameters.values()]
    try:
        exported = graph.export(logits, [y, *others], "what follows it")
        graph.require_elementwise(exported, 1, "what follows it", "to its output")
        program, sources = lower(exported, 1, [x.dtype for x in others], literal=True)
    except graph.Unfusable as why:  # any further sentence is advice for an epilogue's author
        raise Unfamiliar(f"what follows it {str(why).partition('. ')[0]}") from None
    except ValueError as why:
        raise Unfamiliar(str(why)) from None
    if sources:
        raise Unfamiliar("what follows it reads other arrays")
    return program


def _slope(function: Callable[[mx.array], mx.array], y: mx.array) -> mx.array:
    return mx.vjp(function, [y], [mx.ones_like(y)])[1][0]


def _in_mode(model: nn.Module, training: bool) -> nn.Module:
    """Adapters' dropout stays off, or it would move the random stream that training will use."""
    model.train(training)
    for each in model.modules():
        if "lora_a" in each and isinstance(each.get("dropout"), nn.Dropout):
            each.dropout.eval()
    return model


def _at(model: nn.Module, path: str) -> nn.Module:
    layer = dict(model.named_modules()).get(path)
    if layer is None or kind_of(layer)[0] not in _METHODS:
        raise Unfamiliar(f"{path} has been replaced")
    return layer


def _arrays_of(layer: nn.Module) -> tuple[Weight, mx.array | None]:
    """Only if its code is the library's own."""
    guard = Guard(layer)
    projection = projection_of(guard, guard.root, _METHODS[kind_of(layer)[0]])
    return projection.weight(guard.held), projection.get(guard.held, "bias")


def _with_output(
    model: nn.Module, layer: nn.Module, y: mx.array, tokens: mx.array
) -> tuple[mx.array, mx.array]:
    """The model's result, were the layer to return `y`, and the layer's input."""
    with _swapping, _returning(layer, y) as calls:
        logits = model(tokens)
    if len(calls) != 1 or calls[0].x.shape[:-1] != tokens.shape:
        raise Unfamiliar("the model does not call it once, on every token")
    if any(layer.get(name) is not each for name, each in calls[0].entries.items()):
        raise Unfamiliar("the model changes its parameters after calling it")
    return logits, calls[0].x


class _Called(NamedTuple):
    x: mx.array
    entries: dict[str, object]  # of the layer, at that moment


@contextlib.contextmanager
def _returning(layer: nn.Module, y: mx.array) -> Iterator[list[_Called]]:
    """Yields the list that its calls go to. Other threads still get the layer's own results."""
    cls, calls = type(layer), list[_Called]()
    name, thread = _METHODS[kind_of(layer)[0]], threading.get_ident()

    def method(self: nn.Module, x: mx.array) -> mx.array:
        if threading.get_ident() != thread:
            return getattr(cls, name)(self, x)
        calls.append(_Called(copy.copy(x), dict(layer)))  # the model may yet overwrite x
        return y

    stand_in = type(cls.__name__, (cls,), {name: method})
    object.__setattr__(layer, "__class__", stand_in)
    try:
        yield calls
    finally:
        object.__setattr__(layer, "__class__", cls)
        # A class is only freed by the collector, and must not keep a step's arrays until then.
        delattr(stand_in, name)
