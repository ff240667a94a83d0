"""Whether a patched module is to call the kit at all.

Decoding is often bound by the host, where even an op that goes on to run stock costs a few
microseconds. So under "auto" a call of a few rows runs the module's own code, unless first use
found that the kit saves more than that.
"""

from collections.abc import Callable, Hashable
from typing import Any

import mlx.core as mx

from mlx_steelkit.integrations.classes import DECLINED, Method
from mlx_steelkit.runtime import routing
from mlx_steelkit.runtime.context import Route, current_route, explain

FEW_ROWS = 32
_HOST_US = 4.0  # that an op's Python takes, beyond the call that was timed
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
        known = _known[key] = sum(map(routing.saving_us, plans)) > _HOST_US * len(plans)
    return known


def unless_declined(own: Method, attempt: Callable[..., mx.array | None]) -> Method:
    """`attempt` gives the kit's result, or None to have the module's own method run.

    Even asking takes a microsecond, so a module remembers the last few rows that it declined.
    """
    name = own.__code__.co_varnames[1]

    def method(self: Any, x: Any = None, /, *args: Any, **kwargs: Any) -> mx.array:
        if x is None and name in kwargs:
            x = kwargs.pop(name)
        if not isinstance(x, mx.array):
            return own(self, x, *args, **kwargs)
        call = x.shape, x.dtype, current_route()
        if call != self._steelkit_declined:
            if (result := attempt(self, x, *args, **kwargs)) is not None:
                return result
            if call[2] == _AUTO and _rows(x) <= FEW_ROWS:
                vars(self)[DECLINED] = call
        return own(self, x, *args, **kwargs)

    return method


def _rows(x: mx.array) -> int:
    return x.size // max((1, *x.shape[-1:]))
