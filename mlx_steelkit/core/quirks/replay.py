"""`mx.compile`, made safe for functions that come and go."""

import functools
import itertools
from collections.abc import Callable
from typing import TypeVar

import mlx.core as mx

from mlx_steelkit.core.quirks.lifetimes import freed_later

Result = TypeVar("Result")

_serials = itertools.count()


def compiled(function: Callable[..., Result]) -> Callable[..., Result]:
    """Replays the graph that `function` built, unless an argument is being traced."""
    # MLX knows a compiled function by its address, and forgets a freed one in only one thread.
    # Without a constant of its own, the next one at that address would replay the old graph.
    replay = mx.compile(lambda _, *arrays: function(*arrays))
    return freed_later(functools.partial(replay, next(_serials)))
