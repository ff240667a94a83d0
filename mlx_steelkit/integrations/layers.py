"""Layers that are one product: linears, tied heads, experts' linears, shards and LoRA."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx.nn.layers.distributed import sum_gradients

from mlx_steelkit.integrations import shortcuts
from mlx_steelkit.integrations.classes import (
    Change,
    Method,
    Unfamiliar,
    original_class,
    require_inherited,
    stock_class,
)
from mlx_steelkit.integrations.hedging import Attempt, Shortener, is_allowed, pays, unless_declined
from mlx_steelkit.ops.fused import Epilogue
from mlx_steelkit.ops.layers import LoRA, Weight, linear, linear_call
from mlx_steelkit.ops.weights import Quantized

_LINEAR = (nn.Linear, nn.QuantizedLinear)
_SCATTERING = (nn.AllToShardedLinear, nn.QuantizedAllToShardedLinear)
_GATHERING = (nn.ShardedToAllLinear, nn.QuantizedShardedToAllLinear)


def _expert_classes() -> tuple[type, ...]:
    names = ("SwitchLinear", "QuantizedSwitchLinear")
    return tuple(stock_class("mlx_lm.models.switch_layers", name) for name in names)


def _lora_class() -> Any:
    return stock_class("mlx_lm.tuner.lora", "LoRALinear")


def weight_of(layer: Any) -> Weight:
    return Quantized.from_module(layer) if "scales" in layer else layer["weight"]


def kind_of(layer: object) -> str | None:
    """What it is known to compute."""
    return _kind_of(original_class(layer))


@functools.lru_cache(maxsize=256)
def _kind_of(original: type) -> str | None:
    kinds = {
        "linear": _LINEAR,
        "scattering": _SCATTERING,
        "gathering": _GATHERING,
        "experts": _expert_classes(),
        "lora": (_lora_class(),),
    }
    for kind, classes in kinds.items():
        if any(issubclass(original, x) and original.__call__ is x.__call__ for x in classes):
            return kind
    return None


class Projection(NamedTuple):
    """A layer's product, which its parent may fuse."""

    base: Any
    adapter: Any = None
    group: mx.distributed.Group | None = None  # that shares out the outputs

    @staticmethod
    def of(layer: Any) -> "Projection | None":
        kind = kind_of(layer)
        if kind == "lora":
            is_plain = kind_of(layer["linear"]) == "linear"
            return Projection(layer["linear"], layer) if is_plain else None
        if kind == "scattering":
            return Projection(layer, group=layer.group)
        return Projection(layer) if kind == "linear" else None

    @property
    def format(self) -> tuple[object, ...]:
        """Projections that agree in this can share a kernel."""
        base = self.base
        coding = (base.mode, base.bits, base.group_size) if "scales" in base else ()
        return (base["weight"].shape, self.group, *coding)

    def received(self, x: mx.array) -> mx.array:
        return x if self.group is None else sum_gradients(self.group)(x)

    def lora(self, x: mx.array) -> LoRA | None:
        if (adapter := self.adapter) is None:
            return None
        return adapter.scale * (adapter.dropout(x) @ adapter["lora_a"]), adapter["lora_b"]


def change_for(module: nn.Module) -> Change | None:
    if isinstance(module, nn.QQLinear):
        raise Unfamiliar("the kit has no kernel for quantized activations")
    rules: tuple[tuple[tuple[type, ...], str, Any], ...] = (
        (_LINEAR, "__call__", _linear),
        ((nn.Embedding, nn.QuantizedEmbedding), "as_linear", _linear),
        (_SCATTERING, "__call__", _scattering),
        (_GATHERING, "__call__", _gathering),
        (_expert_classes(), "__call__", _experts),
        ((_lora_class(),), "__call__", _adapted),
    )
    for classes, name, replace in rules:
        for stock in classes:
            if isinstance(module, stock):
                require_inherited(module, stock, name)
                return Change(f"{stock.__name__}.{name}", {name: replace(getattr(stock, name))})
    return None


def _hedged(kit: Method, shorten: Shortener | None = None) -> Method:
    """Makes the replacement for a layer's own method, which runs when the kit does not pay."""

    def attempt(layer: Any, x: mx.array) -> mx.array | None:
        return kit(layer, x) if pays(x, layer["weight"].shape, lambda: kit(layer, x)) else None

    return functools.partial(unless_declined, attempt=attempt, shorten=shorten)


def shortcut_of(
    layer: Any, indices: mx.array | None = None, function: Epilogue | None = None
) -> Callable[..., mx.array]:
    call, _ = linear_call(weight_of(layer), layer.get("bias"), None, indices, False)
    return shortcuts.product(call, function)


def _shortened(layer: Any) -> Attempt:
    is_unchanged, product = shortcuts.unchanged(layer), shortcut_of(layer)
    return lambda layer, x: product(x, (layer,)) if is_unchanged(layer) else None


@functools.partial(_hedged, shorten=_shortened)
def _linear(layer: Any, x: mx.array) -> mx.array:
    return linear(x, weight_of(layer), layer.get("bias"))


@_hedged
def _scattering(layer: Any, x: mx.array) -> mx.array:
    return linear(sum_gradients(layer.group)(x), weight_of(layer), layer.get("bias"))


@_hedged
def _gathering(layer: Any, x: mx.array) -> mx.array:
    y = mx.distributed.all_sum(linear(x, weight_of(layer)), group=layer.group)
    return y + layer["bias"] if "bias" in layer else y


def _experts(own: Method) -> Method:
    def attempt(
        self: Any, x: mx.array, indices: mx.array, sorted_indices: bool = False
    ) -> mx.array | None:
        def kit() -> mx.array:
            routing: dict[str, Any] = {"indices": indices, "sorted_indices": sorted_indices}
            return linear(x, weight_of(self), self.get("bias"), **routing)

        return kit() if pays(x, (self["weight"].shape, indices.shape), kit) else None

    return unless_declined(own, attempt)


def _adapted(own: Method) -> Method:
    def method(self: Any, x: mx.array) -> mx.array:
        if (found := Projection.of(self)) is None or not is_allowed():
            return own(self, x)
        return linear(x, weight_of(found.base), found.base.get("bias"), lora=found.lora(x))

    return method
