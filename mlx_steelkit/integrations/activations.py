"""The part of a tape that lies between an MLP's layers, as an epilogue."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_steelkit.integrations.guards import Unfamiliar
from mlx_steelkit.integrations.recording import Recording
from mlx_steelkit.integrations.tape import Node, Step, as_list, mapped
from mlx_steelkit.tracer.captures import Sealed
from mlx_steelkit.tracer.trace import trace

# An epilogue is given float32, in which these would answer differently.
_DTYPE_BOUND = frozenset(
    ("isfinite", "isinf", "isnan", "isneginf", "isposinf", "nan_to_num", "view")
)


class _Slot(NamedTuple):
    """A node by its number, so that equal tapes compare equal."""

    number: int


class Activation(Sealed):
    """Replays steps. It holds their numbers, and nothing of the module that they came from."""

    result: int

    def __init__(self) -> None:
        self.steps: list[tuple[Any, ...]] = []
        # A compiled graph may be its last owner, and MLX aborts if another compiled function is
        # freed along with that graph. A cycle leaves it for Python's collector.
        self._cycle = self

    @property
    def functions(self) -> tuple[int, ...]:
        """What sets its speed."""
        return tuple(id(step[0]) for step in self.steps)

    def __call__(self, *sums: mx.array) -> mx.array:
        values = list(sums)

        def value(x: Any) -> Any:
            return values[x.number] if type(x) is _Slot else x

        for function, *given in self.steps:
            args, kwargs = mapped(value, given)
            values += as_list(function(*args, **kwargs))
        return values[self.result]


@functools.lru_cache(maxsize=256)
def _shared(*key: Any) -> list[Activation]:
    """Layers that compute the same share one activation, and so its plans."""
    return []


def activation_of(recording: Recording, sums: Sequence[Node], result: Node) -> Activation:
    """`result` as a function of `sums` alone. Raises Unfamiliar."""
    steps, dtype = _between(recording.steps, sums, result), sums[0].blank.dtype
    if any(node.blank.dtype != dtype for node in (*sums, result)):
        raise Unfamiliar("its activation changes the dtype")
    for step in steps:
        # A dtype that was read outside a compiled function is on the tape, as a constant.
        names = {step.function.__name__, *step.inside} & (_DTYPE_BOUND | {"dtype"})
        if names := (names if dtype != mx.float32 else set()) | step.inside & {"shape", "size"}:
            raise Unfamiliar(f"its activation uses {', '.join(sorted(names))}")

    nodes = [*sums, *(node for step in steps for node in step.outputs)]
    made = Activation()
    for step in steps:
        given = mapped(lambda x: _Slot(nodes.index(x)) if type(x) is Node else x, step[1:3])
        made.steps.append((step.function, *given))
    made.result = nodes.index(result)
    # A number that is not written in the code is passed at run time, so all values share a kernel.
    numbers = {x for step in steps for x in step.leaves() if type(x) in (int, float)}
    made.is_literal = numbers <= recording.numbers
    text = repr([(id(function), *given) for function, *given in made.steps])
    slot = _shared(text, len(sums), made.result, made.is_literal)
    if not slot:
        slot.append(made)
    _require_fusable(slot[0], sums)
    return slot[0]


def _between(steps: Sequence[Step], sums: Sequence[Node], result: Node) -> list[Step]:
    """The steps that `result` needs."""
    needed, found = {result} - {*sums}, []
    for step in reversed(steps):
        if needed & {*step.outputs} and not step.is_layer:
            found.append(step)
            needed = (needed - {*step.outputs} | {*step.inputs()}) - {*sums}
    if needed:
        raise Unfamiliar("its activation is not element-wise in its first layers' results")
    return found[::-1]


def _require_fusable(activation: Activation, sums: Sequence[Node]) -> None:
    shapes = {node.blank.shape for node in sums}
    try:
        (shape,) = shapes
        traced, _ = trace("[patch] its activation", activation, len(sums), shape, ())
    except (TypeError, ValueError) as error:
        raise Unfamiliar("its activation is not element-wise") from error
    if traced.program is None:
        raise Unfamiliar(traced.obstacle)
