"""What every op ends in: from a call and its arrays to a plan and a function.

All but the launch happens once for each combination of shapes.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from threading import get_ident
from typing import Any, NamedTuple, cast

import mlx.core as mx

from mlx_steelkit.core.arguments import Call, Signature, signature_of
from mlx_steelkit.core.quirks.tracers import in_transform
from mlx_steelkit.runtime import warm
from mlx_steelkit.runtime.binder import Function, executor
from mlx_steelkit.runtime.context import Route, Session
from mlx_steelkit.runtime.plan import Plan
from mlx_steelkit.runtime.registry import family_of


class Prepared(NamedTuple):
    plan: Plan
    kernel: Function  # of the problem's operands
    function: Function | None  # of the caller's arrays, as `Family.wrap` gives it


Watcher = Callable[[Plan, Any], None]
_watcher: ContextVar[Watcher | None] = ContextVar("steelkit_watcher", default=None)


def prepared(
    call: Call, route: Route, arrays: Sequence[mx.array], function: Function | None = None
) -> Prepared:
    """`function` is a pure one for the call's field of that name. A warm call needs no new Call."""
    table = warm.table_for(get_ident(), call, route, function)
    found = table.get(arrays)
    if found is None:
        signature, traced = signature_of(call, arrays), in_transform()
        call = cast(Any, call)._replace(function=function) if function is not None else call
        prepare = _prepare_traced if traced else _prepare_untraced
        found = prepare(call, route, signature, traced, str(current_stream()))
        if not traced:
            table.add(arrays, found)
    if route.session:
        route.session.record(found.plan)
    return _watched(found, watcher) if (watcher := _watcher.get()) else found


@contextlib.contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Shows it each call's plan and lazy results. Unlike a session, this changes no route."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def is_watched() -> bool:
    return _watcher.get() is not None


def _watched(found: Prepared, watcher: Watcher) -> Prepared:
    def shown(function: Function, *arrays: mx.array) -> Any:
        watcher(found.plan, results := function(*arrays))
        return results

    function = found.function and functools.partial(shown, found.function)
    return Prepared(found.plan, functools.partial(shown, found.kernel), function)


def current_stream() -> mx.Stream:
    return mx.default_stream(mx.default_device())


def _prepare(call: Call, route: Route, signature: Signature, traced: bool, stream: str) -> Prepared:
    """`stream` names the current one, since MLX hashes streams by identity."""
    family, session = family_of(call), route.session or Session()
    plan = family.plan(call, signature, route, traced)
    if plan.schedule and not session.dry:
        kernel = executor(plan, session.run, session.poison)
    else:  # in a dry run stock stands in for the kernel, behind the same gradient rules
        kernel = family.stock(plan.problem, traced)
        kernel = session.around(plan, kernel) if session.around else kernel
    return Prepared(plan, kernel, family.wrap(call, signature, route, traced, plan, kernel))


# An untraced function keeps a graph with its kernels' text, and decoding makes one for each token.
_prepare_untraced = functools.lru_cache(maxsize=256)(_prepare)
_prepare_traced = functools.lru_cache(maxsize=2048)(_prepare)
forget_traced_plans = _prepare_traced.cache_clear
warm.forgetters += [_prepare_untraced.cache_clear, forget_traced_plans]
