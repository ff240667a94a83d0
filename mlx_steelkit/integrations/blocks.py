"""Modules that run as fused graphs: whole blocks if their code allows, or else their parts."""

import functools
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_steelkit.core.quirks.lifetimes import uncollected
from mlx_steelkit.core.quirks.tracers import in_transform
from mlx_steelkit.integrations import cost_rule, effects, survey
from mlx_steelkit.integrations.classes import (
    DECLINED,
    LAST,
    Change,
    Method,
    Patched,
    original_class,
)
from mlx_steelkit.integrations.guards import Case, Guard, Guarded, Unfamiliar
from mlx_steelkit.integrations.stages import Program, Restart
from mlx_steelkit.runtime.calls import is_watched
from mlx_steelkit.runtime.context import current_route

NOTHING = "it has nothing to fuse"
_OWN = object()  # in place of a result: the module's own code is to run
_MOST_KINDS = 128  # with mixed quantization, each layer may be a kind of its own


def change_for(module: nn.Module, under: Change | None) -> Change:
    """`under` is the change with which the module's own code runs, if there is one."""
    methods = dict(under.methods if under else {})
    methods["__call__"] = _fusing(module, methods.get("__call__"))
    return Change(f"fused, or {under.text if under else 'as it is'}", methods)


def case_for(module: nn.Module, *args: Any, **kwargs: Any) -> Case:
    """What a call would run as, outside any transform."""
    key, varying = _key(module, args, kwargs, False, False)
    return _cases(original_class(module)).find((module, args, kwargs), key, *varying)[0]


def _decide(guard: Guard, varying: tuple[Any, ...], is_transformed: bool, learns: bool) -> Program:
    with uncollected():  # its many small objects would start collections that free nothing
        recording = effects.record(guard, varying, is_transformed, learns)
        program = Program(recording, len(guard.held))
    names = {node.name for node in program.calls}
    if not ("Attention" in names if learns else names - {"Product"}):
        raise Unfamiliar(NOTHING)
    return program


@functools.lru_cache(maxsize=256)
def _cases(cls: type) -> Guarded[Program]:
    return Guarded(_decide, _MOST_KINDS)


def _key(module: nn.Module, args: Any, kwargs: Any, *mode: bool) -> tuple[Any, Any]:
    """What tells cases apart quickly, and the other arguments of `_decide`."""
    given = {**dict(enumerate(args)), **kwargs}
    code = getattr(original_class(module).__call__, "__code__", None)
    names = dict(enumerate(code.co_varnames[1 : code.co_argcount])) if code else {}

    def named(word: str) -> dict[Any, Any]:
        return {key: x for key, x in given.items() if word in str(names.get(key, key))}

    # A wrong guess costs only the fusion, since a tape refuses to read such a length.
    varying = tuple(key for key, x in named("shared_kv").items() if effects.is_keys_and_values(x))
    if varying or any(map(effects.is_cache, given.values())):
        varying += tuple(k for k, x in named("mask").items() if isinstance(x, mx.array) and x.ndim)
    described = (
        (key, x.shape[: -1 if key in varying else None]) if isinstance(x, mx.array) else type(x)
        for key, x in given.items()
    )
    return (*described, *mode), (varying, *mode)


def _beyond_its_code(module: nn.Module) -> list[str]:
    """The attributes of caches with which only its graph is right, whatever that costs."""
    if not survey.attends_by_hand(module):
        return []
    # Such code cannot read codes. If it applies masks itself, it may misapply a padded batch's.
    return ["bits", "left_padding"] if survey.masks_scores(module) else ["bits"]


def _fusing(like: nn.Module, fallback: Method | None) -> Method:
    """An epilogue's gradient repeats its product. So training fuses only a module's attention."""
    cases, allowance = _cases(original_class(like)), cost_rule.Allowance()
    attends, marks = survey.attends(like), _beyond_its_code(like)

    def attempt(self: Any, x: mx.array, args: Any, kwargs: Any) -> Any:
        route, root, is_transformed = current_route(), (self, args, kwargs), in_transform()
        # Sessions and transforms have to see each of the kit's calls.
        policy = None if route.session or is_transformed or is_watched() else route.policy
        last_key, case, last_policy = self._steelkit_last
        if policy and policy == last_policy and (held := case.holds(root)):
            return case.result(held, policy)

        learns = is_transformed and bool(vars(self).get("_training"))
        caches = filter(effects.is_cache, (*args, *kwargs.values())) if marks else ()
        is_needed = any(hasattr(cache, mark) for cache in caches for mark in marks)
        vars(self).pop(DECLINED, None)  # each prompt gives decoding another try
        if not (is_needed or cost_rule.has_kernels()) or (learns and not attends):
            return _OWN
        key, others = _key(self, args, kwargs, is_transformed, learns)
        if not (found := cases.known(root, key)):
            if key != last_key:
                vars(self)[LAST] = _, case, _ = key, None, None
            is_settled = key == last_key and case is None
            if not (is_needed or allowance.permits(x, is_settled, cases.count(key))):
                return _OWN
            if case:  # a setting has changed, and every call would check all its past values
                cases.trim(key)
            found = cases.find(root, key, *others)
        case, held = found
        vars(self)[LAST] = key, case, case.result and policy
        if not (case.result or marks) and policy and cost_rule.is_decoding(x):
            vars(self)[DECLINED] = x.size
        return case.result(held, policy) if case.result else _OWN

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else next(iter(kwargs.values()), None)
        if type(x) is mx.array and not (x.size == self._steelkit_declined and cost_rule.is_auto()):
            try:
                if (result := attempt(self, x, args, kwargs)) is not _OWN:
                    return result
            except Restart as restart:
                old, new = restart.args
                args = tuple([new if each is old else each for each in args])
                kwargs = {name: new if each is old else each for name, each in kwargs.items()}
        if fallback:
            return fallback(self, *args, **kwargs)
        return super(Patched, self).__call__(*args, **kwargs)

    return method
