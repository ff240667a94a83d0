"""A patched module's product, with its arguments already worked out.

A short cut reads its layers' arrays afresh on every call, and holds none of them. It gives None
once a module's class, attributes or names have changed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_steelkit.integrations.classes import DECLINED, LAST, LEARNT, own_attributes
from mlx_steelkit.ops.call import Call
from mlx_steelkit.ops.fused import Epilogue, run

# Which layer holds each of a call's arrays, and under what name.
_PLACES = {"b": (0, "weight"), "c": (0, "bias"), "up": (1, "weight"), "up_bias": (1, "bias")} | {
    f"{side}_{part}": (layer, name)
    for layer, side in enumerate(("b", "up"))
    for part, name in (("scales", "scales"), ("biases", "biases"), ("global", "global_scale"))
}


def product(call: Call, function: Epilogue | None = None) -> Callable[..., mx.array]:
    """Takes `x`, the layers, and any indices."""
    places = [_PLACES.get(role) for role in call.roles[1:]]

    def again(x: mx.array, layers: Sequence[Any], indices: mx.array | None = None) -> mx.array:
        arrays = [layers[at[0]][at[1]] if at else indices for at in places]
        return run(call, [x, *arrays], function, (), None)  # type: ignore[list-item]

    return again


def unchanged(module: Any) -> Callable[[Any], bool]:
    """Tells whether the module is as it is now, but for its arrays and its children."""
    kind, names, attributes = type(module), tuple(module), own_attributes(module).items()

    def test(module: Any) -> bool:
        if type(module) is not kind or tuple(module) != names:
            return False
        found = vars(module)
        count = len(found) - (LEARNT in found) - (DECLINED in found) - (LAST in found)
        return count == len(attributes) and attributes <= found.items()

    return test


def family_unchanged(module: Any, but: str = "") -> Callable[[Any], bool] | None:
    """The same for its children too, `but` one. None if it holds more than such a test can see."""
    children = {name: x for name, x in module.items() if name != but}
    for child in children.values():
        if not isinstance(child, nn.Module) or any(type(x) is not mx.array for x in child.values()):
            return None
    own, tests = unchanged(module), [(name, unchanged(x)) for name, x in children.items()]

    def test(module: Any) -> bool:
        if not own(module):
            return False
        for name, each in tests:  # noqa: SIM110  (a generator takes longer)
            if not each(module[name]):
                return False
        return True

    return test
