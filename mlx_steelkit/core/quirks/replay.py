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
    erasers = threading.local()
    traced = erased(lambda _, *arrays: function(*arrays), erasers)
    replay = functools.partial(mx.compile(traced), next(_serials))
    handle = freed_later(replay)  # first, as a partial with attributes would cost another call
    vars(replay)["erasers"] = erasers
    return handle


def erased(function: Callable[..., Result], erasers: threading.local) -> Callable[..., Result]:
    """For mx.compile. A thread's graphs go when that thread ends, or when `erasers` is freed.

    MLX would free them only after the thread has been joined, and aborts if Python is exiting.
    """

    def traced(*arguments: Any) -> Result:
        if (own := weak_erasers()) is not None and not vars(own):
            own.here = _eraser(itself())
        return function(*arguments)

    # With no cycle, all of it is freed together.
    itself, weak_erasers = weakref.ref(traced), weakref.ref(erasers)
    return traced


def _eraser(function: Any) -> object:
    """Once this is freed, MLX drops the graphs that this thread has for `function`.

    It does that for the thread that called last, even if it refused that call's arguments.
    """
    eraser = mx.compile(function)
    with contextlib.suppress(ValueError):
        eraser(object())
    return eraser
