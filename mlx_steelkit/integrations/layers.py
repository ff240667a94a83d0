"""mlx.nn layers whose products go through the kit. They add no state, only behaviour."""

import functools

import mlx.core as mx
import mlx.nn as nn

from mlx_steelkit.ops.layers import linear
from mlx_steelkit.ops.weights import Quantized


class Patched:
    """Marks a class that `patch` made. Its last base is the class that it replaced."""


class KitLinear(Patched, nn.Linear):
    def __call__(self, x: mx.array) -> mx.array:
        return linear(x, self["weight"], self.get("bias"))


class KitEmbedding(Patched, nn.Embedding):
    """For models whose output head is their embedding."""

    def as_linear(self, x: mx.array) -> mx.array:
        return linear(x, self["weight"])


class KitQuantizedLinear(Patched, nn.QuantizedLinear):
    def __call__(self, x: mx.array) -> mx.array:
        return linear(x, Quantized.from_module(self), self.get("bias"))


class KitQuantizedEmbedding(Patched, nn.QuantizedEmbedding):
    def as_linear(self, x: mx.array) -> mx.array:
        return linear(x, Quantized.from_module(self))


# The stock class, the method that the kit replaces, and the replacement.
REPLACEMENTS: tuple[tuple[type, str, type], ...] = (
    (nn.Linear, "__call__", KitLinear),
    (nn.Embedding, "as_linear", KitEmbedding),
    (nn.QuantizedLinear, "__call__", KitQuantizedLinear),
    (nn.QuantizedEmbedding, "as_linear", KitQuantizedEmbedding),
)


@functools.cache
def patched_class(original: type, replacement: type, method: str) -> type:
    """`replacement` itself, or a subclass of a user's subclass with the one method swapped."""
    if original is replacement.__bases__[-1]:
        return replacement
    return type(f"Kit{original.__name__}", (Patched, original), {method: vars(replacement)[method]})
