"""The primitives behind some lazy arrays, as a graph that rules can edit."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from mlx_steelkit.core.operands import Shape


class Obstacle(Exception):
    """The function is sound, but has to run as it was written. The message says why."""


@dataclass(eq=False, slots=True, repr=False)
class Value:
    shape: Shape
    dtype: mx.Dtype
    maker: "Node | None" = None
    constant: mx.array | None = None
    readers: "list[Node]" = field(default_factory=list)  # one entry for each use

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def made_by(self, *names: str) -> "Node | None":
        return self.maker if self.maker and self.maker.name in names else None

    @property
    def only_reader(self) -> "Node | None":
        return self.readers[0] if len(self.readers) == 1 else None


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """One of MLX's primitives, or a rule's `function` of the inputs' arrays.

    A new node reads nothing until `replace` makes it part of the graph, so a rule that gives up
    halfway leaves no trace.
    """

    name: str
    inputs: list[Value]
    outputs: list[Value]
    arguments: Sequence[Any] = ()
    function: Callable[..., Any] | None = None
    is_linked: bool = False
    place: float = math.inf  # in the last order that `Graph.nodes` gave

    @property
    def output(self) -> Value:
        return self.outputs[0]


@dataclass
class Graph:
    inputs: list[Value]
    results: Node  # reads the outputs, so that no rule takes one for an intermediate

    @property
    def outputs(self) -> list[Value]:
        return self.results.inputs

    def nodes(self) -> list[Node]:
        """Each after those that it reads."""
        order: list[Node] = []
        seen, stack = {self.results}, [(self.results, iter(self.outputs))]
        while stack:
            for value in stack[-1][1]:
                if (maker := value.maker) and maker not in seen:
                    seen.add(maker)
                    stack.append((maker, iter(maker.inputs)))
                    break
            else:
                node = stack.pop()[0]
                node.place = len(order)
                order.append(node)
        return order[:-1]


def make(
    name: str,
    inputs: Iterable[Value],
    shape: Shape,
    dtype: mx.Dtype,
    *arguments: Any,
    function: Callable[..., mx.array] | None = None,
) -> Value:
    value = Value(shape, dtype)
    value.maker = Node(name, list(inputs), [value], arguments, function)
    return value


def replace(old: Value, new: Value) -> None:
    """Whatever read `old` now reads `new`. Nodes that nothing reads any more leave the graph."""
    assert (old.shape, old.dtype) == (new.shape, new.dtype)
    readers, old.readers = old.readers, []
    for reader in readers:
        reader.inputs[reader.inputs.index(old)] = new
    new.readers += readers

    pending = [new.maker]
    while pending:
        if (node := pending.pop()) and not node.is_linked:
            _link(node)
            pending += [value.maker for value in node.inputs]
    pending = [old.maker]
    while pending:
        node = pending.pop()
        if node and node.is_linked and not any(value.readers for value in node.outputs):
            node.is_linked = False
            for value in node.inputs:
                value.readers.remove(node)
                pending.append(value.maker)


def _link(node: Node) -> None:
    node.is_linked = True
    for value in node.inputs:
        value.readers.append(node)


def export(inputs: Sequence[mx.array], outputs: Sequence[mx.array]) -> Graph:
    """`inputs` are the placeholders of a trace that is under way, and `outputs` its results.

    To the exporter a placeholder is one more constant. Listing them as outputs gives their names.
    """
    # The exporter may alter an output in place, so it gets a copy of each.
    listed = [*inputs, *map(mx.stop_gradient, outputs)]
    events: list[dict[str, Any]] = []
    try:
        mx.export_function(events.append, lambda x: [x, *listed], mx.zeros(()))
    except (RuntimeError, ValueError) as error:
        raise Obstacle(f"MLX cannot export its graph ({error})") from None

    parts = {event["type"]: event.get(event["type"], ()) for event in events}
    names = [name for name, _, _ in parts["outputs"][1:]]
    values = {name: Value(x.shape, x.dtype, constant=x) for name, x in parts["constants"]}
    given = [values[name] for name in names[: len(inputs)]]
    for value in given:
        value.constant = None
    for event in events:
        if event["type"] != "primitive":
            continue
        read = [values[each[0]] for each in event["inputs"]]
        if event["name"] in ("Copy", "StopGradient"):
            values[event["outputs"][0][0]] = read[0]
            continue
        arguments = [each for each in event["arguments"] if each is not None]
        node = Node(event["name"], read, [], arguments)
        _link(node)
        for name, shape, dtype in event["outputs"]:
            values[name] = Value(shape, dtype, node)
            node.outputs.append(values[name])
    results = Node("Results", [values[name] for name in names[len(inputs) :]], [])
    _link(results)
    return Graph(given, results)
