"""The problem that an attention op poses."""

import functools
import math
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple

from mlx_steelkit.core.operands import ITEM_BYTES, Operand, Shape, ceil_div, power_of_two_from
from mlx_steelkit.core.quantized import Format
from mlx_steelkit.tracer.program import Program

# What a launch computes: the forward pass, dQ, or dK and dV.
Goal = Literal["result", "queries", "keys"]

# The longest length, and the reach of a mask that hides nothing. As in attn/masks.h.
MAX_LENGTH = 2**29
# The int32 arrays that say where a ragged batch's keys and queries are.
TABLES = ("key_ranges", "block_tables", "lengths", "query_starts")


@dataclass(frozen=True)
class Function:
    """A traced score_mod or mask_mod. For a backward pass, a score's program also gives a slope."""

    program: Program
    sizes: tuple[int, ...]  # of the program's inputs, which are flat and contiguous
    offsets: int  # to add to queries' rows: one, or one for each batch
    # Inputs that hold the function's own numbers, by position: for checks, which invent the rest.
    numbers: dict[int, Any] = field(default_factory=dict, compare=False, repr=False)

    def operands(self, role: str) -> dict[str, Operand]:
        found = {f"{role}_offset": Operand((self.offsets,), "int32")}
        for i, (size, each) in enumerate(zip(self.sizes, self.program.inputs, strict=True)):
            found[f"{role}_{i}"] = Operand((size,), each.dtype)
        return found

    def without_sizes(self) -> "Function":
        return Function(self.program, (0,) * len(self.sizes), min(self.offsets, 2))


class Blocks(NamedTuple):
    """Of a block mask, whose batch and head axes may be 1."""

    batch: int
    heads: int
    size: int


class Paging(NamedTuple):
    """Of a paged cache."""

    size: int  # the keys in a page
    pages: int
    tokens: int  # the queries of all the sequences
    has_starts: bool = False  # or else each has one


@dataclass(frozen=True)
class Attention:
    """softmax(mask(softcap(scale * (Q K^T + Q' K'^T)))) V.

    With `paging`, `queries` is the mean for a sequence, and `keys` is what a block table can hold.
    """

    split_axis: ClassVar[str] = "keys"

    op: str
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    dim: int
    value_dim: int
    dtype: str
    scale: float = 1.0
    extra_dim: int = 0  # of Q' and K'
    key_format: Format | None = None
    value_format: Format | None = None
    causal: bool = False
    window: int = 0  # none
    softcap: float = 0.0  # none
    mask: str | None = None  # an array's dtype: "bool" hides, and `dtype` is added
    sinks: bool = False
    has_lse: bool = False  # the forward pass also gives the parts of the log-sum-exp
    goal: Goal = "result"
    # Flex attention has these in place of `causal`, `window`, `softcap` and `mask`.
    score_mod: Function | None = None
    mask_mod: Function | None = None
    blocks: Blocks | None = None  # sorted by `mask_mod`
    ranged: bool = False  # each batch sees only a range of its keys
    paging: Paging | None = None

    @property
    def half(self) -> bool:
        return ITEM_BYTES[self.dtype] == 2

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def is_quantized(self) -> bool:
        return bool(self.key_format or self.value_format)

    @property
    def is_ragged(self) -> bool:
        """Whether only the device knows the sequences' lengths."""
        return self.ranged or self.paging is not None

    @property
    def is_uneven(self) -> bool:
        """Whether one sequence might have most of the work, however many tiles there are."""
        return self.is_ragged and self.batch > 1 and self.tokens * self.heads < 2**24

    @property
    def by_token(self) -> tuple[int, int]:
        """The batches and queries of Q."""
        return (1, self.paging.tokens) if self.paging else (self.batch, self.queries)

    @property
    def tokens(self) -> int:
        return math.prod(self.by_token)

    @property
    def reach(self) -> tuple[int, int]:
        """How far behind and ahead of its own position a query sees."""
        behind = min(self.window - 1, MAX_LENGTH) if self.window else MAX_LENGTH
        return behind, 0 if self.causal else behind

    @property
    def visible_keys(self) -> int:
        """That some query may see."""
        return min(self.keys, self.queries + self.reach[0])

    @property
    def visible_scores(self) -> int:
        """That causality and the window leave."""
        behind, ahead = self.reach

        def before(end: int) -> int:
            """The sum of clamp(i, 0, keys) over all i < end."""
            ramp = max(0, min(end, self.keys))
            return ramp * (ramp - 1) // 2 + max(0, end - self.keys) * self.keys

        def edges(shift: int) -> int:
            return before(self.keys + shift) - before(self.keys - self.queries + shift)

        return self.batch * self.heads * (edges(ahead + 1) - edges(-behind))

    @property
    def flops(self) -> int:
        """Of the forward pass's two products."""
        return 2 * self.visible_scores * (self.dim + self.extra_dim + self.value_dim)

    @property
    def touched(self) -> "Attention":
        paging = self.paging and self.paging._replace(
            pages=self.batch * ceil_div(self.visible_keys, self.paging.size)
        )
        return replace(self, keys=self.visible_keys, mask=None, paging=paging)

    @property
    def blind(self) -> int:
        """The first queries, which stand too far before the first key to see it."""
        return max(0, self.queries - self.keys - self.reach[1])

    @property
    def is_empty(self) -> bool:
        pages = self.paging.pages if self.paging else 1
        return 0 in (self.batch, self.heads, self.queries, self.keys, self.value_dim, pages)

    @property
    def size_class(self) -> str:
        """Each size to within a factor of two."""
        sizes = (self.batch * self.kv_heads, self.group, self.queries, self.keys, self.visible_keys)
        powers = "x".join(str(power_of_two_from(size)) for size in sizes)
        return powers + "-causal" * self.causal + "-window" * bool(self.window)

    @property
    def shape_class(self) -> str:
        sizes = self.group, min(self.queries, 32), self.keys // max(1, self.visible_keys)
        powers = "x".join(str(power_of_two_from(size)) for size in sizes)
        return powers + "-causal" * self.causal + "-window" * bool(self.window)

    def kernel_name(self, loop: str, parts: int) -> str:
        if self.goal != "result":
            return "attention_dq" if self.goal == "queries" else "attention_dkv"
        name = "paged_attention" if self.paging else "attention"
        return name + "_decode" * (loop == "decode") + "_split" * (parts > 1)

    def padded(self) -> "Attention":
        """With the dims that kernels take."""
        dims = (max(self.dim, 1), self.value_dim, self.extra_dim)
        dim, value_dim, extra_dim = (8 * ceil_div(each, 8) for each in dims)
        if (dim, value_dim, extra_dim) == (self.dim, self.value_dim, self.extra_dim):
            return self
        return replace(self, dim=dim, value_dim=value_dim, extra_dim=extra_dim)

    def in_pages(self, size: int, has_starts: bool = False) -> "Attention":
        """With as many queries for each sequence, and a pool that just holds all their keys."""
        most = ceil_div(self.keys, size)
        has_starts = has_starts or self.queries > 1
        paging = Paging(size, self.batch * most, self.batch * self.queries, has_starts)
        return replace(self, op="paged_attention", keys=most * size, causal=True, paging=paging)

    def tiles(self, bm: int, grouped: bool = False) -> int:
        """Before keys are split."""
        if self.goal == "keys":
            return self.batch * self.kv_heads * ceil_div(self.keys, bm)
        packed = self.group if grouped else 1
        return self.batch * self.heads // packed * ceil_div(self.queries * packed, bm)

    def operands(self) -> dict[str, Operand]:
        by_query: Shape = (self.batch, self.heads, self.queries)
        by_key = (self.batch, self.kv_heads, self.keys)
        if self.paging:
            by_query = (self.tokens, self.heads)
            by_key = (self.paging.pages, self.paging.size, self.kv_heads)
        found = {"q": Operand((*by_query, self.dim), self.dtype)}
        found |= self._stored("k", by_key, self.dim, self.key_format)
        found |= self._stored("v", by_key, self.value_dim, self.value_format)
        if self.extra_dim:
            found["q_extra"] = Operand((*by_query, self.extra_dim), self.dtype)
            found["k_extra"] = Operand((*by_key, self.extra_dim), self.dtype)
        if self.mask:
            found["mask"] = Operand((*by_query, self.keys), self.mask)
        if self.goal != "result":
            found["cotangent"] = Operand((*by_query, self.value_dim), self.dtype)
            # Contiguous, as `RowStats` in kernels/attention_backward.h.
            found["row_stats"] = Operand((*by_query, 4), "float32")
        elif self.sinks:
            found["sinks"] = Operand((self.heads,), self.dtype)
        return found | self.tables() | self.flex_operands()

    def tables(self) -> dict[str, Operand]:
        shapes: dict[str, Shape] = {"key_ranges": (self.batch, 2)} if self.ranged else {}
        if self.paging:
            shapes["block_tables"] = (self.batch, self.keys // self.paging.size)
            shapes["lengths"] = (self.batch,)
            if self.paging.has_starts:
                shapes["query_starts"] = (self.batch + 1,)
        return {role: Operand(shape, "int32") for role, shape in shapes.items()}

    @functools.cached_property
    def roles(self) -> tuple[str, ...]:
        return tuple(self.operands())

    @functools.lru_cache(maxsize=256)  # noqa: B019  (problems hold no arrays of a call's)
    def toward(self, goal: Goal, has_lse: bool) -> "Attention":
        """As `replace`, which is slow for a rule that runs at every step."""
        return replace(self, goal=goal, has_lse=has_lse)

    @property
    def functions(self) -> dict[str, Function]:
        """By the prefix of their arrays' roles."""
        found = {"score": self.score_mod, "test": self.mask_mod}
        return {role: function for role, function in found.items() if function}

    def flex_operands(self) -> dict[str, Operand]:
        found: dict[str, Operand] = {}
        for role, function in self.functions.items():
            found |= function.operands(role)
        if self.blocks:
            batch, heads, size = self.blocks
            grid = (ceil_div(self.queries, size), ceil_div(self.keys, size))
            found["blocks"] = Operand((batch, heads, *grid), "uint8")  # their kinds
        return found

    def _stored(
        self, role: str, lines: Shape, dim: int, format: Format | None
    ) -> dict[str, Operand]:
        if format is None:
            return {role: Operand((*lines, dim), self.dtype)}
        groups = Operand((*lines, dim // format.group), self.dtype if format.is_affine else "uint8")
        return {
            role: Operand((*lines, dim * format.bits // 32), "uint32"),
            f"{role}_scales": groups,
            **({f"{role}_biases": groups} if format.is_affine else {}),
        }

    def results(self) -> dict[str, Operand]:
        """As they are stored. The first three axes of each are (batch, length, head), except
        that the lse's parts are (batch, head, query)."""
        batch, queries = self.by_token
        by_query = (batch, queries, self.heads)
        by_key = (self.batch, self.keys, self.kv_heads)
        if self.goal == "queries":
            return {"dq": Operand((*by_query, self.dim), self.dtype)}
        if self.goal == "keys":
            return {
                "dk": Operand((*by_key, self.dim), self.dtype),
                "dv": Operand((*by_key, self.value_dim), self.dtype),
            }
        found = {"result": Operand((*by_query, self.value_dim), self.dtype)}
        if self.has_lse:
            found["lse"] = Operand((batch, self.heads, queries, 2), "float32")
        return found

    @functools.cached_property
    def form(self) -> "Attention":
        """What a kernel's source depends on: no sizes."""
        return replace(
            self,
            op="",
            batch=0,
            heads=0,
            kv_heads=0,
            queries=0,
            keys=0,
            # A tiny factor would be flushed to zero, and a hidden score times that is NaN.
            scale=1.0 if self.scale > 1e-30 else -1.0,
            causal=False,
            window=0,
            softcap=float(bool(self.softcap)),
            score_mod=self.score_mod and self.score_mod.without_sizes(),
            mask_mod=self.mask_mod and self.mask_mod.without_sizes(),
            blocks=self.blocks and Blocks(0, 0, self.blocks.size),
            paging=self.paging and self.paging._replace(pages=0, tokens=0),
        )

    @property
    def extras(self) -> list[str]:
        names = ("causal", "window", "softcap", "mask", "ranged")
        has = {name: getattr(self, name) for name in names} | {"paged": self.paging}
        return [
            name for name, x in (has | {"traced": self.score_mod or self.mask_mod}).items() if x
        ]

    @property
    def label(self) -> str:
        return ", ".join([f"attention {self}", *self.extras])

    @property
    def slug(self) -> str:
        dims = f"{self.dim}x{self.value_dim}"
        parts = "_".join([self.op, *self.extras]), self.dtype, dims, str(self.key_format or "")
        return "-".join(filter(None, parts))

    def __str__(self) -> str:
        dims = f"{self.dim}{f'+{self.extra_dim}' if self.extra_dim else ''}"
        dims += f"/{self.value_dim}" if self.value_dim != self.dim else ""
        batch = f"{self.batch} x " if self.batch != 1 else ""
        sizes = f"{batch}{self.heads}:{self.kv_heads} heads {self.queries}x{self.keys}x{dims}"
        sizes += f" in pages of {self.paging.size}" if self.paging else ""
        return f"{sizes} {self.dtype} {self.key_format or self.value_format or ''}".rstrip()
