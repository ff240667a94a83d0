"""`sk.compile`: mx.compile's contract, with the graph rewritten between the trace and its use."""

import contextlib
import copy
import dataclasses
import functools
import io
import itertools
import re
import threading
import types
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_steelkit.core.quirks.replay import compiled
from mlx_steelkit.core.quirks.tracers import in_transform, is_traced
from mlx_steelkit.fuser.graph import Obstacle, export
from mlx_steelkit.fuser.rewrite import Rewritten
from mlx_steelkit.fuser.trees import RANDOM_STATE, Leaves, fill, filled, mapped
from mlx_steelkit.runtime.calls import current_stream
from mlx_steelkit.runtime.context import Route, Session, current_route, routed
from mlx_steelkit.runtime.plan import Plan

MAX_TRACES = 64

_OWN_CALLS = "it calls the kit itself"


def compile(fn: Callable[..., Any], inputs: Any = None, outputs: Any = None) -> "Compiled":
    """Like `mx.compile`, and it also fuses products and attention into the kit's kernels.

    `inputs` and `outputs` are lists or dicts of arrays that `fn` reads or updates without being
    passed them. A module, as `fn` or as an argument, is a function of its current parameters.
    """
    if not callable(fn):
        raise TypeError(f"[compile] fn must be callable, not {type(fn).__name__}")
    for name, state in (("inputs", inputs), ("outputs", outputs)):
        if not (isinstance(state, list | tuple | dict | None) or state is RANDOM_STATE):
            kind = type(state).__name__
            raise TypeError(f"[compile] {name} must be a list or a dict of arrays, not {kind}")
    return Compiled(fn, inputs, outputs)


class Compiled:
    """`reason` says why the last call ran as it was written. It is None if it was rewritten."""

    def __init__(self, fn: Callable[..., Any], inputs: Any, outputs: Any) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.reason: str | None = None
        self._fn, self._inputs, self._outputs = fn, inputs, outputs
        self._traces: OrderedDict[Hashable, _Trace] = OrderedDict()
        self._lock = threading.Lock()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _is_tracing.get():  # it becomes part of its caller's graph
            return self._fn(*args, **kwargs)
        call = _Call(self._fn, (args, kwargs), self._inputs, self._outputs)
        try:
            trace, arrays = _under_transform(call) if in_transform() else self._cached(call)
        except Obstacle as why:
            self.reason = str(why)
        else:
            self.reason = trace.reason
            return trace.deliver(call, arrays)
        return self._fn(*args, **kwargs)

    def _cached(self, call: "_Call") -> "tuple[_Trace, Sequence[mx.array]]":
        route = current_route()
        # A session has to see every kit call, so there MLX compiles only the plain graph.
        mode = None if route.session else route.policy
        key = (mode, threading.get_ident(), str(current_stream()), *call.leaves.key)
        with self._lock:
            trace = self._traces.pop(key, None) or _Trace(call, is_inline=mode is not None)
        arrays = trace.traced(call, call.leaves.arrays)
        with self._lock:
            if trace.is_repeatable:
                self._traces[key] = trace
            if len(self._traces) > MAX_TRACES:
                self._traces.popitem(last=False)
        if trace.reason == _OWN_CALLS:
            raise Obstacle(_OWN_CALLS)
        return trace, trace.rewritten(*call.leaves.arrays) if trace.rewritten else arrays


_is_tracing = ContextVar("steelkit_is_tracing", default=False)


class _Call:
    """One call, as a function of a list of arrays: the arguments', the modules' and `inputs`."""

    def __init__(self, fn: Callable[..., Any], arguments: Any, inputs: Any, outputs: Any) -> None:
        self.fn, self.arguments, self.inputs, self.outputs = fn, arguments, inputs, outputs
        self.leaves = leaves = Leaves().add_arguments(arguments)
        owner = fn.__self__ if isinstance(fn, types.MethodType) else fn
        self.modules = leaves.modules + [owner] * isinstance(owner, nn.Module)
        first, start = len(leaves.arrays), len(leaves.key)
        leaves.add_state(self.modules)
        self.parameters, self.settings = range(first, len(leaves.arrays)), leaves.key[start:]
        leaves.add_state(inputs)

    def run(self, arrays: Sequence[mx.array]) -> tuple[Any, list[mx.array], Leaves]:
        """The result, with blanks; its arrays and those of `outputs`; and the modules after it."""
        # Copies, since `x += 1` would change the array that stands for an input.
        given = map(copy.copy, arrays)
        args, kwargs = mapped(self.arguments, lambda _: next(given), keep_modules=True)
        token = _is_tracing.set(True)
        try:
            with filled([self.modules, self.inputs], given):
                found, blank = Leaves(), mx.array(0)
                result = mapped(self.fn(*args, **kwargs), lambda x: found.add_state(x) and blank)
                return (
                    result,
                    found.add_state(self.outputs).arrays,
                    Leaves().add_state(self.modules),
                )
        finally:
            _is_tracing.reset(token)


class _Trace:
    """The function for one key. Its Python runs once, inside a trace of mx.compile's.

    If `is_inline`, the rewritten graph takes the plain one's place in that trace. Otherwise it is
    kept as `rewritten`.
    """

    def __init__(self, call: _Call, is_inline: bool) -> None:
        self.rewritten: Rewritten | None = None
        self.reason: str | None = None
        self.is_repeatable = False  # it left the modules' structure and settings as they were
        self._is_inline, self._named = is_inline, call.leaves.named
        self._result: Any = None  # with blanks for its arrays
        self._updates: list[bool] = []  # whether it replaces each of the modules' arrays
        self._compiled = compiled(_trace_pending)

    def traced(self, call: _Call, arrays: Sequence[mx.array]) -> Sequence[mx.array]:
        # Through a variable, so that the compiled function holds neither a call nor its own owner.
        token = _pending.set((self, call))
        try:
            return self._compiled(*arrays)
        finally:
            _pending.reset(token)

    def trace(self, call: _Call, arrays: Sequence[mx.array]) -> list[mx.array]:
        with contextlib.ExitStack() as stack:
            own_calls = [] if self._is_inline else stack.enter_context(_noting_kit_calls())
            self._result, results, modules = call.run(arrays)
        self._updates = [True] * len(modules.arrays)
        self.is_repeatable = modules.key == call.settings
        try:
            if own_calls:
                raise Obstacle(_OWN_CALLS)
            graph = export(arrays, [*results, *modules.arrays])
            if self.is_repeatable:
                after = zip(graph.outputs[len(results) :], call.parameters, strict=True)
                self._updates = [value is not graph.inputs[place] for value, place in after]
                graph.outputs[len(results) :] = self._updated(graph.outputs[len(results) :])
            rewritten = Rewritten(graph)
        except Obstacle as why:
            self.reason = str(why)
        else:
            if self._is_inline:
                return rewritten(*arrays)
            self.rewritten = rewritten
        return [*results, *self._updated(modules.arrays)]

    def _updated(self, parameters: Sequence[Any]) -> list[Any]:
        return list(itertools.compress(parameters, self._updates))

    def deliver(self, call: _Call, arrays: Sequence[mx.array]) -> Any:
        """Updates the state, and gives the result."""
        found = iter(arrays)
        result = mapped(self._result, lambda _: next(found))
        fill(call.outputs, found, [])
        if any(self._updates):
            fill(call.modules, (next(found) if each else None for each in self._updates), [])
        return result


_pending: ContextVar[tuple[_Trace, _Call]] = ContextVar("steelkit_pending_trace")


def _trace_pending(*arrays: mx.array) -> list[mx.array]:
    trace, call = _pending.get()
    return trace.trace(call, arrays)


@contextlib.contextmanager
def _noting_kit_calls() -> Iterator[list[Plan]]:
    """They launch nothing, and the session outside does not hear of them."""
    plans: list[Plan] = []
    session = dataclasses.replace(current_route().session or Session(), dry=True, plans=plans)
    with routed(Route("stock", session)):
        yield plans


def _under_transform(call: _Call) -> tuple[_Trace, Sequence[mx.array]]:
    """Traces afresh, as mx.compile runs a function afresh there: it may have captured a tracer.

    Raises Obstacle unless the exported graph has the function's own derivatives.
    """
    if call.outputs is not None:
        raise Obstacle("it updates outputs= under a transform")
    blanks = [mx.zeros(x.shape, x.dtype) for x in call.leaves.arrays]
    _require_plain_derivatives(call, blanks)
    trace = _Trace(call, is_inline=False)
    key = RANDOM_STATE[0]
    try:
        trace.traced(call, blanks)
    except (RuntimeError, ValueError) as error:  # mx.grad alone would let it read a value
        trace.reason = f"it cannot be traced ({error})"
    if trace.rewritten is None:
        fill(RANDOM_STATE, iter([key]), [])
        raise Obstacle(trace.reason)
    return trace, trace.rewritten(*call.leaves.arrays)


def _require_plain_derivatives(call: _Call, blanks: Sequence[mx.array]) -> None:
    try:
        with _noting_kit_calls() as own_calls, filled(RANDOM_STATE, iter(RANDOM_STATE)):
            _, results, modules = call.run(blanks)
    except Exception as error:  # the real call will raise it again, unless zeros were the cause
        raise Obstacle(f"it cannot be traced ({error})") from None
    if own_calls:
        raise Obstacle(_OWN_CALLS)
    results += modules.arrays
    if results and is_traced(mx.depends(mx.zeros(()), results)):
        raise Obstacle("it captured an array that a transform is following")
    drawing = io.StringIO()
    mx.export_to_dot(drawing, *results)
    if re.search("StopGradient|CustomTransforms", drawing.getvalue()):
        raise Obstacle("it has a stop_gradient or a custom rule, which its exported graph lacks")
