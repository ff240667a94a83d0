"""Whether a patched module is to call the kit at all.

Decoding is often bound by the host, where even an op that goes on to run stock costs a few
microseconds. So under "auto" a call of a few rows runs the module's own code, unless first use
found that the kit saves more than that.
"""

import inspect
from collections.abc import Callable, Hashable
from typing import Any

import mlx.core as mx

from mlx_steelkit.dispatch.plan import Plan
from mlx_steelkit.integrations.classes import DECLINED, LAST, Method
from mlx_steelkit.runtime import routing
from mlx_steelkit.runtime.context import Route, current_route, explain

Attempt = Callable[..., mx.array | None]
# From a module, and a call's arguments after `x`.
Shortener = Callable[..., Attempt | None]

FEW_ROWS = 32
# What an op must save. Among ops this short the host sets the pace, and time on the GPU is free.
_SHORT_US = 100.0
_PRICE_US, _SHORT_PRICE_US = 8.0, 80.0
_MAX_KNOWN = 4096
_AUTO = Route("auto")

_known: dict[Hashable, bool] = {}
_declined: set[Hashable] = set()
routing.forgetters += [_known.clear, _declined.clear]


def is_allowed() -> bool:
    """Under "stock" a module runs its own code, unless a session is to record its plans."""
    policy, session = current_route()
    return policy != "stock" or session is not None


def pays(x: mx.array, key: Hashable, call: Callable[[], mx.array], rows: int | None = None) -> bool:
    """`key` is whatever sets `call`'s speed besides `x`. `call` must have no side effect."""
    policy, session = current_route()
    if session or policy != "auto":
        return is_allowed()
    key = (x.shape, x.dtype, key)
    known = _known.get(key)
    if known is None:
        if (rows or _rows(x)) > FEW_ROWS:
            return True
        call()  # checks and times its kernels
        plans = explain(call)
        if len(_known) > _MAX_KNOWN:
            _known.clear()
        known = _known[key] = sum(map(_gain_us, plans)) > 0
    return known


def _gain_us(plan: Plan) -> float:
    times = routing.timings(plan)
    if not times:
        return -_PRICE_US
    price = _PRICE_US if times["kit_us"] >= _SHORT_US else _SHORT_PRICE_US
    return times["stock_us"] - times["kit_us"] - price


def has_declined(key: tuple[object, ...]) -> bool:
    """Quicker than `pays`, for a key that `decline` was given."""
    return key in _declined and current_route() == _AUTO


def decline(key: tuple[object, ...]) -> None:
    if current_route() == _AUTO:
        if len(_declined) > _MAX_KNOWN:
            _declined.clear()
        _declined.add(key)


def unless_declined(own: Method, attempt: Attempt, shorten: Shortener | None = None) -> Method:
    """`attempt` gives the kit's result, or None to have the module's own method run.

    Even asking takes microseconds. So a module remembers the size that it last declined, and for
    its last kit call the short cut that `shorten` made, which gives None once it no longer applies.
    """
    name = own.__code__.co_varnames[1]

    def method(self: Any, x: Any = None, /, *args: Any, **kwargs: Any) -> mx.array:
        if x is None and name in kwargs:
            x = kwargs.pop(name)
        if not isinstance(x, mx.array) or (
            x.size == self._steelkit_declined and current_route() == _AUTO
        ):
            return own(self, x, *args, **kwargs)
        call = x.shape, x.dtype, current_route()
        last, again = self._steelkit_last
        if call == last and (result := again(self, x, *args, **kwargs)) is not None:
            return result
        if (result := attempt(self, x, *args, **kwargs)) is None:
            if call[2] == _AUTO and _rows(x) <= FEW_ROWS:
                vars(self)[DECLINED] = x.size
            return own(self, x, *args, **kwargs)
        if shorten and call[2] == _AUTO and (again := shorten(self, *args, **kwargs)):
            vars(self)[LAST] = call, again
        return result

    def of_one(self: Any, x: Any) -> mx.array:
        """Passing `*args` on would take as long as all the rest."""
        if getattr(x, "size", None) == self._steelkit_declined and current_route() == _AUTO:
            return own(self, x)
        return method(self, x)

    return of_one if list(inspect.signature(own).parameters)[1:] == ["x"] else method


def _rows(x: mx.array) -> int:
    return x.size // max((1, *x.shape[-1:]))
