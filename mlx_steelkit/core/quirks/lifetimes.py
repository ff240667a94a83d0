"""Keeps MLX from being the one that frees what a function holds.

A compiled graph owns the gradient rules inside it, and MLX frees that graph under a lock. If a rule
is the last owner of another compiled function, such as one on a user's model, freeing that takes
the lock again, and the process aborts.
"""

import contextlib
import functools
import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TypeVar

Result = TypeVar("Result")


class _Keeper:
    """Refers to itself, so it outlives its handle until `release` or Python's collector runs."""

    def __init__(self, function: object, handle: object) -> None:
        self.function, self.cycle = function, self
        # The callback is a built-in, so no Python runs under MLX's lock, and no collection starts.
        self.watch = _Watch(handle, _dropped.append)
        self.watch.keeper = weakref.ref(self)


class _Watch(weakref.ref):
    keeper: "weakref.ref[_Keeper]"


_dropped: list[_Watch] = []


def freed_later(function: Callable[..., Result]) -> Callable[..., Result]:
    """A handle that calls `function`, and that MLX can drop at any time."""
    release()
    handle = functools.partial(function)
    vars(handle)["keeper"] = _Keeper(function, handle)
    return handle


def release() -> None:
    """Frees the functions whose handles have gone. Left to the collector, they could pile up."""
    with contextlib.suppress(IndexError):  # another thread took the last one
        while _dropped:
            if keeper := _dropped.pop().keeper():
                vars(keeper).clear()


_pausing = threading.RLock()
_pauses: list[bool] = []  # for each that is under way, whether the collector ran before the first


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """For as long as a thread of the kit's runs, which must not collect the caller's garbage.

    MLX forgets a compiled function only in the thread that frees it.
    """
    with _pausing:
        _pauses.append(_pauses[0] if _pauses else gc.isenabled())
        gc.disable()
    try:
        yield
    finally:
        with _pausing:
            if _pauses.pop() and not _pauses:
                gc.enable()
