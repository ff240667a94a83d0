"""A user's score_mod or mask_mod: traced for a kernel, or evaluated in MLX's own operations."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, cast

import mlx.core as mx

from mlx_steelkit.core.dtypes import dtype_name, is_floating
from mlx_steelkit.core.operands import Shape
from mlx_steelkit.core.quirks.residency import resident
from mlx_steelkit.families.attention.hiding import masked, moved_into_sight
from mlx_steelkit.families.attention.problem import Function
from mlx_steelkit.tracer import graph
from mlx_steelkit.tracer.lowering import Source, lower
from mlx_steelkit.tracer.program import OPERATIONS, Node, Program
from mlx_steelkit.tracer.trace import Trace, complete, trace, widened

Mod = Callable[..., mx.array]

# The placeholders' shape. It stands for any, so that a new length needs no new trace.
_SHAPE = (11, 13, 17, 19)
_MAX_NUMBERS = 1024
_HOW_TO_INDEX = "Look up one element of an array, with all its indices at once: table[b, q_idx]."


class ScoreTrace(Trace):
    """Of `function(score, b, h, q_idx, kv_idx, *operands)`."""

    ADVICE = f"to a score or an index. {_HOW_TO_INDEX}"
    LEADING: ClassVar[tuple[mx.Dtype, ...]] = (mx.float32, *[mx.int32] * 4)
    RESULT: ClassVar[str] = "float32"

    def results(self, *arrays: mx.array) -> list[Any]:
        return [self.checked(self(*arrays), arrays[0].shape)]

    def checked(self, result: Any, shape: Shape) -> mx.array:
        if not isinstance(result, mx.array):
            raise TypeError(f"{self.what} must return one mx.array, not {type(result).__name__}")
        if (result.dtype == mx.bool_) != (self.RESULT == "bool"):
            wanted = "booleans" if self.RESULT == "bool" else "scores"
            raise TypeError(f"{self.what} must return {wanted}, not {dtype_name(result.dtype)}")
        return mx.broadcast_to(result, shape) if result.size == 1 else result

    def placeholders(self) -> list[mx.array]:
        leading = [mx.zeros(self.shape, dtype) for dtype in self.LEADING]
        return leading + super().placeholders()[self.sums :]

    def lowered(self, exported: graph.Graph, literal: bool) -> tuple[Program, list[Source]]:
        dtypes = [dtype for _, dtype in self.signature]
        program, sources = lower(exported, self.sums, dtypes, literal, self.RESULT)
        blanks = self.placeholders()[self.sums :]
        for each, source in zip(program.inputs, sources, strict=True):
            if not each.is_table and source.read(blanks).size != 1:
                raise ValueError(f"{self.what} uses a whole array as one value. {_HOW_TO_INDEX}")
        return program, sources

    def inputs(self, arguments: Sequence[mx.array]) -> list[mx.array]:
        """Flat and contiguous."""
        return [
            self.numbers[i] if i in self.numbers else _flat(source.read(arguments))
            for i, source in enumerate(self.sources)
        ]

    @functools.cached_property
    def numbers(self) -> dict[int, mx.array]:
        """The inputs that are the same at every call, by position."""
        found = {
            i: _flat(source.read(()))
            for i, source in enumerate(self.sources)
            if not isinstance(source.origin, int)
        }
        if self.is_pure:  # so this trace is kept, and any thread may come to use it
            mx.eval(found)
        return found

    @functools.cached_property
    def sizes(self) -> tuple[int, ...]:
        return tuple(x.size for x in self.inputs(self.placeholders()[self.sums :]))

    def posed(self, offsets: int) -> Function | None:
        """As a problem holds it. Kept here, since a shared cache would keep a user's objects."""
        if self.program is not None and offsets not in self._posed:
            numbers = {i: x for i, x in self.numbers.items() if x.size <= _MAX_NUMBERS}
            self._posed[offsets] = Function(self.program, self.sizes, offsets, numbers)
        return self._posed.get(offsets)

    @functools.cached_property
    def _posed(self) -> dict[int, Function]:
        return {}

    @functools.cached_property
    def with_slope(self) -> "ScoreTrace":
        """Its program gives the logit, and then MLX's derivative of that by the score."""
        fields = {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}
        sloped = dataclasses.replace(_SlopeTrace(**fields), program=None)
        return cast(ScoreTrace, complete(sloped, vet=False))

    @property
    def is_faithful(self) -> bool:
        """Whether there is a program with the function's own gradients."""
        return self.program is not None and not self.stops_gradient


@dataclasses.dataclass(eq=False)
class MaskTrace(ScoreTrace):
    """Of `function(b, h, q_idx, kv_idx, *operands)`."""

    LEADING = (mx.int32,) * 4
    RESULT = "bool"

    zeroed: tuple[int, ...] = ()  # of b and h

    def __call__(self, *arrays: mx.array) -> Any:
        pinned = (mx.zeros_like(x) if i in self.zeroed else x for i, x in enumerate(arrays))
        return super().__call__(*pinned)

    @property
    def is_faithful(self) -> bool:
        return self.program is not None

    def at_zero(self, b: bool, h: bool) -> "MaskTrace":
        """The same function, with 0 for the indices that are named."""
        zeroed, program = tuple(i for i, is_zero in enumerate((b, h)) if is_zero), self.program
        if program:
            reads = [Node("Sum", "int32", value=i) for i in zeroed]
            nodes = (Node("Literal", "int32") if each in reads else each for each in program.nodes)
            program = dataclasses.replace(program, nodes=tuple(nodes))
        return dataclasses.replace(self, zeroed=zeroed, program=program)


class _SlopeTrace(ScoreTrace):
    def results(self, *arrays: mx.array) -> list[Any]:
        def logit(score: mx.array) -> mx.array:
            return self.checked(self(score, *arrays[1:]), score.shape).astype(mx.float32)

        logits, slopes = mx.vjp(logit, [arrays[0]], [mx.broadcast_to(1.0, arrays[0].shape)])
        return [*logits, *slopes]


@dataclasses.dataclass(frozen=True, eq=False)
class Bound:
    """A trace with the arrays of one call."""

    traced: ScoreTrace
    offset: mx.array  # int32, for all batches or for each
    arguments: Sequence[mx.array]

    def named(self, role: str) -> dict[str, mx.array]:
        arguments = {f"{role}_argument_{i}": x for i, x in enumerate(self.arguments)}
        return {f"{role}_offset": self.offset, **arguments}

    @staticmethod
    def among(arrays: Mapping[str, mx.array], role: str, traced: ScoreTrace) -> "Bound":
        """The inverse of `named`."""
        arguments = [arrays[f"{role}_argument_{i}"] for i in range(len(traced.signature))]
        return Bound(traced, arrays[f"{role}_offset"], arguments)

    @property
    def function(self) -> Function | None:
        return self.traced.posed(self.offset.size)

    @functools.cached_property
    def arrays(self) -> list[mx.array]:
        """The operands that `function` asks for."""
        return [self.offset, *self.traced.inputs(self.arguments)]

    def evaluate(
        self, places: "Places", *score: mx.array, seen: mx.array | None = None
    ) -> mx.array:
        """In a shape that broadcasts to the places'. Only those `seen` add to any gradient."""
        traced, leading = self.traced, [*score, *places.indices(self.offset)]
        if traced.is_faithful:
            assert traced.program is not None
            # A table's gradient is summed in the dtype that it is read in.
            inputs = [widened(x) for x in traced.inputs(self.arguments)]
            return program_values(traced.program, leading, inputs, seen)[-1]
        own = traced.operands
        arguments = [*map(widened, self.arguments[:own]), *self.arguments[own:]]
        if seen is not None:
            # There is no telling where this function reads, so it never runs at a hidden place.
            leading = moved_into_sight(leading, seen)
            leading[0] = masked(leading[0], seen.any())
            arguments = [masked(x, seen.any()) if is_floating(x) else x for x in arguments]
        return traced.checked(traced(*leading, *map(_Clamped, arguments)), (1,) * 4)


def program_values(
    program: Program, leading: Sequence[mx.array], inputs: Sequence[mx.array], seen: mx.array | None
) -> list[mx.array]:
    """`Program.values`, where only the places that are `seen` add to any gradient."""
    on_read = None if seen is None else functools.partial(masked, seen=seen)
    return program.values(leading, inputs, on_read=on_read)


class Places(NamedTuple):
    """A grid of scores, by the int32 coordinates along each of its axes."""

    batches: mx.array
    heads: mx.array
    rows: mx.array
    keys: mx.array

    def indices(self, offset: mx.array) -> list[mx.array]:
        """b, h, q_idx and kv_idx, which broadcast to the grid."""
        b, h, rows, keys = (x.reshape(-1, *[1] * (3 - axis)) for axis, x in enumerate(self))
        q_idx = rows + offset.reshape(-1, 1, 1, 1)
        return [b, h[None], q_idx, keys[None, None, None]]


class _Clamped(mx.array):
    """An array whose lookups stay inside it, as a kernel's do."""

    def __getitem__(self, key: Any) -> mx.array:
        parts = list(key) if isinstance(key, tuple) else [key]
        counted = [i for i, part in enumerate(parts) if part is not None]
        ellipsis = next((i for i in counted if parts[i] is Ellipsis), len(parts))
        for axis, i in enumerate(counted):
            if isinstance(parts[i], mx.array) and mx.issubdtype(parts[i].dtype, mx.integer):
                extent = self.shape[axis if i < ellipsis else axis - len(counted)]
                parts[i] = mx.stop_gradient(OPERATIONS["Index"].function(parts[i], extent))
        return super().__getitem__(tuple(parts))


def _flat(x: mx.array) -> mx.array:
    x = x if x.ndim == 1 else x.reshape(-1)
    return x if x.size == 1 else mx.contiguous(x)


def bind(
    op: str, kind: type[ScoreTrace], function: Mod, operands: Sequence[mx.array], offset: mx.array
) -> Bound:
    what = f"[{op}] {'mask_mod' if kind is MaskTrace else 'score_mod'}"
    if not callable(function):
        raise TypeError(f"{what} must be a function, not {type(function).__name__}")
    try:
        traced, arguments = trace(what, function, len(kind.LEADING), _SHAPE, operands, kind)
    except ValueError as error:
        if "broadcast" not in str(error) or what in str(error):
            raise
        raise ValueError(
            f"{what} combines arrays that do not line up. It sees one score at a time, so the "
            f"shapes of its arguments mean nothing. {_HOW_TO_INDEX}"
        ) from error
    except TypeError as error:
        if "positional argument" not in str(error):
            raise
        names = "score, " * (kind is ScoreTrace) + "b, h, q_idx, kv_idx"
        raise TypeError(
            f"{what} must take {names} and {len(operands)} operands: {error}"
        ) from error
    return Bound(
        cast(ScoreTrace, traced if traced.is_pure else _vouched(traced)), offset, arguments
    )


# Programs of functions that read objects, and were found to have captured no tracer.
_vetted: set[Program] = set()


def _vouched(traced: Trace) -> Trace:
    """mx.checkpoint repeats a call where tracers cannot be told. The first call vouches for it."""
    if not traced.is_vetted:
        again = complete(dataclasses.replace(traced, obstacle=None), vet=False)
        return again if again.program in _vetted else traced
    if traced.program:
        _vetted.add(traced.program)
    else:
        _vetted.clear()
    return traced


def checked_offset(op: str, q_offset: Any, batch: int | None) -> mx.array:
    """As int32, of shape (1,) or (batch,). Any batch will do if that is None."""
    if isinstance(q_offset, int) and not isinstance(q_offset, bool):
        if abs(q_offset) >= 2**30:
            raise ValueError(f"[{op}] q_offset must lie within 2^30 of zero, not at {q_offset}")
        return _offset(q_offset, threading.get_ident(), mx.default_device().type)
    if not isinstance(q_offset, mx.array) or not mx.issubdtype(q_offset.dtype, mx.integer):
        kind = getattr(q_offset, "dtype", type(q_offset).__name__)
        raise TypeError(f"[{op}] q_offset must be an int or an mx.array of integers, not {kind}")
    if q_offset.ndim > 1 or q_offset.size not in (1, batch or q_offset.size or 1):
        raise ValueError(
            f"[{op}] q_offset must have shape () or ({batch or 'B'},), not {q_offset.shape}"
        )
    return _flat(mx.stop_gradient(q_offset.astype(mx.int32)))


@functools.lru_cache(maxsize=64)
def _offset(value: int, thread: int, device: mx.DeviceType) -> mx.array:
    return resident(mx.array([value], mx.int32))
