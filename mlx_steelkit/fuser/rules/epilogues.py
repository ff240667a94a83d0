"""A product's element-wise tail becomes its epilogue.

The tail keeps its own dtypes, so it rounds wherever the plain graph does.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_steelkit.core.dtypes import dtype_name, dtype_named
from mlx_steelkit.core.operands import Shape
from mlx_steelkit.fuser.graph import Node, Value, replace
from mlx_steelkit.fuser.primitives import ELEMENTWISE
from mlx_steelkit.fuser.rules.products import Call
from mlx_steelkit.fuser.views import carried, compact, is_reshape, is_same, number, reshape
from mlx_steelkit.tracer.captures import Sealed

# Well inside what a kernel takes, and leaving it buffers for quantized weights and LoRA.
MAX_STEPS, MAX_OPERANDS = 96, 6


class Step(NamedTuple):
    """A primitive of earlier steps, or else a leaf: an "Argument" by its place, or a "Number"."""

    name: str
    inputs: tuple[int, ...]
    arguments: tuple[Any, ...]
    dtype: str


@dataclass(frozen=True)
class Epilogue(Sealed):
    """Equal ones share a trace and a kernel."""

    steps: tuple[Step, ...]
    is_literal = False  # a number may come from an argument or a size, and so change often

    def __call__(self, *arrays: mx.array) -> mx.array:
        values: list[mx.array] = []
        for step in self.steps:
            inputs, dtype = [values[place] for place in step.inputs], dtype_named(step.dtype)
            if step.name == "Argument":
                value = arrays[step.arguments[0]]
            elif step.name == "Number":
                value = mx.array(step.arguments[0], dtype)
            elif step.name == "AsType":
                value = inputs[0]
            else:
                value = ELEMENTWISE[step.name](step, *inputs)
            values.append(value.astype(dtype))
        return values[-1]


class Tail(NamedTuple):
    epilogue: Epilogue
    operands: tuple[Value, ...]
    end: Value

    def attach(self, call: Call, keyword: str, shape: Shape) -> None:
        call = call.with_keywords(**{keyword: self.epilogue}, operands=self.operands)
        replace(self.end, reshape(call.value(shape, self.end.dtype, "Fused"), self.end.shape))


def tail(node: Node) -> None:
    if found := longest_tail([node.output]):
        found.attach(Call.of(node), "epilogue", node.output.shape)


def longest_tail(sums: Sequence[Value]) -> Tail | None:
    """The most element-wise nodes that turn `sums` into one value, with no other way out.

    Nodes join in the graph's order, so an operand never depends on the sums.
    """
    shape, dtype = sums[0].shape, sums[0].dtype
    steps = [Step("Argument", (), (i,), dtype_name(dtype)) for i in range(len(sums))]
    places = {value: i for i, value in enumerate(sums)}
    waiting = {reader for value in sums for reader in value.readers}
    operands: list[Value] = []
    best = None

    def place_of(value: Value) -> int | None:
        if value in places:
            return places[value]
        if (found := number(value)) is not None and _is_plain(found):
            name, argument = "Number", found
        elif operand := carried(compact(value), value.shape, shape):
            known = [is_same(each, operand) for each in operands]
            operands.extend([operand] * (True not in known))
            name, argument = "Argument", len(sums) + [*known, True].index(True)
        else:
            return None
        steps.append(Step(name, (), (argument,), dtype_name(value.dtype)))
        return len(steps) - 1

    while waiting:
        node = min(waiting, key=lambda each: each.place)
        waiting.remove(node)
        if is_reshape(node):
            places[node.output] = places[node.inputs[0]]
        elif node.name in ELEMENTWISE and all(
            x.dtype != mx.complex64 for x in (*node.outputs, *node.inputs)
        ):
            inputs = [place_of(value) for value in node.inputs]
            if None in inputs or len(operands) > MAX_OPERANDS or len(steps) > MAX_STEPS:
                break
            arguments = () if node.name == "AsType" else tuple(node.arguments)
            places[node.output] = len(steps)
            steps.append(Step(node.name, tuple(inputs), arguments, dtype_name(node.output.dtype)))  # type: ignore[arg-type]
            # In another dtype, the stock route would compute the product itself in float32.
            if not waiting and node.output.dtype == dtype:
                best = Tail(Epilogue(tuple(steps)), tuple(operands), node.output)
        else:
            break
        waiting.update(node.output.readers)
    return best


def _is_plain(number: float) -> bool:
    """-0.0 would make a step that equals 0.0's, and NaN one that equals no other."""
    return repr(number) not in ("-0.0", "nan") if type(number) is float else abs(number) < 2**31
