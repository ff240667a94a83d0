"""The Plan that answers a problem."""

from dataclasses import dataclass, field, replace
from typing import Generic, Protocol, TypeVar

from mlx_steelkit.core.chips import Chip
from mlx_steelkit.core.schedule import Layer, Loop, Schedule, Tile


class Problem(Protocol):
    """A product, or attention."""

    @property
    def op(self) -> str: ...
    @property
    def half(self) -> bool: ...
    @property
    def is_empty(self) -> bool: ...
    @property
    def size_class(self) -> str: ...
    def kernel_name(self, loop: str, parts: int) -> str: ...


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
        from mlx_steelkit.codegen.listing import listing

        return listing(self) if self.schedule else None

    def as_stock(self, reason: str) -> "Plan[Posed]":
        return replace(self, schedule=None, reason=reason)

    def __str__(self) -> str:
        return f"{self.op} {self.problem}: {self.schedule or 'stock'} ({self.reason})"


def scheduled(problem: Problem, chip: Chip, schedule: Schedule, reason: str) -> Plan:
    """A plan whose reason also owns up to any loss of precision."""
    if schedule.layer == "nax" and not problem.half:
        reason += "; float32 is multiplied as TF32, as MLX does unless MLX_ENABLE_TF32=0"
    return Plan(problem, chip, schedule, reason)
