"""`mx.compile`, made safe for functions that come and go."""

import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import mlx.core as mx

from mlx_steelkit.core.quirks.lifetimes import freed_later

Result = TypeVar("Result")

_serials = itertools.count()


def compiled(function: Callable[..., Result]) -> Callable[..., Result]:
    """Replays the graph that `function` built, unless an argument is being traced."""

    # MLX knows a compiled function by its address, and forgets a freed one in only one thread.
    # Without a constant of its own, the next one at that address could replay an old graph.
    def traced(_: int, *arrays: mx.array) -> Result:
        if (erasers := own_erasers()) is not None and not vars(erasers):
            erasers.here = _eraser(itself())
        return function(*arrays)

    replay = functools.partial(mx.compile(traced), next(_serials))
    handle = freed_later(replay)  # first, as a partial with attributes would cost another call
    vars(replay)["erasers"] = threading.local()
    # With no cycle, all of it is freed together.
    itself, own_erasers = weakref.ref(traced), weakref.ref(vars(replay)["erasers"])
    return handle


def _eraser(function: Any) -> object:
    """Once this is freed, MLX drops the graphs that this thread has for `function`.

    It does that for the thread that called last, even if it refused that call's arguments.
    """
    eraser = mx.compile(function)
    with contextlib.suppress(ValueError):
        eraser(object())
    return eraser
