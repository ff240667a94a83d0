"""`sk.compile`: mx.compile's contract, with the graph rewritten between the trace and its use."""

import contextlib
import copy
import dataclasses
import functools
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

from mlx_steelkit.core.quirks.lifetimes import uncollected
from mlx_steelkit.core.quirks.replay import compiled
from mlx_steelkit.core.quirks.tracers import final_graph, in_transform, is_traced
from mlx_steelkit.fuser.graph import Obstacle, export
from mlx_steelkit.fuser.rewrite import Rewritten
from mlx_steelkit.fuser.trees import RANDOM_STATE, Leaves, fill, filled, mapped, saved
from mlx_steelkit.runtime.calls import current_stream
from mlx_steelkit.runtime.context import Route, Session, current_route, routed
from mlx_steelkit.runtime.plan import Plan
from mlx_steelkit.tracer.size import drawn

MAX_TRACES = 64

_OWN_CALLS = "it calls the kit itself"
_CAPTURES_INPUT = "it has also captured one of its arguments or parameters"
_CHANGES_MODULE = "it changes more of a module than the values of its arrays"

# A trace puts placeholders in the modules and the state, which other threads' calls may share.
_lock = threading.RLock()


def compile(
    fn: Callable[..., Any], inputs: Any = None, outputs: Any = None
) -> "Compiled | CompiledModule":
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
    return (CompiledModule if isinstance(fn, nn.Module) else Compiled)(fn, inputs, outputs)


class Compiled:
    """`reason` says why the last call ran as it was written. It is None if it was rewritten."""

    def __init__(self, fn: Callable[..., Any], inputs: Any, outputs: Any) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.reason: str | None = None
        self._fn, self._inputs, self._outputs = fn, inputs, outputs
        self._traces: OrderedDict[Hashable, _Trace] = OrderedDict()

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts with no traces."""
        return vars(self) | {"_traces": OrderedDict()}

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _is_tracing.get():  # it becomes part of its caller's graph
            return self._fn(*args, **kwargs)
        with _lock:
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
        if trace := self._traces.pop(key, None):
            arrays = () if trace.is_abandoned else trace.traced(call, call.leaves.arrays)
        else:
            trace = _Trace(call, is_inline=mode is not None)
            arrays = trace.first(call)
        self._traces[key] = trace
        if len(self._traces) > MAX_TRACES:
            self._traces.popitem(last=False)
        if trace.is_abandoned:
            raise Obstacle(trace.reason)
        return trace, trace.replayed(call) or arrays


class CompiledModule(nn.Module):
    """It can take `module`'s place in a model, which then still saves and trains its parameters."""

    def __init__(self, module: Any, inputs: Any, outputs: Any) -> None:
        super().__init__()
        # The module is an argument, since `nn.quantize` and the like may replace it.
        self.module, self._compiled = module, Compiled(called, inputs, outputs)

    @property
    def reason(self) -> str | None:
        return self._compiled.reason

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(self["module"], *args, **kwargs)


def called(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    return module(*args, **kwargs)


_is_tracing = ContextVar("steelkit_is_tracing", default=False)


def _owner(fn: Any) -> Any:
    """What `fn` is a method of, or else itself, through any wrappers that only pass a call on."""
    if isinstance(fn, functools.partial):
        return _owner(fn.func)
    if isinstance(fn, Compiled):
        return _owner(fn._fn)
    return fn.__self__ if isinstance(fn, types.MethodType) else fn


class _Call:
    """One call, as a function of a list of arrays: the arguments', the modules' and `inputs`."""

    def __init__(self, fn: Callable[..., Any], arguments: Any, inputs: Any, outputs: Any) -> None:
        self.fn, self.arguments, self.inputs, self.outputs = fn, arguments, inputs, outputs
        self.leaves = leaves = Leaves().add_arguments(arguments)
        owner = _owner(fn)
        self.modules = leaves.modules + [owner] * isinstance(owner, nn.Module)
        first, start = len(leaves.arrays), len(leaves.key)
        leaves.add_state(self.modules)
        self.parameters, self.settings = range(first, len(leaves.arrays)), leaves.key[start:]
        leaves.add_state(inputs)

    def saved(self) -> Callable[[], None]:
        """Undoes a run that is not going to count."""
        return saved(self.modules, self.inputs, self.outputs, RANDOM_STATE)

    def run(self, arrays: Sequence[mx.array]) -> tuple[Any, list[mx.array], Leaves]:
        """The result, with blanks; its arrays and those of `outputs`; and the modules after it.

        The modules themselves are left as they were.
        """
        # Copies, since `x += 1` would change the array that stands for an input.
        given = map(copy.copy, arrays)
        args, kwargs = mapped(self.arguments, lambda _: next(given), keep_modules=True)
        restore, token = saved(self.modules), _is_tracing.set(True)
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
            restore()


class _Trace:
    """The function for one key. Its Python runs once, inside a trace of mx.compile's.

    If `is_inline`, the rewritten graph takes the plain one's place in that trace. Otherwise it is
    kept for `replayed`. If `is_transformed`, it must also have the plain one's derivatives.
    """

    def __init__(self, call: _Call, is_inline: bool, is_transformed: bool = False) -> None:
        self._rewritten: Rewritten | None = None
        self.reason: str | None = None
        self.is_abandoned = False  # no graph stands for the call, so its Python has to run
        self._is_transformed = is_transformed
        self._is_inline, self._named = is_inline, call.leaves.named
        self._result: Any = None  # with blanks for its arrays
        self._updates: list[bool] = []  # whether it replaces each of the modules' arrays
        self._compiled = compiled(_trace_pending)

    def first(self, call: _Call) -> Sequence[mx.array]:
        """MLX refuses a captured array that is also an input, as a module's parameters are here.

        Whatever updates `outputs`, such as an optimizer, may not survive being run again.
        """
        restore = saved(call.inputs, RANDOM_STATE)  # `run` restores the modules
        try:
            return self.traced(call, call.leaves.arrays)
        except ValueError as error:
            if "uncaptured inputs" not in str(error) or call.outputs is not None:
                raise
        restore()
        self.is_abandoned, self.reason = True, _CAPTURES_INPUT
        return ()

    def traced(self, call: _Call, arrays: Sequence[mx.array]) -> Sequence[mx.array]:
        # Through a variable, so that the compiled function holds neither a call nor its own owner.
        token = _pending.set((self, call))
        try:
            return self._compiled(*arrays)
        finally:
            _pending.reset(token)

    def trace(self, call: _Call, arrays: Sequence[mx.array]) -> list[mx.array]:
        with contextlib.ExitStack() as undo:
            undo.callback(call.saved())
            with contextlib.ExitStack() as stack:
                own_calls = [] if self._is_inline else stack.enter_context(_noting_kit_calls())
                self._result, results, modules = call.run(arrays)
            if own_calls or modules.key != call.settings:
                self.is_abandoned, self.reason = True, _OWN_CALLS if own_calls else _CHANGES_MODULE
                return []
            undo.pop_all()
        self._updates = [True] * len(modules.arrays)
        try:
            if self._is_transformed:
                _require_plain_derivatives([*results, *modules.arrays])
            graph = export(arrays, [*results, *modules.arrays])
            after = zip(graph.outputs[len(results) :], call.parameters, strict=True)
            self._updates = [value is not graph.inputs[place] for value, place in after]
            graph.outputs[len(results) :] = self._updated(graph.outputs[len(results) :])
            rewritten = Rewritten(graph)
            if self._is_inline:
                with final_graph():
                    return rewritten(*arrays)
            self._rewritten = rewritten
        except Obstacle as why:
            self.reason = str(why)
        # Under a transform nothing reads these, and MLX would take long to compile them.
        return [] if self._is_transformed else [*results, *self._updated(modules.arrays)]

    def replayed(self, call: _Call) -> list[mx.array] | None:
        """The results of the graph that was kept, if there is one that runs."""
        try:
            return self._rewritten(*call.leaves.arrays) if self._rewritten else None
        except Obstacle as why:
            self._rewritten, self.reason = None, str(why)
            return None

    def _updated(self, parameters: Sequence[Any]) -> list[Any]:
        return list(itertools.compress(parameters, self._updates))

    def deliver(self, call: _Call, arrays: Sequence[mx.array]) -> Any:
        """Updates the state, and gives the result."""
        count = len(arrays) - sum(self._updates)
        found, updates = iter(arrays[:count]), iter(arrays[count:])
        result = mapped(self._result, lambda _: next(found))
        fill(call.outputs, found, [])
        if any(self._updates):
            fill(call.modules, (next(updates) if each else None for each in self._updates), [])
        return result


_pending: ContextVar[tuple[_Trace, _Call]] = ContextVar("steelkit_pending_trace")


def _trace_pending(*arrays: mx.array) -> list[mx.array]:
    trace, call = _pending.get()
    with uncollected():  # a graph's many small objects would start collections that free nothing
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
    restore = call.saved()
    try:
        _require_no_captured_tracer(call, blanks)
    finally:
        restore()
    trace = _Trace(call, is_inline=False, is_transformed=True)
    try:
        trace.traced(call, blanks)
    except (RuntimeError, ValueError) as error:  # mx.grad alone would let it read a value
        trace.reason = f"it cannot be traced ({error})"
    if (arrays := trace.replayed(call)) is None:
        restore()
        raise Obstacle(trace.reason)
    return trace, arrays


def _require_no_captured_tracer(call: _Call, blanks: Sequence[mx.array]) -> None:
    try:
        with _noting_kit_calls() as own_calls:
            _, results, modules = call.run(blanks)
    except Exception as error:  # the real call will raise it again, unless zeros were the cause
        raise Obstacle(f"it cannot be traced ({error})") from None
    if own_calls:
        raise Obstacle(_OWN_CALLS)
    results += modules.arrays
    if results and is_traced(mx.depends(mx.zeros(()), results)):
        raise Obstacle("it captured an array that a transform is following")


def _require_plain_derivatives(results: Sequence[mx.array]) -> None:
    """They must come from placeholders. On other arrays, mx.compile drops a stop_gradient."""
    if re.search("StopGradient|CustomTransforms", drawn(results)):
        raise Obstacle("it has a stop_gradient or a custom rule, which its exported graph lacks")
