"""What a module would be fused into, from a call with likely arguments.

It serves the report alone, so it may go by names. A real call is recorded with its own arguments.
"""

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from mlx_steelkit.core.quantized import format_of
from mlx_steelkit.fuser.rules.products import Call
from mlx_steelkit.integrations import blocks, survey
from mlx_steelkit.integrations.classes import original_class
from mlx_steelkit.integrations.stages import Program

UNTRIED = "fused at its first call, if its code allows"


class Trial(NamedTuple):
    """Both are empty if no likely arguments suit the module."""

    text: str = ""
    obstacle: str = ""
    is_always: bool = True  # with a cache too


class _Cache:
    offset = 0

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        return keys, values


def trial(module: nn.Module) -> Trial:
    _, *parameters = inspect.signature(original_class(module).__call__).parameters.values()
    found = Trial()
    for args in _likely_arguments(module, parameters):
        case = blocks.case_for(module, *args)
        if case.result:
            text = _described(module, case.result)
            if _stays_fused_with_cache(module, parameters, args):
                return Trial(text)
            return Trial(f"{text}, but not with a cache", is_always=False)
        is_misfit = "code raises" in case.reason and ("ValueError" in case.reason or parameters[1:])
        found = found if found.obstacle or is_misfit else Trial(obstacle=case.reason)
    return found


def _stays_fused_with_cache(module: nn.Module, parameters: list[Any], args: list[Any]) -> bool:
    if "cache" not in (names := [x.name for x in parameters]):
        return True
    given = [_Cache() if name == "cache" else x for name, x in zip(names, args, strict=False)]
    named = {} if "cache" in names[: len(args)] else {"cache": _Cache()}
    return bool(blocks.case_for(module, *given, **named).result)


def _likely_arguments(module: nn.Module, parameters: list[Any]) -> Iterator[list[Any]]:
    needed = [x.name for x in parameters if x.default is x.empty and x.kind < x.VAR_POSITIONAL]
    layers = [x.module for x in survey.places(module) if survey.has_matrices(x.module)]
    for width, dtype in dict(filter(None, map(_input_of, layers))).items() or [(32, mx.float32)]:
        x, indices = mx.zeros((1, 40, width), dtype), mx.zeros((1, 40, 1), mx.uint32)
        yield [
            None if "mask" in name or "cache" in name else indices if name == "indices" else x
            for name in needed or ["x"]
        ]


def _input_of(layer: nn.Module) -> tuple[int, mx.Dtype] | None:
    weight, scales, settings = dict.get(layer, "weight"), dict.get(layer, "scales"), vars(layer)
    if not isinstance(weight, mx.array) or not weight.ndim:
        return None
    if not (isinstance(scales, mx.array) and {"mode", "bits", "group_size"} <= settings.keys()):
        return weight.shape[-1], weight.dtype
    group = format_of("patch", settings["mode"], settings["bits"], settings["group_size"]).group
    return scales.shape[-1] * group, mx.bfloat16 if scales.dtype == mx.uint8 else scales.dtype


def _described(module: nn.Module, program: Program) -> str:
    keywords = [Call.of(node).keywords.items() for node in program.calls]
    options = {name for items in keywords for name, x in items if x is not None}
    if program.attends_apart or any(node.name == "Attention" for node in program.calls):
        text = "latent attention" if "qk_extra" in options else "attention"
        text += " with a softcap" * ("softcap" in options)
        return text if survey.attends(module) else f"fused block, around {text}"
    kind = "experts" if "indices" in options else "MLP"
    if "activation" in options:
        return f"{kind}, as gated_linear"
    return f"{kind}, as linear with an epilogue" if "epilogue" in options else "fused layers"
