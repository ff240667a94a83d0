"""The Plan that answers a problem."""

from dataclasses import dataclass, field, replace
from typing import Generic, Literal, NamedTuple, Protocol, TypeVar

from mlx_steelkit.dispatch.chips import Chip

Layer = Literal["steel", "nax", "hopper", "stock"]
ProductLoop = Literal[
    "gemv",
    "staged",
    "fragments",
    "thin",
    "whole_tile",
    "decoded",
    "block_scaled",
    "tma",
    "cp_async",
]
Loop = Literal[ProductLoop, "flash", "decode"]

DENSE_LOOPS: dict[Layer, tuple[Loop, ...]] = {
    "steel": ("staged", "fragments", "gemv"),
    "nax": ("fragments", "thin", "whole_tile"),
    "hopper": ("tma", "cp_async", "gemv"),
}
QUANTIZED_LOOPS: dict[Layer, tuple[Loop, ...]] = {
    "steel": ("staged", "fragments", "gemv"),
    "nax": ("block_scaled", "decoded"),
    "hopper": ("tma", "cp_async", "gemv"),
}
LOOPS = {layer: {*loops, *QUANTIZED_LOOPS[layer]} for layer, loops in DENSE_LOOPS.items()}


class Tile(NamedTuple):
    """A threadgroup computes bm x bn results, bk steps at a time, on wm x wn simdgroups."""

    bm: int
    bn: int
    bk: int
    wm: int
    wn: int

    def __str__(self) -> str:
        return "{}x{}x{}/{}x{}".format(*self)


class Schedule(NamedTuple):
    """Everything about a kernel that a table or the tuner chooses."""

    layer: Layer
    loop: Loop
    tile: Tile
    parts: int = 1  # of a product's K, or of attention's keys

    def __str__(self) -> str:
        axis = "keys" if self.loop in ("flash", "decode") else "K"
        parts = f", {axis} in {self.parts} parts" if self.parts > 1 else ""
        return f"{self.layer} {self.loop} {self.tile}{parts}"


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
