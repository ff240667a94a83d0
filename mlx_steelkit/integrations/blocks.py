"""Modules that run as fused graphs: whole blocks if their code allows, or else their parts."""

import functools
import inspect
import types
from collections.abc import Hashable, Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_steelkit.core.quirks.lifetimes import uncollected
from mlx_steelkit.core.quirks.tracers import in_transform
from mlx_steelkit.fuser.rules.products import Call
from mlx_steelkit.integrations import cost_rule, effects, survey
from mlx_steelkit.integrations.classes import (
    DECLINED,
    LAST,
    Change,
    Method,
    Patched,
    original_class,
)
from mlx_steelkit.integrations.guards import Guard, Guarded, Unfamiliar
from mlx_steelkit.integrations.layers import kind_of
from mlx_steelkit.integrations.stages import Program, Restart
from mlx_steelkit.runtime.calls import is_watched
from mlx_steelkit.runtime.context import current_route

NOTHING = "it has nothing to fuse"
UNTRIED = "fused at its first call, if its code allows"
_OWN = object()  # in place of a result: the module's own code is to run


def _decide(guard: Guard, varying: tuple[Any, ...], is_transformed: bool, learns: bool) -> Program:
    with uncollected():  # its many small objects would start collections that free nothing
        recording = effects.record(guard, varying, is_transformed, learns)
        program = Program(recording, len(guard.held))
    names = {node.name for node in program.nodes if isinstance(node.function, Call)}
    if not ("Attention" in names if learns else names - {"Product"}):
        raise Unfamiliar(NOTHING)
    return program


@functools.lru_cache(maxsize=256)
def _cases(cls: type) -> Guarded[Program]:
    return Guarded(_decide)


def _key(module: nn.Module, args: Any, kwargs: Any) -> tuple[Hashable, tuple[Any, ...]]:
    """What tells cases apart quickly, and which arguments are masks as long as a cache."""
    given = {**dict(enumerate(args)), **kwargs}
    varying: tuple[Any, ...] = ()
    if any(map(effects.is_cache, given.values())):
        code = getattr(original_class(module).__call__, "__code__", None)
        names = dict(enumerate(code.co_varnames[1 : code.co_argcount])) if code else {}
        # A wrong guess costs only the fusion, since the tape refuses to read such a length.
        varying = tuple(
            key
            for key, x in given.items()
            if isinstance(x, mx.array) and x.ndim and "mask" in str(names.get(key, key))
        )
    described = (
        (key, x.shape[: -1 if key in varying else None]) if isinstance(x, mx.array) else type(x)
        for key, x in given.items()
    )
    return tuple(described), varying


def _fusing(original: type, fallback: Method | None, attends: bool) -> Method:
    """In training, a module is fused only for the sake of attention that it writes out."""
    cases, allowance = _cases(original), cost_rule.Allowance()

    def attempt(self: Any, x: mx.array, args: Any, kwargs: Any) -> Any:
        route, root, is_transformed = current_route(), (self, args, kwargs), in_transform()
        is_replayed = not (route.session or is_transformed or is_watched())
        policy, case = self._steelkit_last
        if is_replayed and policy == route.policy and (held := case.holds(root)):
            return case.result(held, policy)

        learns = is_transformed and bool(vars(self).get("_training"))
        if not cost_rule.has_kernels() or (learns and not attends):
            return _OWN
        key, varying = _key(self, args, kwargs)
        key = key, is_transformed, learns
        if not (found := cases.known(root, key)):
            if not allowance.permits(x):
                return _OWN
            found = cases.find(root, key, varying, is_transformed, learns)
        case, held = found
        if not case.result:
            if cost_rule.is_decoding(x):
                vars(self)[DECLINED] = x.size
            return _OWN
        if is_replayed:
            vars(self)[LAST] = route.policy, case
        return case.result(held, route.policy if is_replayed else None)

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else next(iter(kwargs.values()), None)
        if type(x) is mx.array and not (x.size == self._steelkit_declined and cost_rule.is_auto()):
            try:
                if (result := attempt(self, x, args, kwargs)) is not _OWN:
                    return result
            except Restart as restart:
                old, new = restart.cache, restart.stand_in
                args = tuple([new if each is old else each for each in args])
                kwargs = {name: new if each is old else each for name, each in kwargs.items()}
        if fallback:
            return fallback(self, *args, **kwargs)
        return super(Patched, self).__call__(*args, **kwargs)  # type: ignore[misc]

    return method


def change_for(module: nn.Module, under: Change | None) -> tuple[Change | None, str]:
    """On top of the change that its own code would run with. The text is what a trial gave.

    With a reason why the trial failed, or "". A real call is recorded with its own arguments.
    """
    original = original_class(module)
    if not _is_candidate(module):
        return under, ""
    text, reason = UNTRIED, ""
    for args in _likely_arguments(module):
        key, varying = _key(module, args, {})
        case, _ = _cases(original).find((module, args, {}), (key, False, False), varying, 0, 0)
        if case.result:
            text, reason = _described(module, case.result), ""
            break
        if not reason and not case.reason.startswith("its code raises ValueError"):
            text, reason = "", case.reason
    methods = dict(under.methods if under else {})
    methods["__call__"] = _fusing(original, methods.get("__call__"), survey.attends(module))
    is_fused = text not in ("", UNTRIED)
    return Change(under.text if under and not is_fused else text, methods, is_fused), reason


def _is_candidate(module: nn.Module) -> bool:
    """A model's list of blocks stays Python, so that one trace can serve them all."""
    if kind_of(module)[0] or type(inspect.getattr_static(module, "__call__", None)) is not (
        types.FunctionType
    ):
        return False
    inside = survey.places(module)[1:]
    layers = [place for place in inside if _is_layer(place.module)]
    for place in layers:
        *path, _ = place.path.split(".")
        listed = (i for i, name in enumerate(path) if name.isdigit())
        if any(not _is_layer(module_at(module, path[: i + 1])) for i in listed):
            return False
    return len(layers) > 1 or survey.attends(module)


def module_at(module: Any, path: list[str]) -> Any:
    for name in path:
        module = module[int(name)] if isinstance(module, list) else dict.get(module, name)
    return module


def _is_layer(module: Any) -> bool:
    is_adapter = isinstance(module, nn.Module) and "lora_a" in module
    return is_adapter or kind_of(module)[0] not in ("", "head")


def _likely_arguments(module: nn.Module) -> Iterator[tuple[Any, ...]]:
    """They serve the report alone, so they may go by names."""
    parameters = list(inspect.signature(original_class(module).__call__).parameters.values())[1:]
    needed = [x.name for x in parameters if x.default is x.empty and x.kind < x.VAR_POSITIONAL]
    shapes = {}
    for place in survey.places(module):
        weight, scales = (dict.get(place.module, name) for name in ("weight", "scales"))
        if _is_layer(place.module) and isinstance(weight, mx.array) and weight.ndim:
            is_coded = weight.dtype == mx.uint32 and isinstance(scales, mx.array)
            width = weight.shape[-1] * 32 // (place.module.bits if is_coded else 32)
            dtype = scales.dtype if is_coded else weight.dtype
            shapes[width] = dtype if mx.issubdtype(dtype, mx.floating) else mx.bfloat16
    for width, dtype in shapes.items():
        x, indices = mx.zeros((1, 3, width), dtype), mx.zeros((1, 3, 1), mx.uint32)
        yield tuple(
            None if "mask" in name or "cache" in name else indices if name == "indices" else x
            for name in needed or ["x"]
        )


def _described(module: nn.Module, program: Program) -> str:
    calls = [Call.of(node) for node in program.nodes if isinstance(node.function, Call)]
    options = {name for call in calls for name, x in call.keywords.items() if x is not None}
    if program.attends_apart or any(node.name == "Attention" for node in program.nodes):
        text = "latent attention" if "qk_extra" in options else "attention"
        text += " with a softcap" * ("softcap" in options)
        return text if survey.attends(module) else f"a fused block, with {text}"
    kind = "experts" if "indices" in options else "MLP"
    if "activation" in options:
        return f"{kind}, as gated_linear"
    return f"{kind}, as linear with an epilogue" if "epilogue" in options else "fused layers"
