"""A router's choice: the indices of each row's highest scores, and their weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import mlx.core as mx

from mlx_steelkit.codegen.source import Draft, type_name
from mlx_steelkit.core.derivatives import Function, with_rules_of
from mlx_steelkit.core.operands import Operand
from mlx_steelkit.families.rowwise.problem import GROUP, Form, strided

MAX_EXPERTS, MAX_CHOSEN = 1024, 32


@dataclass(frozen=True)
class TopK(Form):
    """The scores are (batch, length, experts). The options are those of rowwise/top_k.h."""

    op = "top_k"

    capacity: int  # the most experts: a multiple of 32
    k: int
    softmax_first: bool
    descending: bool
    weights: Literal["AsTheyAre", "Normalized", "Softmax"]
    has_values: bool = False  # never with `softmax_first`

    @property
    def roles(self) -> tuple[str, ...]:
        return ("scores", "values")[: 1 + self.has_values]

    def results(self, *operands: Operand) -> dict[str, Operand]:
        (*tokens, _), dtype = operands[0]
        shape = *tokens, self.k
        return {"indices": Operand(shape, "uint32"), "weights": Operand(shape, dtype)}

    def small(self, *dtypes: str) -> list[Operand]:
        return [Operand((2, 3, max(self.k, self.capacity - 3)), dtype) for dtype in dtypes]

    def declare(self, draft: Draft[Any]) -> None:
        sizes = f"{type_name(draft.inputs['scores'])}, {self.capacity}, {self.k}"
        flags = f"{self.softmax_first}, {self.descending}, {self.has_values}".lower()
        draft.alias(Loop=f"TopK<{sizes}, {flags}, Weights::{self.weights}>")
        values = strided("values") if self.has_values else "{}"
        draft.body += [
            "const config::Loop router = {",
            f"    {strided('scores')}, scores_shape[1], scores_shape[2], {values}}};",
            f"router.run(indices, weights, {GROUP}, worker.lane);",
        ]

    def grid(self, *operands: Operand) -> tuple[int, int]:
        batch, length, _ = operands[0].shape
        return length, batch

    def stock(self, *arrays: mx.array) -> list[mx.array]:
        kth = self.k - 1 if self.descending else -self.k
        return self._chosen(lambda keys: mx.argpartition(keys, kth), arrays)

    def reference(self, *arrays: mx.array) -> list[mx.array]:
        return self._chosen(mx.argsort, arrays)

    def differentiable(self, kernel: Function) -> Function:
        """Derivatives follow the kernel's own choice, since a near tie could go either way."""
        # Custom functions hand a lone argument to their rules in another form, so one is added.
        choose = with_rules_of(lambda _, *xs: self.reference(*xs), lambda _, *xs: kernel(*xs))
        weigh = with_rules_of(
            lambda x, indices, _: self._weights(self._probabilities(x), indices),
            lambda _x, _indices, weights: weights,
        )

        def function(*arrays: mx.array) -> list[mx.array]:
            indices, weights = choose(*map(mx.stop_gradient, (arrays[0], *arrays)))
            return [indices, weigh(arrays[-1], indices, weights)]

        return function

    def _probabilities(self, x: mx.array) -> mx.array:
        return mx.softmax(x, -1, precise=True) if self.softmax_first else x

    def _chosen(self, sort: Function, arrays: Sequence[mx.array]) -> list[mx.array]:
        scores = self._probabilities(arrays[0])
        indices = sort(-scores)[..., : self.k] if self.descending else sort(scores)[..., -self.k :]
        return [indices, self._weights(arrays[1] if self.has_values else scores, indices)]

    def _weights(self, values: mx.array, indices: mx.array) -> mx.array:
        found = mx.take_along_axis(values, mx.stop_gradient(indices), -1)
        if self.weights == "Normalized":
            return found / found.sum(-1, keepdims=True)
        return mx.softmax(found, -1, precise=True) if self.weights == "Softmax" else found
