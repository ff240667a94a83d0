"""A function's MLX primitives, from `mx.export_function`, and the check that it is element-wise."""

import contextvars
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import cache, partial
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_steelkit.tracer.program import OPERATIONS

Shape = tuple[int, ...]

RESHAPES = frozenset(("Broadcast", "ExpandDims", "Flatten", "Reshape", "Squeeze", "Unflatten"))
COPIES = frozenset(("Copy", "Full", "StopGradient"))
LOOKUPS = frozenset(("Gather", "GatherAxis"))
_ELEMENTWISE = {*OPERATIONS, *COPIES, "BitwiseBinary", "DivMod"}
_ELEMENTWISE |= {"Conjugate", "ConvertFP8", "Imag", "Real", "View"}  # though no kernel has them

# MLX walks a graph by recursion. A function that returns this soon cannot have overgrown a stack.
_SAFE_SECONDS = 0.003
_LARGE_STACK, _SAFE_SECONDS_THERE = 512 * 2**20, 0.1
_MAX_EVENTS = 2**14  # far more than can fuse, and each costs some 40 microseconds
_THREAD = "steelkit-tracer"
_stack_size_lock = threading.Lock()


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


class _TookTooLong(Exception):
    pass


def export(function: Callable[..., Any], placeholders: Sequence[mx.array], what: str) -> Graph:
    """`function` returns a list of arrays. `what` names it in errors."""
    try:
        return _export(function, placeholders, what, _SAFE_SECONDS)
    except _TookTooLong:
        pass
    again = partial(_export, function, placeholders, what, _SAFE_SECONDS_THERE)
    try:
        if threading.current_thread().name.startswith(_THREAD):
            return again()
        return _large_stack(os.getpid()).submit(contextvars.copy_context().run, again).result()
    except _TookTooLong:
        raise Unfusable(f"builds primitives for over {_SAFE_SECONDS_THERE} s") from None


@cache
def _large_stack(process: int) -> Executor:
    """Kept, since MLX makes a stream for each thread and never frees it."""
    pool = ThreadPoolExecutor(1, _THREAD)
    with _stack_size_lock:
        usual = threading.stack_size(_LARGE_STACK)
        try:
            pool.submit(int)  # starts the thread
        finally:
            threading.stack_size(usual)
    return pool


def _export(
    function: Callable[..., Any], placeholders: Sequence[mx.array], what: str, seconds: float
) -> Graph:
    returned = False

    def traced(*arrays: mx.array) -> list[mx.array]:
        nonlocal returned
        start = time.thread_time()
        results = [checked_result(each, arrays[0].shape, what) for each in function(*arrays)]
        if time.thread_time() - start > seconds:
            raise _TookTooLong
        returned = True
        # Exporting a captured array as it is would cut it out of its caller's gradient.
        return [mx.stop_gradient(each) for each in results]

    events: list[dict[str, Any]] = []

    def note(event: dict[str, Any]) -> None:
        events.append(event)
        if len(events) > _MAX_EVENTS:
            raise Unfusable(f"has over {_MAX_EVENTS} primitives")

    try:
        mx.export_function(note, traced, *placeholders)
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
    outputs = _values(parts["outputs"])
    return Graph(_values(parts["inputs"]), dict(parts["constants"]), primitives, outputs)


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
