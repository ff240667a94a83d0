"""The experts' results, times their weights, summed and added to a residual."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlx_steelkit.codegen.source import Draft, type_name
from mlx_steelkit.core.operands import Operand, ceil_div
from mlx_steelkit.families.rowwise.problem import GROUP, Form, strided

MAX_WIDTH = 2**15
_COLS = 128  # for each simdgroup


@dataclass(frozen=True)
class WeightedSum(Form):
    """y is (batch, length, k, width). Its weights are in its dtype or in float32."""

    op = "weighted_sum"

    k: int
    has_residual: bool

    @property
    def roles(self) -> tuple[str, ...]:
        return ("y", "weights", "residual")[: 2 + self.has_residual]

    def results(self, *operands: Operand) -> dict[str, Operand]:
        (*tokens, _, width), dtype = operands[0]
        return {"result": Operand((*tokens, width), dtype)}

    def small(self, *dtypes: str) -> list[Operand]:
        width = _COLS + 3
        shapes = (2, 3, self.k, width), (2, 3, self.k), (2, 3, width)
        return list(map(Operand, shapes, dtypes))

    def declare(self, draft: Draft[Any]) -> None:
        types = ", ".join(type_name(draft.inputs[role]) for role in ("y", "weights"))
        draft.alias(Loop=f"WeightedSum<{types}, {self.k}, {str(self.has_residual).lower()}>")
        residual = strided("residual") if self.has_residual else "{}"
        draft.body += [
            "const config::Loop sum = {",
            f"    {strided('y')}, {strided('weights')}, y_shape[1], y_shape[3], {residual}}};",
            f"sum.run(result, {GROUP}, worker.lane);",
        ]

    def grid(self, *operands: Operand) -> tuple[int, int]:
        batch, length, _, width = operands[0].shape
        return ceil_div(width, _COLS), batch * length

    def stock(self, *arrays: mx.array) -> list[mx.array]:
        y, weights, *residual = arrays
        total = (y * weights[..., None]).sum(-2).astype(y.dtype)
        return [residual[0] + total if residual else total]
