"""The problem that an op poses: a product, how its tiles are wired, and what follows it."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, NamedTuple

from mlx_steelkit.core.operands import ITEM_BYTES, Operand, Shape, ceil_div, power_of_two_from
from mlx_steelkit.core.quantized import Format
from mlx_steelkit.tracer.program import Program

# How an array lies over the result. A table is flat, and is read at computed indices.
Spread = Literal["scalar", "column", "row", "full", "expert", "table"]

# The roles of each side's B and addend. Its other arrays have roles such as "up_scales".
SIDES = (("b", "c"), ("up", "up_bias"))
PARTS = ("scales", "biases", "global", "left", "right")


def resized_batch(batch: Shape, count: int) -> Shape:
    """`count` matrices along the outermost axis that is longer than 1, which keeps the kernel."""
    outermost = next((axis for axis, size in enumerate(batch) if size > 1), None)
    return tuple(count if axis == outermost else 1 for axis in range(len(batch)))


class LowRank(NamedTuple):
    """The update `left @ right`, with the dtype of each."""

    rank: int
    left: str
    right: str


class Norm(NamedTuple):
    """An RMS norm of each row of A. Its weight has the role "norm"."""

    eps: float
    weighted: bool = True


@dataclass(frozen=True)
class Masking:
    """The dtype of each block mask that is given."""

    block: int
    out: str | None = None
    lhs: str | None = None
    rhs: str | None = None

    @property
    def scales(self) -> bool:
        return bool({self.out, self.lhs, self.rhs} - {None, "bool"})


@dataclass(frozen=True)
class Gathering:
    """The dtype of each index array that is given, and the batch that it picks from."""

    lhs: str | None = None
    rhs: str | None = None
    a_batch: Shape = ()
    b_batch: Shape = ()
    sorted: bool = False  # then only `rhs` is given, the batch has one axis, and m is 1

    @property
    def experts(self) -> int:
        return math.prod(self.b_batch)


@dataclass(frozen=True)
class Segmenting:
    dtype: str


@dataclass(frozen=True)
class Gemm:
    """program(alpha * A B + beta * C, inputs), for a result of (*batch, m, n)."""

    split_axis: ClassVar[str] = "K"

    op: str
    m: int
    n: int
    k: int
    dtype: str
    batch: Shape = ()
    shared_b: bool = True  # a dense product's B has no batch axes
    weight: bool = False  # B is stored (n, k), and both operands are expected row-major
    addend: Spread | None = None
    alpha: float = 1.0  # these two go with an addend
    beta: float = 1.0
    wiring: Masking | Gathering | Segmenting | None = None
    gated: bool = False  # the program also takes A B' + C'
    up_addend: Spread | None = None
    program: Program | None = None
    inputs: tuple[tuple[Spread, int], ...] = ()  # the program's; the number is a table's length
    out_dtype: str | None = None  # where it is not `dtype`, or the sums must stay float32
    format: Format | None = None  # B's groups run along its last stored axis
    global_scales: tuple[bool, bool] = (False, False)  # for each side
    low_ranks: tuple[LowRank | None, LowRank | None] = (None, None)
    reduces: bool = False  # one matrix's rows become their log-sum-exps and their targets' values
    norm: Norm | None = None  # of A, before the product

    @property
    def sides(self) -> tuple[tuple[str, str], ...]:
        return SIDES[: 1 + self.gated]

    @property
    def scaled(self) -> bool:
        return (self.alpha, self.beta) != (1.0, 1.0)

    @property
    def input_roles(self) -> list[str]:
        return [f"x{i}" for i in range(len(self.inputs))]

    @property
    def is_plain(self) -> bool:
        """Whether it is no more than `mx.matmul` or `mx.addmm`."""
        extras = self.wiring, self.program, self.out_dtype, self.format, self.norm, self.reduces
        return not (any(extras) or any(self.low_ranks))

    @property
    def result_dtype(self) -> str:
        return self.out_dtype or self.dtype

    @property
    def matrices(self) -> int:
        return math.prod(self.batch)

    @property
    def outputs(self) -> int:
        return self.matrices * self.m * self.n

    @property
    def half(self) -> bool:
        return ITEM_BYTES[self.dtype] == 2

    @property
    def stacks(self) -> bool:
        """Whether the batch reads as one tall A, given strides that allow it."""
        return self.shared_b and self.wiring is None

    @property
    def sorting(self) -> Gathering | None:
        return self.wiring if isinstance(self.wiring, Gathering) and self.wiring.sorted else None

    @property
    def rows(self) -> int:
        """That share one B, on average."""
        if self.sorting:
            return ceil_div(self.matrices, self.sorting.experts)
        return self.m * self.matrices if self.stacks else self.m

    @property
    def products(self) -> int:
        """Of `rows` rows each."""
        return self.sorting.experts if self.sorting else 1 if self.stacks else self.matrices

    @property
    def depth(self) -> int:
        """The K of one product, on average."""
        return ceil_div(self.k, self.matrices) if isinstance(self.wiring, Segmenting) else self.k

    @property
    def flops(self) -> int:
        """If no mask hides anything, and segments divide K among them."""
        return 2 * len(self.sides) * self.outputs * self.depth

    @property
    def touched(self) -> "Gemm":
        if not isinstance(self.wiring, Gathering) or self.wiring.experts <= max(2, self.matrices):
            return self
        b_batch = resized_batch(self.wiring.b_batch, max(2, self.matrices))
        return replace(self, wiring=replace(self.wiring, b_batch=b_batch))

    @property
    def batches(self) -> list[Shape]:
        """The result's, and those that a gather picks from."""
        if isinstance(self.wiring, Gathering):
            return [self.batch, self.wiring.a_batch, self.wiring.b_batch]
        return [self.batch]

    @property
    def batch_axes(self) -> int:
        """The most that any operand has, or 0 if each is a single matrix."""
        batches = self.batches
        return max(map(len, batches)) if any(math.prod(each) > 1 for each in batches) else 0

    @property
    def wiring_name(self) -> str | None:
        if isinstance(self.wiring, Gathering):
            return "sorted_gather" if self.wiring.sorted else "gather"
        if isinstance(self.wiring, Masking):
            return "masked"
        return "segmented" if self.wiring else None

    def kernel_name(self, loop: str, parts: int) -> str:
        dense = "split_k" if parts > 1 else "fused"
        if loop == "gemv":
            dense = "gemv_split_k" if parts > 1 else "gemv"
        return "gated_" * self.gated + (self.wiring_name or dense) + "_loss" * self.reduces

    @property
    def is_empty(self) -> bool:
        return self.outputs == 0 or self.k == 0

    @property
    def size_class(self) -> str:
        """Each size to within a factor of two."""
        sizes = map(power_of_two_from, (self.products, self.rows, self.n, self.k))
        # Rows that are not multiples of 128 bytes straddle cache lines, and below 16 and again
        # below 4 they take other loaders.
        unit = math.gcd(self.n, self.k, 64)
        parts = (
            self.dtype,
            "weight" if self.weight else "any",
            "x".join(map(str, sizes)),
            None if unit == 64 else "by8" if unit >= 8 else "even" if unit > 1 else "odd",
            "gated" if self.gated else None,
            "loss" if self.reduces else None,
            "norm" if self.norm else None,
            self.wiring_name,
            str(self.format or ""),
        )
        return "-".join(filter(None, parts))

    @property
    def shape_class(self) -> str:
        sizes = min(self.products, 2), min(self.rows, 64), min(self.n, 512), min(self.k, 512)
        return "x".join(map(str, [*map(power_of_two_from, sizes), math.gcd(self.n, self.k, 64)]))

    def row_tiles(self, bm: int) -> int:
        """For sorted indices, an upper bound: the capacity of the tile table."""
        if self.sorting:
            return self.matrices // bm + min(self.sorting.experts + 2, self.matrices)
        return self.products * ceil_div(self.rows, bm)

    def tiles(self, tile: tuple[int, ...]) -> int:
        return self.row_tiles(tile[0]) * ceil_div(self.n, tile[1])

    def operands(self) -> dict[str, Operand]:
        b = (self.n, self.k) if self.weight else (self.k, self.n)
        a_batch, b_batch = self.batch, () if self.stacks else self.batch
        wired: dict[str, Operand] = {}
        match self.wiring:
            case Masking(block, out, lhs, rhs):
                m, n, k = (ceil_div(size, block) for size in (self.m, self.n, self.k))
                masks = {"mask_out": (out, m, n), "mask_lhs": (lhs, m, k), "mask_rhs": (rhs, k, n)}
                for role, (dtype, *grid) in masks.items():
                    wired |= {role: Operand((*self.batch, *grid), dtype)} if dtype else {}
            case Gathering(lhs, rhs, own_a, own_b):
                a_batch, b_batch = own_a if lhs else a_batch, own_b if rhs else b_batch
                for role, dtype in (("lhs", lhs), ("rhs", rhs)):
                    wired |= {role: Operand(self.batch, dtype)} if dtype else {}
            case Segmenting(dtype):
                a_batch = b_batch = ()
                wired["segments"] = Operand((*self.batch, 2), dtype)

        found = {"a": Operand((*a_batch, self.m, self.k), self.dtype)}
        stored = Operand(b_batch + b, self.dtype)
        if self.format:
            stored = Operand((*b_batch, b[0], b[1] * self.format.bits // 32), "uint32")
        found |= {role: stored for role, _ in self.sides} | wired
        for role, spread in (("c", self.addend), ("up_bias", self.up_addend)):
            found |= {role: Operand(self.shape_of(spread), self.dtype)} if spread else {}
        for side, (role, _) in enumerate(self.sides):
            parts = self._parts_of_side(side, b_batch + b)
            found |= {f"{role}_{part}": operand for part, operand in parts.items()}
        found |= {"targets": Operand((self.m,), "int32")} if self.reduces else {}
        if self.norm and self.norm.weighted:
            found["norm"] = Operand((self.k,), self.dtype)
        for i, (spread, length) in enumerate(self.inputs):
            assert self.program is not None
            found[f"x{i}"] = Operand(self.shape_of(spread, length), self.program.inputs[i].dtype)
        return found

    def results(self) -> dict[str, Operand]:
        cols = 2 if self.reduces else self.n
        return {"result": Operand((*self.batch, self.m, cols), self.result_dtype)}

    def _parts_of_side(self, side: int, b: Shape) -> dict[str, Operand]:
        """`b` is the shape that B stands for."""
        found = {}
        if self.format:
            groups = (*b[:-1], b[-1] // self.format.group)
            found["scales"] = Operand(groups, self.dtype if self.format.is_affine else "uint8")
            found |= {"biases": found["scales"]} if self.format.is_affine else {}
        picked = isinstance(self.wiring, Gathering) and self.wiring.rhs
        experts = (math.prod(b[:-2]),) if picked else ()
        if self.global_scales[side]:
            found["global"] = Operand(experts or (1,), "float32")
        if update := self.low_ranks[side]:
            found["left"] = Operand((*self.batch, self.m, update.rank), update.left)
            found["right"] = Operand((*experts, update.rank, self.n), update.right)
        return found

    def shape_of(self, spread: Spread, length: int = 0) -> Shape:
        if spread == "expert":
            assert isinstance(self.wiring, Gathering)
            return self.wiring.experts, self.n
        if spread in ("row", "full"):
            return *self.batch, self.m, 1 if spread == "row" else self.n
        return ({"scalar": 1, "column": self.n, "table": length}[spread],)

    def without_sizes(self) -> "Gemm":
        """What a kernel's source depends on."""
        wiring = self.wiring
        if isinstance(wiring, Gathering):
            wiring = replace(wiring, a_batch=(), b_batch=())
        inputs = tuple((spread, 0) for spread, _ in self.inputs)
        form = replace(self, alpha=0.5, beta=2.0) if self.scaled else self
        return replace(
            form, op="", m=0, n=0, k=0, batch=(), shared_b=True, wiring=wiring, inputs=inputs
        )

    @property
    def extras(self) -> list[str]:
        has = {
            "untransposed": self.format and not self.weight,
            "norm": self.norm,
            "lora": any(self.low_ranks),
            "traced": self.program and not self.gated,
        }
        return [name for name, present in has.items() if present]

    @property
    def label(self) -> str:
        return ", ".join([f"{self.op} {self}", *self.extras])

    @property
    def slug(self) -> str:
        parts = "_".join([self.op, *self.extras]), self.dtype, str(self.format or "")
        return "-".join(filter(None, parts))

    def __str__(self) -> str:
        batch = f"{self.matrices} x " if self.matrices != 1 else ""
        return f"{batch}{self.m}x{self.n}x{self.k} {self.dtype} {self.format or ''}".rstrip()
