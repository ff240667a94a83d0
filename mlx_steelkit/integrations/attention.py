"""Modules that call one of three attention functions by a global name.

They keep their own code, which runs with a live view of its globals. The view gives the kit's
version of a function while the name means the library's own, and anything else as it is.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_steelkit.core.quantized import Quantized
from mlx_steelkit.families.attention.ops import Cache, scaled_dot_product_attention
from mlx_steelkit.integrations import masks
from mlx_steelkit.integrations.bytecode import summary
from mlx_steelkit.integrations.classes import Change, Method, Patched, original_class
from mlx_steelkit.integrations.cost_rule import decline, has_declined, has_kernels, is_allowed, pays
from mlx_steelkit.integrations.guards import Guard, Guarded, Unfamiliar
from mlx_steelkit.integrations.library import is_own, is_unmodified, require_unmodified

ATTEND, _MASK = "scaled_dot_product_attention", "create_attention_mask"
# Past this, reading a batch's keys takes far longer than the kit's Python does. First use, which
# times a small problem, would underrate what skipping its padding saves.
_LONG_BATCH_BYTES = 2**25
# Python reads these from a function's globals without asking the view.
_DUNDERS = ("__builtins__", "__file__", "__name__", "__package__", "__spec__")


def change_for(module: nn.Module) -> Change | None:
    original, methods, texts, reasons = original_class(module), {}, set(), []
    for name, method, used in _candidates(original):
        try:
            texts |= {_text(method, each) for each in used}
        except Unfamiliar as why:
            reasons += [why] * (used != {_MASK})
            continue
        methods[name] = _rebound(original, name, method, used)
    if reasons and "attention" not in texts:
        raise reasons[0]
    return Change(" and ".join(sorted(texts)), methods) if methods else None


def _candidates(cls: type) -> list[tuple[str, Any, set[str]]]:
    """Its methods that name one of the functions, each with the globals that lead there."""
    members = {name: x for base in reversed(cls.__mro__) for name, x in vars(base).items()}
    found = []
    for name, method in members.items():
        if type(method) is types.FunctionType and name != "__init__":
            code = summary(method.__code__)
            used = {ATTEND, _MASK} & {*code.globals} & method.__globals__.keys()
            if {"mx", "fast", ATTEND} <= code.names and method.__globals__.get("mx") is mx:
                used.add("mx")
            if used:
                found.append((name, method, used))
    return found


def _text(method: types.FunctionType, name: str) -> str:
    if summary(method.__code__).needs_real_globals:
        raise Unfamiliar("its code assigns a global, or looks one up by its name")
    value = getattr(mx.fast, ATTEND) if name == "mx" else method.__globals__[name]
    guard = Guard(value)
    require_unmodified(guard, guard.root, _MASK if name == _MASK else ATTEND)
    if not _replacement(_MASK if name == _MASK else ATTEND, guard):
        raise Unfamiliar(f"its {name} is not the one that the kit knows")
    return "attention masks" if name == _MASK else "attention"


def _replacement(name: str, guard: Guard) -> Callable[..., Any] | None:
    """Knows a function by its own code. What that reaches is vetted only if the kit is to run."""
    own = guard.fix(guard.root)
    if is_python := type(own) is types.FunctionType:
        guard.fix(guard.read("{}.__code__", own))
    if not is_own(own, name):
        return None
    if not is_python:
        return functools.partial(_drop_in, own)
    if not is_helper(own):
        return None
    return functools.partial(attend if name == ATTEND else masks.create_attention_mask, own)


def is_helper(function: Any) -> bool:
    """Whether a function of the libraries' is from the module that has mlx-lm's helpers."""
    return getattr(function, "__globals__", {}).get("__name__") == "mlx_lm.models.base"


def _swapping(name: str) -> Callable[[Any], Any]:
    replacements = Guarded(functools.partial(_replacement, name))
    return lambda function: replacements(function) or function


class _ModuleView:
    """A module as it is now, but for one of its attributes."""

    def __init__(self, module: Any, name: str, swap: Callable[[Any], Any]) -> None:
        object.__setattr__(self, "parts", (module, name, swap))

    def __getattribute__(self, name: str) -> Any:
        module, swapped, swap = object.__getattribute__(self, "parts")
        return swap(getattr(module, name)) if name == swapped else getattr(module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(object.__getattribute__(self, "parts")[0], name, value)


def _viewing(module: Any, name: str, swap: Callable[[Any], Any]) -> Callable[[Any], Any]:
    view = _ModuleView(module, name, swap)
    return lambda value: view if value is module else value


_SWAPS = {ATTEND: _swapping(ATTEND), _MASK: _swapping(_MASK)}
_SWAPS["mx"] = _viewing(mx, "fast", _viewing(mx.fast, ATTEND, _swapping(ATTEND)))


def _rebound(original: type, name: str, method: types.FunctionType, used: set[str]) -> Method:
    scope, swaps = method.__globals__, {each: _SWAPS[each] for each in used}

    class View(dict[str, Any]):
        def __missing__(self, name: str) -> Any:
            return swaps[name](scope[name]) if name in swaps else scope[name]

    view = View({each: scope[each] for each in _DUNDERS if each in scope})
    code, defaults, named = method.__code__, method.__defaults__, method.__kwdefaults__
    copy = types.FunctionType(code, view, None, defaults, method.__closure__)
    copy.__kwdefaults__ = named

    @functools.wraps(method)
    def rebound(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (
            getattr(original, name) is method
            and method.__code__ is code
            and method.__defaults__ is defaults
            and method.__kwdefaults__ is named
        ):
            return copy(self, *args, **kwargs)
        return getattr(super(Patched, self), name)(*args, **kwargs)

    return rebound


def _drop_in(own: Callable[..., mx.array], q: Any, k: Any, v: Any, **options: Any) -> mx.array:
    def kit() -> mx.array:
        return scaled_dot_product_attention(q, k, v, **options)

    is_usual = _are_usual(q, k, v, options.get("scale"))
    if is_usual and pays(q, _speed_key(k, options.get("mask")), kit, q.shape[2]):
        return kit()
    return own(q, k, v, **options)


def _are_usual(q: Any, k: Any, v: Any, scale: Any) -> bool:
    """MLX converts some other arguments, and is the one to say what is wrong with the rest."""
    are_arrays = type(q) is type(k) is type(v) is mx.array
    return are_arrays and q.ndim == k.ndim == 4 and isinstance(scale, float | int)


def attend(
    helper: Callable[..., mx.array],
    queries: mx.array,
    keys: Any,
    values: Any,
    cache: Any,
    scale: float,
    mask: Any,
    sinks: mx.array | None = None,
) -> mx.array:
    """In place of `helper`, which is mlx-lm's own."""
    if hasattr(cache, "bits"):  # where the helper stores the scores, and refuses sinks
        is_wanted = is_allowed() or sinks is not None
        if is_wanted and _are_coded(queries, keys, values, scale, mask) and is_unmodified(helper):
            result = over_cache(queries, keys, values, cache, mask, scale=scale, sinks=sinks)
            if sinks is None:
                queries *= scale  # as the helper does to its caller's array; it stays lazy
            return result
    elif _are_usual(queries, keys, values, scale) and not has_declined(
        sizes := (queries.size, (keys.size - 1).bit_length(), type(mask))
    ):
        kit = functools.partial(
            over_cache, queries, keys, values, cache, mask, scale=scale, sinks=sinks
        )
        is_long = isinstance(mask, masks.Padded) and keys.nbytes >= _LONG_BATCH_BYTES
        verdict = (is_long and has_kernels()) or pays(
            queries, _speed_key(keys, mask), kit, queries.shape[2]
        )
        if verdict is False:
            decline(sizes)
        elif verdict and is_unmodified(helper):
            return kit()
    return helper(queries, keys, values, cache, scale, mask, sinks)


def _are_coded(q: mx.array, k: Any, v: Any, scale: Any, mask: Any) -> bool:
    if not all(isinstance(x, tuple | list) and len(x) == 3 for x in (k, v)):
        return False
    is_usual = _are_usual(q, k[0], v[0], scale) and masks.is_usual(mask, q.dtype)
    return is_usual and q.shape[0] == k[0].shape[0]


def _speed_key(keys: mx.array, mask: Any) -> tuple[Any, ...]:
    _, heads, length, _ = keys.shape
    return heads, (length - 1).bit_length(), type(mask)


def _stored(x: Any, cache: Any) -> Cache:
    return (
        x if isinstance(x, mx.array) else Quantized(x[0], x[1], x[2], cache.group_size, cache.bits)
    )


def over_cache(q: mx.array, k: Any, v: Any, cache: Any, mask: Any, **options: Any) -> mx.array:
    """The kit's op, on what a cache of mlx-lm's returned."""
    keys = (k if isinstance(k, mx.array) else k[0]).shape[2]
    options |= masks.keywords(mask, q.shape[0], q.shape[2], keys)
    return scaled_dot_product_attention(q, _stored(k, cache), _stored(v, cache), **options)
