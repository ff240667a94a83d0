"""Whether a patched module is to call the kit at all.

Decoding is often bound by the host, where even an op that goes on to run stock costs a few
microseconds. So under "auto" a call of a few rows runs the module's own code, unless first use
found that the kit saves more than that.

A short prompt would need kernels of its own, and could never repay their first use. So that waits
until the same few rows have come up many times, as they do in batched and speculative decoding.
"""

import contextlib
import functools
import time
import timeit
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_steelkit.core.quirks.tracers import is_followed
from mlx_steelkit.families.gemm.tables import FEW_ROWS
from mlx_steelkit.integrations.classes import DECLINED, LAST, Method, Patched
from mlx_steelkit.integrations.guards import Guarded
from mlx_steelkit.runtime import routing, warm
from mlx_steelkit.runtime.context import Route, current_route, explain
from mlx_steelkit.runtime.plan import Plan

_RECURRING_CALLS = 1000  # some five passes of an 8B model
# In `host_us`. An op must save the time of the kit's Python. Among ops that are _SHORT, the host
# sets the pace and time on the GPU is free, so they must save far more.
_PRICE, _SHORT, _SHORT_PRICE = 5, 60, 50
_BURST, _SECONDS_A_TRACE, _FEW_KINDS = 8, 10, 4
_MAX_KNOWN = 4096
_AUTO = Route("auto")
_ABSENT = object()

_known: dict[Hashable, bool] = {}
_declined: set[Hashable] = set()
_waiting: set[Hashable] = set()  # for their rows to recur
_calls: Counter[int] = Counter()  # by rows
_is_eager = ContextVar("steelkit_eager", default=False)
warm.forgetters += [_known.clear, _declined.clear, _waiting.clear, _calls.clear]


def is_allowed() -> bool:
    """Under "stock" a module runs its own code, unless a session is to record its plans."""
    policy, session = current_route()
    return policy != "stock" or session is not None


def is_auto() -> bool:
    return current_route() == _AUTO


def has_kernels() -> bool:
    """Whether any kit kernel could run. If not, a fused graph has nothing to gain."""
    if not is_auto():
        return is_allowed()
    return _AUTO.chip is not None and mx.default_device() == mx.gpu


def is_decoding(x: mx.array) -> bool:
    return is_auto() and _rows(x) <= FEW_ROWS


class Allowance:
    """Limits the traces of a class under "auto", since one takes as long as many tokens do.

    Code whose shapes or settings change at every step would otherwise be traced at every step.
    """

    def __init__(self) -> None:
        self._left, self._since = float(_BURST), time.monotonic()

    def permits(self, x: mx.array, is_settled: bool, kinds: int) -> bool:
        """`is_settled` if the module's last call had these shapes too, and went without a trace.

        `kinds` counts the class's traces for these shapes. Many rows help to repay a trace, unless
        there is to be one for each layer.
        """
        if not is_auto() or _is_eager.get():
            return True
        if (rows := _rows(x)) <= FEW_ROWS and _must_wait(x, rows):
            return False
        if is_settled:
            return True
        now, price = time.monotonic(), FEW_ROWS / max(rows, FEW_ROWS) if kinds < _FEW_KINDS else 1
        self._left = min(_BURST, self._left + (now - self._since) / _SECONDS_A_TRACE)
        self._since, is_permitted = now, self._left >= price
        self._left -= price * is_permitted
        return is_permitted


def _must_wait(x: mx.array, rows: int) -> bool:
    """Counts the call. Under mx.compile, this one stands for all later ones."""
    _calls[rows] += 1
    return rows > 1 and _calls[rows] < _RECURRING_CALLS and not (_is_eager.get() or is_followed(x))


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """No first use waits for its size to recur."""
    token = _is_eager.set(True)
    try:
        yield
    finally:
        _is_eager.reset(token)


def pays(
    x: mx.array, key: Hashable, call: Callable[[], mx.array], rows: int | None = None
) -> bool | None:
    """`key` is whatever sets `call`'s speed besides `x`. `call` must have no side effect.

    None is a no that may yet change.
    """
    policy, session = current_route()
    if session or policy != "auto":
        return is_allowed()
    key = (x.shape, x.dtype, key)
    known = _known.get(key)
    if known is None:
        rows = rows or _rows(x)
        if rows > FEW_ROWS:
            return True
        if len(_known) + len(_waiting) > _MAX_KNOWN:
            _known.clear()
            _waiting.clear()
        may_wait = _must_wait(x, rows)
        if may_wait and (key in _waiting or any(map(routing.awaits_first_use, explain(call)))):
            _waiting.add(key)
            return None
        call()  # checks and times its kernels
        _waiting.clear()  # other sizes may share them
        known = _known[key] = sum(map(_gain_us, explain(call))) > 0
    return known


def _gain_us(plan: Plan) -> float:
    times = routing.timings(plan)
    if not times:
        return -_PRICE * host_us()
    price = _PRICE if times["kit_us"] >= _SHORT * host_us() else _SHORT_PRICE
    return times["stock_us"] - times["kit_us"] - price * host_us()


@functools.cache
def host_us() -> float:
    """How long this machine's Python takes to add a dense layer to a graph."""
    x = mx.zeros((2, 2))
    return 1e6 * min(timeit.repeat(lambda: x @ x.T + x, repeat=20, number=20)) / 20


def has_declined(key: tuple[object, ...]) -> bool:
    """Quicker than `pays`, for a key that `decline` was given."""
    return key in _declined and current_route() == _AUTO


def decline(key: tuple[object, ...]) -> None:
    if current_route() == _AUTO:
        if len(_declined) > _MAX_KNOWN:
            _declined.clear()
        _declined.add(key)


class Replacement(NamedTuple):
    """Both take what a guard holds, and then a call's arguments."""

    run: Callable[..., mx.array | None]  # it may still decline, with None
    pays: Callable[..., bool | None] = lambda *_, **__: True


def replacing(original: type, name: str, decide: Callable[..., Replacement]) -> Method:
    """A method that runs what `decide(guard, *args, **kwargs)` gave, while that guard holds.

    Otherwise it runs the method that the module would have had. Even asking takes microseconds, so
    a module remembers the size that it last declined, and the case that last paid.
    """
    cases, own = Guarded(decide), getattr(original, name)

    def attempt(self: Any, x: mx.array, args: Any, kwargs: dict[str, Any]) -> mx.array | None:
        route = current_route()
        key: Hashable = x.shape, x.dtype
        if kwargs or len(args) > 1:
            key = (*kwargs, *map(_described, (*args, *kwargs.values())))
        last, case, _ = self._steelkit_last
        if route == _AUTO and key == last and (held := case.holds(self)):
            return case.result.run(held, *args, **kwargs)
        if not is_allowed() or not mx.issubdtype(x.dtype, mx.floating):
            return None
        case, held = cases.find(self, key, *args, **kwargs)
        if verdict := case.result.pays(held, *args, **kwargs) if case.result else False:
            if route == _AUTO:
                vars(self)[LAST] = key, case, None
            return case.result.run(held, *args, **kwargs)
        if route == _AUTO and verdict is False and _rows(x) <= FEW_ROWS:
            vars(self)[DECLINED] = x.size
        return None

    def method(self: Any, x: Any = _ABSENT, /, *args: Any, **kwargs: Any) -> Any:
        if type(x) is mx.array and x.size == self._steelkit_declined and current_route() == _AUTO:
            if getattr(original, name) is own:  # super() and *args would take as long as the rest
                return own(self, x, *args, **kwargs) if args or kwargs else own(self, x)
            return getattr(super(Patched, self), name)(x, *args, **kwargs)
        args = args if x is _ABSENT else (x, *args)
        x = args[0] if args else next(iter(kwargs.values()), None)
        if type(x) is mx.array and (result := attempt(self, x, args, kwargs)) is not None:
            return result
        return getattr(super(Patched, self), name)(*args, **kwargs)

    return method


def _described(x: Any) -> object:
    return (x.shape, x.dtype) if type(x) is mx.array else type(x)


def _rows(x: mx.array) -> int:
    return x.size // max((1, *x.shape[-1:]))
