"""Traces a user's function for one call."""

import contextlib
import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import mlx.core as mx

from mlx_steelkit.core.arguments import Signature
from mlx_steelkit.core.dtypes import is_floating
from mlx_steelkit.core.operands import Shape
from mlx_steelkit.core.quirks.residency import lasting
from mlx_steelkit.core.quirks.tracers import is_traced
from mlx_steelkit.tracer import captures, graph
from mlx_steelkit.tracer.captures import Function
from mlx_steelkit.tracer.graph import Unfusable
from mlx_steelkit.tracer.lowering import Source, lower
from mlx_steelkit.tracer.program import Program


@dataclass(eq=False)
class Trace:
    """`function(*sums, *operands)` as it stood at the call. Its arguments are the operands, and
    then the arrays that it captured. It holds none of them."""

    ADVICE: ClassVar[str] = "to the product. Reduce or reshape the result afterwards."

    what: str  # names the function in errors
    function: Function  # a snapshot
    sums: int
    shape: Shape
    operands: int
    signature: Signature  # of the arguments
    is_pure: bool  # it can reach nothing but its arguments
    blanks: Sequence[mx.array] = ()  # what the snapshot has captured
    is_literal: bool = False  # its numbers can be compiled in
    program: Program | None = None
    obstacle: str | None = None  # why there is no program
    is_vetted: bool = True  # or else it may have captured a tracer, and there was no telling
    sources: list[Source] = field(default_factory=list)
    stops_gradient: bool = False  # and its program does not

    def inputs(self, arguments: Sequence[mx.array]) -> list[mx.array]:
        """The program's inputs."""
        return [source.read(arguments) for source in self.sources]

    def __call__(self, *arrays: mx.array) -> Any:
        """The function in MLX's own operations, given the sums and the arguments."""
        own = self.sums + self.operands
        function = self.function
        if self.blanks:
            function = captures.snapshot(function, self.blanks, arrays[own:])
        return function(*map(widened, arrays[:own]))

    def results(self, *arrays: mx.array) -> list[Any]:
        """What the program is to compute."""
        return [self(*arrays)]

    def placeholders(self) -> list[mx.array]:
        # Real shapes: on scalars, a reduction would pass for element-wise.
        arrays = [mx.zeros(self.shape) for _ in range(self.sums)]
        arrays += [mx.zeros(shape, dtype) for shape, dtype in self.signature]
        own = self.sums + self.operands
        return [*map(widened, arrays[:own]), *arrays[own:]]

    def require_unchanged(self) -> None:
        """A gradient runs the function again, perhaps after state that it reads has moved on."""
        if self.is_pure:
            return
        with contextlib.suppress(Unfusable):
            exported = graph.export(self.results, self.placeholders(), self.what)
            program, sources = self.lowered(exported, literal=False)
            if program == self.program and all(map(_same, sources, self.sources)):
                return
        raise ValueError(
            f"{self.what} reads state that changed between the call and its gradient. "
            "Pass that value in operands=."
        )

    def lowered(self, exported: graph.Graph, literal: bool) -> tuple[Program, list[Source]]:
        return lower(exported, self.sums, [dtype for _, dtype in self.signature], literal)


def widened(x: mx.array) -> mx.array:
    return x.astype(mx.float32) if is_floating(x) else x


def trace(
    what: str,
    function: Function,
    sums: int,
    shape: Shape,
    operands: Sequence[mx.array],
    kind: type[Trace] = Trace,
) -> tuple[Trace, list[mx.array]]:
    """The trace and its arguments. Raises unless `function` is element-wise."""
    found = captures.find(function)
    arguments = [*operands, *found.arrays]
    signature = tuple([(x.shape, x.dtype) for x in arguments])
    # A function whose key is complete would trace as it did before.
    slot = [] if found.key is None else _slot((what, found.key, sums, shape, signature))
    if slot:
        return slot[0], arguments

    blanks = [mx.zeros(x.shape, x.dtype) for x in found.arrays]
    snapshot = captures.snapshot(function, found.arrays, blanks)
    is_pure = found.key is not None
    traced = kind(what, snapshot, sums, shape, len(operands), signature, is_pure, blanks)
    traced.is_literal = found.is_literal
    try:
        slot.append(complete(traced))
        return traced, arguments
    except graph.BranchError:
        if not found.arrays:
            raise
    # It may only want the value of an array that it captured. Leave those where they are.
    own = signature[: len(operands)]
    traced = kind(what, function, sums, shape, len(operands), own, is_pure=False)
    return complete(traced), list(operands)


@functools.lru_cache(maxsize=1024)
def _slot(key: Hashable) -> list[Trace]:
    return []


def complete(traced: Trace, vet: bool = True) -> Trace:
    """Gives it a program, or an obstacle."""
    placeholders = traced.placeholders()
    try:
        exported = graph.export(traced.results, placeholders, traced.what)
        graph.require_elementwise(exported, traced.sums, traced.what, traced.ADVICE)
        if vet and not traced.is_pure:
            _require_no_tracer(traced, placeholders)
        traced.stops_gradient = exported.stops_gradient
        traced.program, traced.sources = traced.lowered(exported, traced.is_literal)
        if traced.is_pure:  # any other is traced again for each call
            traced.sources = [_kept(each) for each in traced.sources]
    except Unfusable as why:
        traced.obstacle = f"{traced.what.partition('] ')[2]} {why}"
    return traced


def _kept(source: Source) -> Source:
    return (
        source if isinstance(source.origin, int) else source._replace(origin=lasting(source.origin))
    )


def _require_no_tracer(traced: Trace, placeholders: Sequence[mx.array]) -> None:
    if not is_traced(traced.results(*placeholders)[0]):
        return
    if is_traced(mx.zeros(1)):
        traced.is_vetted = False
        raise Unfusable(
            "reads objects, which cannot be vetted in a backward pass or with mx.compile disabled"
        )
    raise Unfusable(
        "captured an array that mx.grad, mx.vmap or mx.compile is tracing: pass it in operands="
    )


def _same(left: Source, right: Source) -> bool:
    if isinstance(left.origin, int) or isinstance(right.origin, int):
        return left == right
    return left.views == right.views and bool(
        mx.array_equal(left.origin, right.origin, equal_nan=True)
    )
