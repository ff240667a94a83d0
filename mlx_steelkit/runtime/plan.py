"""A problem, and the Plan that answers it."""

from dataclasses import dataclass, field, replace
from typing import ClassVar, Generic, Protocol, TypeVar

from mlx_steelkit.codegen.listing import listing
from mlx_steelkit.codegen.source import KernelSource
from mlx_steelkit.core.chips import Chip
from mlx_steelkit.core.operands import Operand
from mlx_steelkit.core.schedule import Layer, Loop, Schedule, Tile
from mlx_steelkit.runtime.registry import family_of


class Problem(Protocol):
    """What a call computes: sizes, dtypes and options, with no arrays. It is hashable."""

    split_axis: ClassVar[str]  # what a schedule's parts divide

    @property
    def op(self) -> str: ...
    @property
    def dtype(self) -> str: ...
    @property
    def half(self) -> bool: ...
    @property
    def is_empty(self) -> bool: ...
    @property
    def flops(self) -> int: ...
    @property
    def touched(self) -> "Problem":
        """The problem without the parts of its operands that no kernel would read."""

    @property
    def size_class(self) -> str:
        """Problems of one class share their tuning results."""

    @property
    def shape_class(self) -> str:
        """What sets a kernel's speed besides the amount of work: the sizes that are small."""

    @property
    def extras(self) -> list[str]:
        """What sets its kernel apart, and its op, sizes and format do not show."""

    @property
    def label(self) -> str:
        """For people."""

    @property
    def slug(self) -> str:
        """For a file's name."""

    def operands(self) -> dict[str, Operand]:
        """The arrays that its kernels take, by role and in order."""

    def results(self) -> dict[str, Operand]: ...
    def kernel_name(self, loop: Loop, parts: int) -> str: ...


def footprint(problem: Problem) -> int:
    """The bytes of its operands and results."""
    return sum(each.nbytes for each in (problem.operands() | problem.results()).values())


Posed = TypeVar("Posed", bound=Problem)


@dataclass(frozen=True)
class Plan(Generic[Posed]):
    """How one call runs, and why. `layer` is "stock" when it goes to MLX's own kernels."""

    problem: Posed = field(repr=False)
    chip: Chip | None = field(repr=False)
    schedule: Schedule | None
    reason: str

    @property
    def op(self) -> str:
        return self.problem.op

    @property
    def layer(self) -> Layer:
        return self.schedule.layer if self.schedule else "stock"

    @property
    def loop(self) -> Loop | None:
        return self.schedule.loop if self.schedule else None

    @property
    def tile(self) -> Tile | None:
        return self.schedule.tile if self.schedule else None

    @property
    def parts(self) -> int:
        return self.schedule.parts if self.schedule else 1

    @property
    def kernel(self) -> str:
        """The wiring, such as "fused", "split_k", "gated_gemv", "masked" or "attention"."""
        if self.schedule is None:
            return "stock"
        return self.problem.kernel_name(self.schedule.loop, self.parts)

    @property
    def source(self) -> str | None:
        """The plan's kernels as one translation unit; None for stock."""
        return listing(self.kernels) if self.schedule else None

    @property
    def kernels(self) -> tuple[KernelSource, ...]:
        """In launch order."""
        return family_of(self.problem).kernels(self)

    @property
    def choice(self) -> str:
        return self.schedule.describe(self.problem.split_axis) if self.schedule else "stock"

    def as_stock(self, reason: str) -> "Plan[Posed]":
        return replace(self, schedule=None, reason=reason)

    def __str__(self) -> str:
        return f"{self.op} {self.problem}: {self.choice} ({self.reason})"


def scheduled(problem: Problem, chip: Chip, schedule: Schedule, reason: str) -> Plan:
    """A plan whose reason also owns up to any loss of precision."""
    if schedule.layer == "nax" and not problem.half:
        reason += "; float32 is multiplied as TF32, as MLX does unless MLX_ENABLE_TF32=0"
    return Plan(problem, chip, schedule, reason)
