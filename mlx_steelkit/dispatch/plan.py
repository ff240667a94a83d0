"""The problem that an op poses, and the Plan that answers it."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from mlx_steelkit.dispatch.chips import Chip

Layer = Literal["steel", "nax", "hopper", "stock"]
Loop = Literal["gemv", "staged", "fragments", "whole_tile", "tma", "cp_async"]
Addend = Literal["column", "full"]

LOOPS: dict[Layer, tuple[Loop, ...]] = {
    "steel": ("staged", "gemv"),
    "nax": ("fragments", "whole_tile"),
    "hopper": ("tma", "cp_async", "gemv"),
}
ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}


def ceil_div(n: int, d: int) -> int:
    return -(-n // d)


class Tile(NamedTuple):
    """A threadgroup computes bm x bn results, bk steps at a time, on wm x wn simdgroups."""

    bm: int
    bn: int
    bk: int
    wm: int
    wn: int

    def __str__(self) -> str:
        return "{}x{}x{}/{}x{}".format(*self)


@dataclass(frozen=True)
class Gemm:
    """alpha * A B + beta * C, with A (*batch, m, k)."""

    op: str
    m: int
    n: int
    k: int
    dtype: str
    batch: tuple[int, ...] = ()
    shared_b: bool = True  # B has no batch axes
    weight: bool = False  # B is stored (n, k), and both operands are expected row-major
    addend: Addend | None = None  # C is (n,), or has the result's shape
    scaled: bool = False  # alpha or beta is not 1

    @property
    def matrices(self) -> int:
        return math.prod(self.batch)

    @property
    def rows(self) -> int:
        """Rows of one product, given that a batch sharing B stacks into one."""
        return self.m * self.matrices if self.shared_b else self.m

    @property
    def outputs(self) -> int:
        return self.matrices * self.m * self.n

    @property
    def half(self) -> bool:
        return ITEM_BYTES[self.dtype] == 2

    @property
    def size_class(self) -> str:
        """Problems of one class share timings and tuning: each size within a factor of two."""
        products = 1 if self.shared_b else self.matrices
        sizes = (1 << (size - 1).bit_length() for size in (products, self.rows, self.n, self.k))
        layout = "weight" if self.weight else "any"
        # Rows that are not multiples of 128 bytes straddle cache lines, and below 16 and again
        # below 4 they take other loaders.
        unit = math.gcd(self.n, self.k, 64)
        ragged = "" if unit == 64 else "-by8" if unit >= 8 else "-even" if unit > 1 else "-odd"
        return f"{self.dtype}-{layout}-{'x'.join(map(str, sizes))}{ragged}"

    def tiles(self, tile: Tile) -> int:
        products = 1 if self.shared_b else self.matrices
        return products * ceil_div(self.rows, tile.bm) * ceil_div(self.n, tile.bn)

    def __str__(self) -> str:
        batch = f"{self.matrices} x " if self.matrices != 1 else ""
        return f"{batch}{self.m}x{self.n}x{self.k} {self.dtype}"


class Schedule(NamedTuple):
    """Everything about a kernel that a table or the tuner chooses."""

    layer: Layer
    loop: Loop
    tile: Tile
    parts: int = 1  # of K; more than one is split-K

    def __str__(self) -> str:
        parts = f", K in {self.parts} parts" if self.parts > 1 else ""
        return f"{self.layer} {self.loop} {self.tile}{parts}"


@dataclass(frozen=True)
class Plan:
    """How one call runs, and why. `layer` is "stock" when it goes to MLX's own kernels."""

    problem: Gemm = field(repr=False)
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
        """One of "fused", "split_k", "gemv", "gemv_split_k" and "stock"."""
        if self.schedule is None:
            return "stock"
        if self.loop == "gemv":
            return "gemv_split_k" if self.parts > 1 else "gemv"
        return "split_k" if self.parts > 1 else "fused"

    @property
    def source(self) -> str | None:
        """The plan's kernels as one translation unit; None for stock."""
        from mlx_steelkit.codegen.listing import listing

        return listing(self) if self.schedule else None

    def as_stock(self, reason: str) -> "Plan":
        return replace(self, schedule=None, reason=reason)

    def __str__(self) -> str:
        return f"{self.op} {self.problem}: {self.schedule or 'stock'} ({self.reason})"
