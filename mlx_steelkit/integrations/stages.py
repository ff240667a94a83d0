"""Cuts a tape at its side effects, and rewrites the graphs between them onto the kit's ops."""

import copy
import functools
import operator
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_steelkit.core.quirks.tracers import final_graph
from mlx_steelkit.fuser import graph
from mlx_steelkit.fuser.rewrite import Rewritten
from mlx_steelkit.fuser.rules.products import Call, leave_to_stock_if_unsupported
from mlx_steelkit.integrations import attention, effects, lengths
from mlx_steelkit.integrations.effects import Recording
from mlx_steelkit.integrations.guards import Held, Unfamiliar
from mlx_steelkit.integrations.lengths import Surprise
from mlx_steelkit.integrations.tape import Node, Step, as_list, mapped, nodes_in
from mlx_steelkit.runtime import warm
from mlx_steelkit.runtime.launchers import replayed


class Stage(NamedTuple):
    function: Callable[..., Sequence[Any]]
    arguments: Callable[[list[Any]], Sequence[Any]]  # picks them from the values so far
    is_graph: bool  # of fixed shapes, so that mx.compile can replay it


class Restart(Exception):
    """The module's own code must run after all. It holds the cache, and what is to stand for it."""


class Program:
    """Stands for a module's code. `calls` are the nodes of its graphs that call the kit."""

    def __init__(self, recording: Recording, held: int) -> None:
        self.calls: list[graph.Node] = []
        self.attends_apart = False
        self._recording, self._stages = recording, list[Stage]()
        self._replays: dict[str, list[Stage]] = {}  # by policy
        self._era = warm.era
        parts = list(_cut(recording.steps))
        # The values are what the guard holds, then constants, and then each stage's results.
        self._constants = [x for part in parts if _is_flat(part[0]) for x in part[0].args]
        self._constants = [x for x in self._constants if type(x) is not Node]
        self._places = dict(recording.inputs)
        self._constant_places = iter(range(held, held + len(self._constants)))
        self._count = held + len(self._constants)

        needed, wanted = set(nodes_in(recording.result)), []
        if any(node.is_offset for node in needed):
            raise Unfamiliar("it returns its cache's offset")
        for part in reversed(parts):
            wanted.append([x for step in part for x in step.outputs if x in needed])
            needed.update(x for step in part for x in step.inputs())
        for part, outputs in zip(parts, reversed(wanted), strict=True):
            if part[0].is_apart:
                self._add_call(part[0])
            elif outputs:
                self._add_graph(part, outputs)

    def _add(self, function: Any, inputs: Any, outputs: Any, is_graph: bool = False) -> None:
        places = [
            self._places[x] if type(x) is Node else next(self._constant_places) for x in inputs
        ]
        first = places[0] if places else 0
        picks = places if len(places) > 1 else [slice(first, first + len(places))]
        self._stages.append(Stage(function, operator.itemgetter(*picks), is_graph))
        self._places |= {node: self._count + i for i, node in enumerate(outputs)}
        self._count += len(outputs)

    def _add_call(self, step: Step) -> None:
        inputs = step.args if _is_flat(step) else step.inputs()
        function = step.function if _is_flat(step) else _as_written([step], inputs, step.outputs)
        is_attention = getattr(function, "func", None) is attention.attend
        self.attends_apart |= is_attention
        if not is_attention and any(node.varies or node.is_offset for node in step.inputs()):
            raise Unfamiliar("it passes on what its cache gave")
        if step.function is effects.read_offset or (is_attention and self._recording.answers):
            function = _checked(function, step.outputs[-1].blank)
        elif step.function is not effects.update:
            function = functools.partial(_listing, function)
        elif any(node.is_inspected for node in step.outputs):
            function = _update_as_given
        self._add(function, inputs, step.outputs)

    def _add_graph(self, steps: list[Step], outputs: list[Node]) -> None:
        made = {x for step in steps for x in step.outputs}
        inputs = list(dict.fromkeys(x for step in steps for x in step.inputs() if x not in made))
        plain, cache = _as_written(steps, inputs, outputs), self._recording.cache
        if any(node.varies for node in outputs):
            raise Unfamiliar("an array of the cache's length outlasts its attention")
        if not cache and any(node.varies for node in inputs):  # only a cache allows a restart
            raise Unfamiliar("it computes with another layer's keys")
        try:
            found = _exported(plain, [node.blank for node in inputs])
            rewritten = Rewritten(found)
        except graph.Obstacle as why:
            raise Unfamiliar(str(why)) from None
        for node in found.nodes():  # such as a float32 adapter's, on Hopper
            leave_to_stock_if_unsupported(node)
        if any(node.varies or node.is_mask for node in inputs):
            function = lengths.Attending(found, inputs, self._recording.length)
            if cache:
                self._add(function, [cache, *inputs], outputs)
            else:
                self._add(functools.partial(function, None), inputs, outputs)
        else:
            self._add(functools.partial(_either, rewritten, plain), inputs, outputs, True)
        self.calls += [node for node in found.nodes() if isinstance(node.function, Call)]

    def __call__(self, held: Held, policy: str | None) -> Any:
        """With a policy, MLX replays the graphs as they were under it, with no Python.

        That starts at the second call, since first use times kernels best outside a trace.
        """
        if self._era is not warm.era:
            self._replays, self._era = {}, warm.era
        replays = self._replays
        compiled = replays.get(policy) if policy else None
        values = [*held, *self._constants]
        try:
            for function, arguments, _ in compiled or self._stages:
                values += function(*arguments(values))
        except Surprise as surprise:
            raise self._restart(values, *surprise.args) from None
        if policy and not compiled:
            replays.setdefault(policy, list(map(_replaying, self._stages)))
        places, result = self._places, self._recording.result
        if type(result) is Node:
            return values[places[result]]
        return mapped(lambda x: values[places[x]] if type(x) is Node else x, result)

    def _restart(self, values: list[Any], *results: Any) -> Restart:
        values, recording = [*values, *results], self._recording
        assert recording.cache
        places = [(name, self._places[node]) for name, node in recording.answers]
        answers = [(name, values[place]) for name, place in places if place < len(values)]
        cache = values[self._places[recording.cache]]
        return Restart(cache, _Repeating(cache, answers))


def _replaying(stage: Stage) -> Stage:
    def traced(*arrays: mx.array) -> Sequence[mx.array]:
        with final_graph():
            return stage.function(*arrays)

    return stage._replace(function=replayed(traced, None)) if stage.is_graph else stage


def _cut(steps: Sequence[Step]) -> Iterator[list[Step]]:
    """Each step that is apart, and the runs between them. A run ends where the length drops out.

    A step that takes nothing from a run goes ahead of it, so that reading an offset cuts nothing.
    """
    run: list[Step] = []
    for step in (*steps, None):
        if step and not step.is_apart:
            run.append(step)
            continue
        if not step or (step.function is not effects.read_offset and step.inputs()):
            varying = [i for i, each in enumerate(run) if any(x.varies for x in each.inputs())]
            end = max(varying, default=-1) + 1
            yield from filter(None, (run[:end], run[end:]))
            run = []
        if step:
            yield [step]


def _is_flat(step: Step) -> bool:
    """Whether it is a call whose arguments are each a node, or hold none."""
    is_nested = any(type(x) is not Node and nodes_in(x) for x in step.args)
    return step.is_apart and not step.kwargs and not is_nested


def _as_written(steps: list[Step], inputs: Any, outputs: list[Node]) -> Callable[..., list[Any]]:
    def function(*given: Any) -> list[Any]:
        values = dict(zip(inputs, given, strict=True))
        for step in steps:
            step.run(values)
        return [values[node] for node in outputs]

    return function


def _exported(function: Callable[..., list[mx.array]], blanks: list[mx.array]) -> graph.Graph:
    found = []

    def traced(first: mx.array, *arrays: mx.array) -> mx.array:
        found.append(graph.export(arrays, function(*arrays)))
        return first

    mx.export_function(lambda _: None, traced, mx.zeros(()), *blanks)
    return found[-1]


def _either(rewritten: Rewritten, plain: Callable[..., Any], *arrays: mx.array) -> Any:
    try:
        return rewritten(*arrays)
    except graph.Obstacle:
        return list(map(copy.copy, plain(*arrays)))


def _listing(function: Callable[..., Any], *args: Any) -> list[Any]:
    return as_list(function(*args))


def _checked(function: Callable[..., Any], like: mx.array) -> Callable[..., Any]:
    """The rest of the tape holds only if the last result is as foreseen."""
    shape, dtype = like.shape, like.dtype

    def checked(*args: Any) -> Any:
        results = function(*args)
        results = results if type(results) is tuple else (results,)
        if type(x := results[-1]) is not mx.array or x.shape != shape or x.dtype != dtype:
            raise Surprise(*results)
        return results

    return checked


def _update_as_given(cache: Any, *given: mx.array) -> Sequence[Any]:
    _, *fetched = results = effects.update(cache, *given)
    for x, like in zip(fetched, given, strict=True):
        if type(x) is not mx.array or (x.ndim, x.dtype) != (like.ndim, like.dtype):
            raise Surprise(*results)
    return results


class _Repeating:
    """Gives a cache's answers again, so that nothing is done to it twice. Then it is the cache."""

    def __init__(self, cache: Any, answers: list[tuple[str, Any]]) -> None:
        self._cache, self._answers = cache, deque(answers)
        self._offset: Any = None  # the last that it gave since an update, as `read_offset` has it

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._cache.__class__

    @property
    def offset(self) -> Any:
        """The code may read it more often than the tape did, as `hasattr` does."""
        if self._answers and self._answers[0][0] == "offset":
            self._offset = self._answers.popleft()[1]
        elif not (self._answers and self._offset):
            return self._cache.offset
        offset, as_it_was = self._offset
        return offset if as_it_was is None or not self._answers else as_it_was

    def update_and_fetch(self, keys: Any, values: Any) -> Any:
        while self._answers:
            name, answer = self._answers.popleft()
            if name == effects.UPDATE:
                if self._offset and self._offset[1] is not None:
                    self._offset[1][...] = self._offset[0]
                self._offset = None
                return answer
        return self._cache.update_and_fetch(keys, values)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def __bool__(self) -> bool:
        return bool(self._cache)
