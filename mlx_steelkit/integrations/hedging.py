"""Whether a patched module is to call the kit at all.

Decoding is often bound by the host, where even an op that goes on to run stock costs a few
microseconds. So under "auto" a call of a few rows runs the module's own code, unless first use
found that the kit saves more than that.
"""

from collections.abc import Callable, Hashable
from typing import Any

import mlx.core as mx

from mlx_steelkit.dispatch.plan import Plan
from mlx_steelkit.integrations.classes import LAST, Method
from mlx_steelkit.runtime import routing
from mlx_steelkit.runtime.context import Route, current_route, explain

Attempt = Callable[..., mx.array | None]
# From a module, and a call's arguments after `x`.
Shortener = Callable[..., Attempt | None]

FEW_ROWS = 32
# What an op must save, if it joins several of stock's launches and if it does not. Where the host
# sets the pace, only the first kind wins its Python back.
_FUSED_US, _UNFUSED_US = 8.0, 30.0
_MAX_KNOWN = 4096
_AUTO = Route("auto")

_known: dict[Hashable, bool] = {}
routing.forgetters.append(_known.clear)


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
        known = _known[key] = sum(routing.saving_us(each) - _price(each) for each in plans) > 0
    return known


def _price(plan: Plan) -> float:
    return _FUSED_US if getattr(plan.problem, "program", None) else _UNFUSED_US


def unless_declined(own: Method, attempt: Attempt, shorten: Shortener | None = None) -> Method:
    """`attempt` gives the kit's result, or None to have the module's own method run.

    Even asking takes microseconds, so a module remembers how it served its last call: by its own
    method, or by the short cut that `shorten` made, which gives None once it no longer applies.
    """
    name = own.__code__.co_varnames[1]

    def method(self: Any, x: Any = None, /, *args: Any, **kwargs: Any) -> mx.array:
        if x is None and name in kwargs:
            x = kwargs.pop(name)
        if not isinstance(x, mx.array):
            return own(self, x, *args, **kwargs)
        call = x.shape, x.dtype, current_route()
        last, again = self._steelkit_last
        if call == last and (result := again(self, x, *args, **kwargs)) is not None:
            return result
        if (result := attempt(self, x, *args, **kwargs)) is None:
            if call[2] == _AUTO and _rows(x) <= FEW_ROWS:
                vars(self)[LAST] = call, own
            return own(self, x, *args, **kwargs)
        if shorten and call[2] == _AUTO and (again := shorten(self, *args, **kwargs)):
            vars(self)[LAST] = call, again
        return result

    return method


def _rows(x: mx.array) -> int:
    return x.size // max((1, *x.shape[-1:]))
