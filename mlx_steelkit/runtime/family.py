"""What the runtime and the commands need from a family of kernels.

A family is a folder in `families/` with a subclass of `Family`, and an entry in the list there.
Methods that need NumPy import their modules when they are called, to keep the package's import
light.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple

import mlx.core as mx

from mlx_steelkit import sim
from mlx_steelkit.codegen.source import KernelSource
from mlx_steelkit.core.arguments import Signature
from mlx_steelkit.core.chips import Chip
from mlx_steelkit.core.operands import Shape
from mlx_steelkit.core.quantized import Format
from mlx_steelkit.core.schedule import Layer, Loop, Schedule
from mlx_steelkit.runtime.binder import Function, Launches
from mlx_steelkit.runtime.context import Route
from mlx_steelkit.runtime.plan import Plan, Posed, Problem
from mlx_steelkit.runtime.timing import Arguments


class Case(NamedTuple):
    """A plan with operands, and the judge of its results."""

    name: str
    plan: Plan
    operands: Sequence[mx.array]
    count_wrong: Callable[[Any], int]
    live: float = 1.0  # the share of the problem's FLOPs that these operands leave to do


class Trial(NamedTuple):
    """Plans that are timed together against stock's answer to the last, at a size that is safe."""

    plans: Sequence[Plan]
    arguments: Arguments  # one set of operands for each layout that a caller might use
    scratch: int = 0  # the most bytes that a call takes on either route, besides its results


class Baseline(NamedTuple):
    """A way to solve a problem in the simulator. `launch` takes the operands by role."""

    name: str
    problem: Problem
    launch: Callable[[sim.Run, Mapping[str, mx.array]], list[mx.array]]
    note: str = ""  # how it differs from the problem that was asked about


class Option(NamedTuple):
    """A command-line flag that describes a problem. It takes no value if its type is bool."""

    name: str
    help: str
    type: type = bool
    metavar: str | None = None


class Family(ABC, Generic[Posed]):
    name: ClassVar[str]
    call: ClassVar[type]
    problem: ClassVar[type]

    # A call.

    @abstractmethod
    def plan(self, call: Any, signature: Signature, route: Route, traced: bool) -> Plan[Posed]:
        """Checks the arguments, and asks `routing.choose` about the problem that they pose."""

    @abstractmethod
    def wrap(
        self,
        call: Any,
        signature: Signature,
        route: Route,
        traced: bool,
        plan: Plan[Posed],
        kernel: Function,
    ) -> Function | None:
        """From `kernel`, which takes the problem's operands, to a function of the caller's arrays.

        None if each call has to attach derivative rules of its own.
        """

    # Planning.

    @abstractmethod
    def why_unsupported(self, problem: Posed, chip: Chip) -> str | None:
        """None if some layer of `chip` takes the problem."""

    @abstractmethod
    def plans(self, problem: Posed, chip: Chip) -> list[Plan[Posed]]:
        """The plans to try, best first."""

    # Running.

    @abstractmethod
    def kernels(self, plan: Plan[Posed]) -> tuple[KernelSource, ...]:
        """Equal variants give the very same objects."""

    @abstractmethod
    def launches(self, plan: Plan[Posed]) -> Launches: ...

    @abstractmethod
    def stock(self, problem: Posed, traced: bool = False) -> Function:
        """MLX's own operations. They take and give what the plan's launches do."""

    # First use.

    @abstractmethod
    def cases(self, plan: Plan[Posed], run: sim.Run | None) -> Iterable[Case]:
        """Small problems that between them take every path through the plan's kernels."""

    @abstractmethod
    def trial(self, plan: Plan[Posed], limit: float = math.inf, memory: int | None = None) -> Trial:
        """`limit` is the most `budget.work` for a call. `memory` replaces `budget.MEMORY`."""

    def at_other_lengths(self, problem: Posed) -> Iterable[Problem]:
        """What the same layer will pose for other prompts, so that Hopper can compile ahead."""
        return ()

    # Tuning. A family that names no loops has nothing to tune.

    tunable_loops: ClassVar[Mapping[Layer, Collection[Loop]]] = {}

    def takes(self, problem: Posed, chip: Chip, schedule: Schedule) -> bool:
        return False

    def starting_points(self, defaults: list[Plan[Posed]]) -> list[Schedule]:
        return []

    def neighbours(self, plan: Plan[Posed]) -> list[Schedule]:
        return []

    # Commands.

    ops: ClassVar[tuple[str, ...]]
    options: ClassVar[tuple[Option, ...]]
    shape_help: ClassVar[str]
    bench_shapes: ClassVar[tuple[Shape, ...]]
    streamed: ClassVar[tuple[str, ...]]  # the roles of the weights or the cache

    @abstractmethod
    def example(
        self, op: str, sizes: Shape, dtype: str, format: Format | None, **options: Any
    ) -> Posed:
        """The problem that a command line describes. `options` are those that were given."""

    @abstractmethod
    def catalogue(self, chip: Chip) -> list[Plan[Posed]]:
        """A plan for every tile, wiring and format of the chip's layers."""

    @abstractmethod
    def checklist(self, chip: Chip) -> list[Plan[Posed]]:
        """Fewer: one for each kind of kernel."""

    @abstractmethod
    def random_cases(self, plan: Plan[Posed]) -> list[Case]:
        """At the plan's own size."""

    @abstractmethod
    def baselines(self, problem: Posed, chip: Chip) -> list[Baseline]:
        """MLX's Metal kernels that could serve, its own choice first."""

    def structure(self, problem: Posed) -> dict[str, mx.array]:
        """Typical values for the operands that decide which work is done, such as indices."""
        return {}
