"""`mx.fast.rope` of q and of k, after an optional `mx.fast.rms_norm` and scaling of each."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlx_steelkit.codegen.source import Draft, type_name
from mlx_steelkit.core.operands import Operand, ceil_div
from mlx_steelkit.families.rowwise.problem import GROUP, Form, strided

MAX_HEAD_DIM, MAX_HEADS = 512, 1024
_SHARING = 4  # heads for each simdgroup


@dataclass(frozen=True)
class Rope(Form):
    """q and k are (batch, heads, length, head_dim). The int32 offset is () or (batch,)."""

    op = "rope"

    head_dim: int
    dims: int
    traditional: bool
    base: float | None  # None if there are `freqs`
    scale: float
    eps: float | None = None  # None if there are no norms
    mscale: float = 1.0  # multiplies the elements that turn, as in YaRN

    @property
    def roles(self) -> tuple[str, ...]:
        norms = ("q_norm", "k_norm") * (self.eps is not None)
        return ("q", "k", *norms, "offset", *("freqs",) * (self.base is None))

    def results(self, *operands: Operand) -> dict[str, Operand]:
        return {"queries": operands[0], "keys": operands[1]}

    def small(self, *dtypes: str) -> list[Operand]:
        shapes = {"q": (2, 5, 2, self.head_dim), "k": (2, 6, 2, self.head_dim)}
        others = {"offset": (2,), "freqs": (self.dims // 2,)}
        found = (shapes.get(role) or others.get(role, (self.head_dim,)) for role in self.roles)
        return list(map(Operand, found, dtypes))

    def declare(self, draft: Draft[Any]) -> None:
        flags = f"{self.traditional}, {self.eps is not None}".lower()
        element = type_name(draft.inputs["q"])
        draft.alias(Loop=f"Rope<{element}, {self.head_dim}, {self.dims}, {flags}>")
        q_norm, k_norm = ("{}" if self.eps is None else strided(f"{x}_norm") for x in "qk")
        if self.base is None:
            frequencies = f"Wavelengths{{{strided('freqs')}}}"
        else:
            frequencies = f"PowersOfBase{{{math.log2(self.base):#.9g}f}}"
        if "offset" in draft.scalars:
            offsets = f"SharedOffset{{{draft.scalar('offset')}}}"
        else:
            offsets = f"Strided<int>{strided('offset')}"
        draft.body += [
            "const config::Loop rope = {",
            f"    {{{strided('q')}, q_shape[1], queries, {q_norm}}},",
            f"    {{{strided('k')}, k_shape[1], keys, {k_norm}}},",
            f"    q_shape[2], {self.scale:#.9g}f, {self.eps or 0.0:#.9g}f, {self.mscale:#.9g}f}};",
            f"rope.run(steelkit::{frequencies}, steelkit::{offsets},",
            f"    {GROUP}, worker.lane);",
        ]

    def grid(self, *operands: Operand) -> tuple[int, int]:
        batch, _, length, _ = operands[0].shape
        return sum(ceil_div(x.shape[1], _SHARING) for x in operands[:2]), batch * length

    def stock(self, *arrays: mx.array) -> list[mx.array]:
        return self._each(self.rotated, arrays)

    def reference(self, *arrays: mx.array) -> list[mx.array]:
        return self._each(self._spelled_out, arrays)

    def _each(self, rotate: Callable[..., mx.array], arrays: Sequence[mx.array]) -> list[mx.array]:
        q, k, *rest = arrays
        if self.eps is not None:
            q, k = (mx.fast.rms_norm(x, rest.pop(0), self.eps) for x in (q, k))
        if self.mscale != 1:
            factors = mx.where(mx.arange(self.head_dim) < self.dims, self.mscale, 1)
            q, k = (x * factors.astype(x.dtype) for x in (q, k))
        return [rotate(q, *rest), rotate(k, *rest)]

    def rotated(self, x: mx.array, offset: mx.array, freqs: mx.array | None = None) -> mx.array:
        options: dict[str, Any] = {"traditional": self.traditional, "base": self.base}
        return mx.fast.rope(x, self.dims, scale=self.scale, offset=offset, freqs=freqs, **options)

    def _spelled_out(self, x: mx.array, offset: mx.array, *freqs: mx.array) -> mx.array:
        """On a GPU, MLX's op has no derivative in `freqs`, and the rules ask for all of them."""
        if not freqs:
            return self.rotated(x, offset)
        positions = offset.reshape(-1, 1, 1, 1) + mx.arange(x.shape[2])[:, None]
        angles = self.scale * positions * (1 / freqs[0])
        axis, pairs = (-1, (-1, 2)) if self.traditional else (-2, (2, -1))
        a, b = mx.moveaxis(mx.unflatten(x[..., : self.dims], -1, pairs), axis, 0)
        cos, sin = mx.cos(angles), mx.sin(angles)
        turned = mx.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2)
        return mx.concatenate([turned.astype(x.dtype), x[..., self.dims :]], -1)
