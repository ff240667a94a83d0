"""A router's choice: the indices of each row's highest scores, and their weights."""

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
    """The scores are (tokens, experts). The options are those of rowwise/top_k.h."""

    op = "top_k"

    capacity: int  # the most experts: a multiple of 32
    k: int
    softmax_first: bool
    descending: bool
    weights: Literal["AsTheyAre", "Normalized", "Softmax"]

    @property
    def roles(self) -> tuple[str, ...]:
        return ("scores",)

    def results(self, *operands: Operand) -> dict[str, Operand]:
        (tokens, _), dtype = operands[0]
        shape = tokens, self.k
        return {"indices": Operand(shape, "uint32"), "weights": Operand(shape, dtype)}

    def small(self, *dtypes: str) -> list[Operand]:
        return [Operand((3, max(self.k, self.capacity - 3)), dtypes[0])]

    def declare(self, draft: Draft[Any]) -> None:
        sizes = f"{type_name(draft.inputs['scores'])}, {self.capacity}, {self.k}"
        flags = f"{self.softmax_first}, {self.descending}".lower()
        draft.alias(Loop=f"TopK<{sizes}, {flags}, Weights::{self.weights}>")
        draft.body += [
            f"const config::Loop router = {{{strided('scores')}, scores_shape[1]}};",
            f"router.run(indices, weights, {GROUP}.x, worker.lane);",
        ]

    def grid(self, *operands: Operand) -> tuple[int, int]:
        return operands[0].shape[0], 1

    def stock(self, *arrays: mx.array) -> list[mx.array]:
        scores = self._compared(*arrays)
        kth = self.k - 1 if self.descending else -self.k
        return self._chosen(scores, mx.argpartition(-scores if self.descending else scores, kth))

    def reference(self, *arrays: mx.array) -> list[mx.array]:
        scores = self._compared(*arrays)
        return self._chosen(scores, mx.argsort(-scores if self.descending else scores))

    def differentiable(self, kernel: Function) -> Function:
        """Derivatives follow the kernel's own choice, since a near tie could go either way."""
        # Custom functions hand a lone argument to their rules in another form, so it goes twice.
        choose = with_rules_of(lambda x, _: self.reference(x), lambda x, _: kernel(x))
        weigh = with_rules_of(
            lambda x, indices, _: self._weights(self._compared(x), mx.stop_gradient(indices)),
            lambda _x, _indices, weights: weights,
        )

        def function(x: mx.array) -> list[mx.array]:
            indices, weights = choose(*[mx.stop_gradient(x)] * 2)
            return [indices, weigh(x, indices, weights)]

        return function

    def _compared(self, x: mx.array) -> mx.array:
        return mx.softmax(x, -1, precise=True) if self.softmax_first else x

    def _chosen(self, scores: mx.array, order: mx.array) -> list[mx.array]:
        indices = mx.stop_gradient(order[:, : self.k] if self.descending else order[:, -self.k :])
        return [indices, self._weights(scores, indices)]

    def _weights(self, scores: mx.array, indices: mx.array) -> mx.array:
        found = mx.take_along_axis(scores, indices, -1)
        if self.weights == "Normalized":
            return found / found.sum(-1, keepdims=True)
        return mx.softmax(found, -1, precise=True) if self.weights == "Softmax" else found
