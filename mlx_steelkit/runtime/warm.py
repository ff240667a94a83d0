"""The warm table. It has `mx.compile` compare shapes and dtypes in C++, as Python is slow at it."""

import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

import mlx.core as mx

from mlx_steelkit.core.quirks.replay import erased
from mlx_steelkit.core.quirks.tracers import stray_tracer

Known = TypeVar("Known")

# MLX searches a compiled function's entries one by one.
_MAX_ENTRIES = 64
# It gains one at each look-up of new shapes, even if nothing is then added.
_MAX_MISSES = 4 * _MAX_ENTRIES

_serials = itertools.count()


class Table(Generic[Known]):
    """By shapes, dtypes and the default stream, for calls outside any transform.

    A compiled function returns the same number while those stay the same, and for a tracer a new
    one each time. It always gets an array that is a tracer in every transform.

    MLX holds only the numbers: freeing a compiled function there would deadlock.
    """

    def __init__(self) -> None:
        self._clear()

    def _clear(self) -> None:
        self._erasers = threading.local()
        number = mx.compile(erased(lambda *_: next(_serials), self._erasers))
        self._number = functools.partial(number, stray_tracer())
        self._known: dict[int, Known] = {}
        self._missed: set[int] = set()

    def get(self, arrays: Sequence[object]) -> Known | None:
        for x in arrays:
            if type(x) is not mx.array:
                return None
        if (known := self._known.get(number := self._number(*arrays))) is None:
            self._missed.add(number)
            if len(self._missed) > _MAX_MISSES:
                self._clear()
        return known

    def add(self, arrays: Sequence[mx.array], known: Known) -> None:
        """Does nothing in a transform."""
        if len(self._known) >= _MAX_ENTRIES:
            self._clear()
        if (number := self._number(*arrays)) == self._number(*arrays):
            self._known[number] = known


@functools.lru_cache(maxsize=256)
def table_for(thread: int, *key: Hashable) -> Table[Any]:
    """Each thread has its own, as it has its own compiled graphs."""
    return Table()


# Each empties a cache of plans.
forgetters: list[Callable[[], None]] = [table_for.cache_clear]
# Whatever keeps plans of its own drops them once this is another object.
era = object()


def forget_plans() -> None:
    """The next call of each shape plans afresh."""
    global era
    era = object()
    for forget in forgetters:
        forget()
