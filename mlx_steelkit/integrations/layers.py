"""Layers that are one product: linears, tied heads, experts' linears, shards and LoRA."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx.nn.layers import distributed

from mlx_steelkit.core.quantized import Quantized, format_of
from mlx_steelkit.families.gemm.epilogue import run
from mlx_steelkit.families.gemm.ops.layers import LoRA, Weight, gated_call, linear, linear_call
from mlx_steelkit.families.gemm.product import Epilogue
from mlx_steelkit.integrations import lookups
from mlx_steelkit.integrations.bytecode import summary
from mlx_steelkit.integrations.classes import Change, original_class
from mlx_steelkit.integrations.cost_rule import Replacement, pays, replacing
from mlx_steelkit.integrations.guards import Guard, Held, Read, Unfamiliar
from mlx_steelkit.integrations.library import stock_class

_SWITCH = "mlx_lm.models.switch_layers"
# For each of a call's roles: which of its layers has the array, and under what name.
_ROLES = {"b": (0, "weight"), "c": (0, "bias"), "up": (1, "weight"), "up_bias": (1, "bias")} | {
    f"{side}_{part}": (layer, name)
    for layer, side in enumerate(("b", "up"))
    for part, name in (("scales", "scales"), ("biases", "biases"), ("global", "global_scale"))
}


def kind_of(layer: object) -> tuple[str, Any]:
    """What a layer of its class computes, and the library's class that says so. Or ("", None)."""
    kinds = {
        "linear": (nn.Linear, nn.QuantizedLinear),
        "head": (nn.Embedding, nn.QuantizedEmbedding),
        "scattering": (nn.AllToShardedLinear, nn.QuantizedAllToShardedLinear),
        "gathering": (nn.ShardedToAllLinear, nn.QuantizedShardedToAllLinear),
        "experts": [stock_class(_SWITCH, x) for x in ("SwitchLinear", "QuantizedSwitchLinear")],
        "lora": (stock_class("mlx_lm.tuner.lora", "LoRALinear"),),
    }
    found = ((kind, x) for kind, classes in kinds.items() for x in classes if isinstance(layer, x))
    return next(found, ("", None))


class Projection(NamedTuple):
    """A layer that is known to be one product. Its parts are found in what its guard holds."""

    kind: str
    places: dict[str, int]  # of its arrays, and of any adapter or group
    coding: tuple[Any, ...]  # group_size, bits and mode, if it is quantized
    arrays: dict[str, int]  # the places of the product's own

    def get(self, held: Held, name: str) -> Any:
        return held[self.places[name]] if name in self.places else None

    def weight(self, held: Held) -> Weight:
        if not self.coding:
            return self.get(held, "weight")
        parts = [self.get(held, name) for name in ("weight", "scales", "biases")]
        return Quantized._make((*parts, *self.coding, self.get(held, "global_scale")))

    def received(self, held: Held, x: mx.array) -> mx.array:
        is_shared = self.kind == "scattering"
        return distributed.sum_gradients(self.get(held, "group"))(x) if is_shared else x

    def lora(self, held: Held, x: mx.array) -> LoRA | None:
        if self.kind != "lora":
            return None
        dropout, a, b, scale = (self.get(held, name) for name in _ADAPTER)
        x_a = dropout(x) @ a
        # Scaled in float16, it could overflow where the update does not.
        return scale * (x_a.astype(mx.float32) if x_a.dtype == mx.float16 else x_a), b

    def result(self, guard: Guard, x: mx.array) -> mx.array:
        """A lazy array with the shape and dtype of what the layer gives for `x`."""
        dtype = x.dtype
        for name, place in self.arrays.items():
            array = guard.held_read(place)
            guard.test("{}.dtype == {}", array, array.value.dtype)
            is_code = self.coding and (name == "weight" or array.value.dtype == mx.uint8)
            if not is_code and name != "global_scale":
                dtype = mx.result_type(dtype, array.value.dtype)
        weight = guard.held_read(self.places["weight"])
        guard.test("{}.shape == {}", weight, weight.value.shape)
        return mx.zeros((*x.shape[:-1], weight.value.shape[-2]), dtype)


_ADAPTER = ("dropout", "lora_a", "lora_b", "scale")


def projection_of(guard: Guard, layer: Read, method: str = "__call__") -> Projection:
    """Guards all that the layer's method reads. Raises Unfamiliar."""
    cls = guard.kind(layer)
    kind, stock = kind_of(layer.value)
    if not kind or (kind == "head") != (method == "as_linear"):
        raise Unfamiliar(f"{cls.__name__} is no linear layer that the kit knows")
    code = lookups.require_stock_method(guard, layer, stock, method).__code__
    if kind == "lora":
        return _adapted(guard, layer)

    # Only the library's own code says which entries count: a subclass may add any.
    names = summary(code).names
    is_quantized = "group_size" in names
    for each in ("__getitem__", "__contains__", *["get"] * is_quantized):
        lookups.require_builtin(guard, layer, each)
    items = ["weight", *["scales", "biases"] * is_quantized, *["bias"] * (kind != "head")]
    reads = {x: guard.read(f"{{}}[{x!r}]", layer) for x in items if _has(guard, layer, x)}
    reads |= {
        x: lookups.attribute(guard, layer, x) for x in ("weight", "global_scale") if x in names
    }
    arrays = {
        name: guard.hold(_array(guard, read, name))
        for name, read in reads.items()
        if name not in ("biases", "global_scale") or not guard.test("{} is None", read)
    }
    if "weight" not in arrays or ("scales" in arrays) != is_quantized:
        raise Unfamiliar("it lacks a parameter")
    if not guard.test(f"{{}}.ndim == {2 + (kind == 'experts')}", reads["weight"]) or (
        "bias" in reads
        and not guard.test("{}.shape == {}.shape[:-1]", reads["bias"], reads["weight"])
    ):
        raise Unfamiliar("its parameters have unusual shapes")

    places = dict(arrays)
    if "group" in names:
        places["group"] = guard.hold(lookups.attribute(guard, layer, "group"))
    return Projection(kind, places, _coding(guard, layer) if is_quantized else (), arrays)


def _has(guard: Guard, layer: Read, name: str) -> bool:
    return guard.test(f"{name!r} in {{}}", layer)


def _array(guard: Guard, read: Read, name: str) -> Read:
    if guard.kind(read) is not mx.array:
        raise Unfamiliar(f"its {name} is not an array")
    return read


def _coding(guard: Guard, layer: Read) -> tuple[Any, ...]:
    names = ("group_size", "bits", "mode")
    group_size, bits, mode = (guard.fix(lookups.attribute(guard, layer, x)) for x in names)
    try:
        found = format_of("patch", mode, bits, group_size)
    except ValueError:
        raise Unfamiliar("the kit does not know its format") from None
    return found.group, found.bits, found.mode


def _adapted(guard: Guard, layer: Read) -> Projection:
    base = projection_of(guard, lookups.attribute(guard, layer, "linear"))
    reads = dropout, a, b, scale = [lookups.attribute(guard, layer, name) for name in _ADAPTER]
    # The dropout does run, but before the base layer and not after it.
    lookups.require_stock_method(guard, dropout, nn.Dropout, "__call__")
    factors = _array(guard, a, "lora_a"), _array(guard, b, "lora_b")
    weight = guard.held_read(base.places["weight"])
    is_usual = guard.test("{}.ndim == 2 and {}.shape[1:] == {}.shape[:1]", *factors, weight)
    is_usual &= guard.test("{}.dtype != {}", weight, mx.complex64)
    if base.kind != "linear" or guard.kind(scale) not in (int, float) or not is_usual:
        raise Unfamiliar("it is no usual adapter on a linear layer")
    places = dict(zip(_ADAPTER, map(guard.hold, reads), strict=True))
    return base._replace(kind="lora", places=base.places | places)


def product_of(
    guard: Guard,
    layers: Sequence[Projection],
    function: Epilogue | None = None,
    indices: mx.array | None = None,
) -> Callable[..., mx.array]:
    """`linear` of one layer or `gated_linear` of two, with their arguments already worked out.

    The result takes what the guard holds, `x`, and any unsorted indices. It applies no adapter.
    """
    held = guard.held
    sides = [(each.weight(held), each.get(held, "bias"), None) for each in layers]
    if len(sides) == 1:
        call, _ = linear_call(*sides[0], indices, False)
    else:
        call, _ = gated_call(sides[0], sides[1], indices, False)
    roles = [_ROLES.get(role) for role in call.roles[1:]]
    places = [role and layers[role[0]].places[role[1]] for role in roles]

    def product(held: Held, x: mx.array, indices: Any = None) -> mx.array:
        arrays = [held[place] if place else indices for place in places]
        return run(call, [x, *arrays], function, (), None)

    return product


def change_for(module: nn.Module) -> Change | None:
    if isinstance(module, nn.QQLinear):
        raise Unfamiliar("the kit has no kernel for quantized activations")
    kind, stock = kind_of(module)
    if not kind:
        return None
    name = "as_linear" if kind == "head" else "__call__"
    guard = Guard(module)
    projection_of(guard, guard.root, name)
    method = replacing(original_class(module), name, functools.partial(_decide, name))
    return Change(f"{stock.__name__}.{name}", {name: method})


def _decide(name: str, guard: Guard, /, *args: Any, **kwargs: Any) -> Replacement:
    layer = projection_of(guard, guard.root, name)
    if layer.kind == "experts":
        return _experts(layer)
    if layer.kind == "lora":  # asking whether it pays would run its dropout again
        return Replacement(functools.partial(_with_adapter, layer))
    weight = layer.places["weight"]
    product = _sharded(layer) if "group" in layer.places else product_of(guard, [layer])
    return Replacement(
        product,
        lambda held, x: pays(x, held[weight].shape, lambda: product(held, x)),
    )


def _sharded(layer: Projection) -> Callable[..., mx.array]:
    def product(held: Held, x: mx.array) -> mx.array:
        w, bias = layer.weight(held), layer.get(held, "bias")
        if layer.kind == "scattering":
            return linear(layer.received(held, x), w, bias)
        y = mx.distributed.all_sum(linear(x, w), group=layer.get(held, "group"))
        return y if bias is None else y + bias

    return product


def _experts(layer: Projection) -> Replacement:
    def product(held: Held, x: mx.array, indices: Any, sorted_indices: bool = False) -> mx.array:
        w, bias = layer.weight(held), layer.get(held, "bias")
        return linear(x, w, bias, indices=indices, sorted_indices=sorted_indices)

    def is_worth(
        held: Held, x: mx.array, indices: Any, sorted_indices: bool = False
    ) -> bool | None:
        if type(indices) is not mx.array or x.ndim < 3:
            return False
        key = layer.get(held, "weight").shape, indices.shape
        return pays(x, key, lambda: product(held, x, indices, sorted_indices))

    return Replacement(product, is_worth)


def _with_adapter(layer: Projection, held: Held, x: mx.array) -> mx.array:
    return linear(x, layer.weight(held), layer.get(held, "bias"), lora=layer.lora(held, x))
