"""A function's MLX primitives, from `mx.export_function`, and the check that it is element-wise."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_steelkit.core.operands import Shape
from mlx_steelkit.tracer.program import OPERATIONS
from mlx_steelkit.tracer.size import PRIMITIVE, drawn

RESHAPES = frozenset(("Broadcast", "ExpandDims", "Flatten", "Reshape", "Squeeze", "Unflatten"))
COPIES = frozenset(("Copy", "Full", "StopGradient"))
LOOKUPS = frozenset(("Gather", "GatherAxis"))
_ELEMENTWISE = {*OPERATIONS, *COPIES, "BitwiseBinary", "DivMod"}
_ELEMENTWISE |= {"Conjugate", "ConvertFP8", "Imag", "Real", "View"}  # though no kernel has them

# Far more than can fuse, and few enough for MLX's recursion on any thread's stack.
_MAX_PRIMITIVES = 4096


class Unfusable(Exception):
    """The function is sound, but cannot become kernel source. The message says why."""


class BranchError(ValueError):
    """The function asked for the value of a placeholder."""


class Value(NamedTuple):
    name: str
    shape: Shape
    dtype: mx.Dtype


class Primitive(NamedTuple):
    name: str
    inputs: list[Value]
    outputs: list[Value]
    arguments: list[Any]


class Graph(NamedTuple):
    inputs: list[Value]
    constants: dict[str, mx.array]
    primitives: list[Primitive]  # each after those that it uses
    outputs: list[Value]
    stops_gradient: bool  # somewhere, which the primitives no longer show


def export(function: Callable[..., Any], placeholders: Sequence[mx.array], what: str) -> Graph:
    """`function` returns a list of arrays. `what` names it in errors."""
    returned = stops_gradient = False

    def traced(*arrays: mx.array) -> list[mx.array]:
        nonlocal returned, stops_gradient
        results = [checked_result(each, arrays[0].shape, what) for each in function(*arrays)]
        drawing = drawn(results)
        if drawing.count(PRIMITIVE) > _MAX_PRIMITIVES:
            raise Unfusable(
                f"has over {_MAX_PRIMITIVES} primitives, counting those behind any array that it "
                "reads and that is not evaluated yet"
            )
        returned, stops_gradient = True, "StopGradient" in drawing
        # Exporting a captured array as it is would cut it out of its caller's gradient.
        return [mx.stop_gradient(each) for each in results]

    events: list[dict[str, Any]] = []
    try:
        mx.export_function(events.append, traced, *placeholders)
    except (RuntimeError, ValueError) as error:
        if returned:
            hint = ". Write ~x as -1 - x" if "BitwiseInvert" in str(error) else ""
            raise Unfusable(f"has a primitive that MLX cannot export ({error}){hint}") from error
        if "Attempting to eval" in str(error) or "length-1 arrays" in str(error):
            raise BranchError(
                f"{what} asks for the value of a traced array, as a Python `if`, `and`, `max` or "
                ".item() does. Choose between values with mx.where(condition, a, b)."
            ) from error
        raise

    parts = {event["type"]: event.get(event["type"], ()) for event in events}
    primitives = [
        Primitive(e["name"], _values(e["inputs"]), _values(e["outputs"]), e["arguments"])
        for e in events
        if e["type"] == "primitive"
    ]
    inputs, outputs = _values(parts["inputs"]), _values(parts["outputs"])
    return Graph(inputs, dict(parts["constants"]), primitives, outputs, stops_gradient)


def _values(triples: Sequence[Any]) -> list[Value]:
    return [Value(*triple) for triple in triples]


def checked_result(result: Any, shape: Shape, what: str) -> mx.array:
    if not isinstance(result, mx.array):
        raise TypeError(f"{what} must return one mx.array, not {type(result).__name__}")
    if result.shape != shape:
        raise ValueError(
            f"{what} must be element-wise, but turns shape {shape} into {result.shape}"
        )
    return result


def require_elementwise(graph: Graph, sums: int, what: str, advice: str) -> None:
    """Each result may depend only on the first `sums` inputs at its own position."""
    follows = {value.name for value in graph.inputs[:sums]}
    extents = without_ones(graph.outputs[0].shape)
    for primitive in graph.primitives:
        moved = [value.name in follows for value in primitive.inputs]
        if not any(moved):
            continue
        keeps_places = (
            primitive.name in _ELEMENTWISE
            or primitive.name in RESHAPES
            or (primitive.name in LOOKUPS and not moved[0])
        )
        if not keeps_places or any(without_ones(v.shape) != extents for v in primitive.outputs):
            raise ValueError(f"{what} must be element-wise, but applies {primitive.name} {advice}")
        follows.update(value.name for value in primitive.outputs)


def without_ones(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
