"""The problem that an attention op poses."""

import functools
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple

from mlx_steelkit.core.operands import ITEM_BYTES, Operand, Shape, ceil_div, power_of_two_from
from mlx_steelkit.core.quantized import Format
from mlx_steelkit.tracer.program import Program

# What a launch computes: the forward pass, dQ, or dK and dV.
Goal = Literal["result", "queries", "keys"]

# The longest length, and the reach of a mask that hides nothing. As in attn/masks.h.
MAX_LENGTH = 2**29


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


@dataclass(frozen=True)
class Attention:
    """softmax(mask(softcap(scale * (Q K^T + Q' K'^T)))) V."""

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
        return replace(self, keys=self.visible_keys, mask=None)

    @property
    def blind(self) -> int:
        """The first queries, which stand too far before the first key to see it."""
        return max(0, self.queries - self.keys - self.reach[1])

    @property
    def is_empty(self) -> bool:
        return 0 in (self.batch, self.heads, self.queries, self.keys, self.value_dim)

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
        return "attention" + "_decode" * (loop == "decode") + "_split" * (parts > 1)

    def padded(self) -> "Attention":
        """With the dims that kernels take."""
        dims = (max(self.dim, 1), self.value_dim, self.extra_dim)
        dim, value_dim, extra_dim = (8 * ceil_div(each, 8) for each in dims)
        if (dim, value_dim, extra_dim) == (self.dim, self.value_dim, self.extra_dim):
            return self
        return replace(self, dim=dim, value_dim=value_dim, extra_dim=extra_dim)

    def tiles(self, bm: int, grouped: bool = False) -> int:
        """Before keys are split."""
        if self.goal == "keys":
            return self.batch * self.kv_heads * ceil_div(self.keys, bm)
        packed = self.group if grouped else 1
        return self.batch * self.heads // packed * ceil_div(self.queries * packed, bm)

    def operands(self) -> dict[str, Operand]:
        by_query = (self.batch, self.heads, self.queries)
        by_key = (self.batch, self.kv_heads, self.keys)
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
        return found | self.flex_operands()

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
        by_query = (self.batch, self.queries, self.heads)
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
            found["lse"] = Operand((self.batch, self.heads, self.queries, 2), "float32")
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
        )

    @property
    def extras(self) -> list[str]:
        has = {name: getattr(self, name) for name in ("causal", "window", "softcap", "mask")}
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
        return f"{sizes} {self.dtype} {self.key_format or self.value_format or ''}".rstrip()
