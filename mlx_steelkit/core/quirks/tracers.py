"""Tells whether one of MLX's transforms is following an array, without evaluating it.

A derivative that is taken inside another transform unmarks every array that it reads, though the
outer one still differentiates them. So whatever a gradient needs goes by `in_transform`.
"""

import contextlib
import functools
import itertools
import threading
from collections.abc import Iterator
from contextvars import ContextVar

import mlx.core as mx

from mlx_steelkit.core.quirks.replay import erased

_runs = itertools.count()
_last = 0
_erasers = threading.local()
_is_final = ContextVar("steelkit_is_final", default=False)


def _note(*arrays: mx.array) -> tuple[()]:
    global _last
    _last = next(_runs) + 1
    return ()


# A compiled function runs its Python for a new rank or dtype, and every time for a tracer.
_probe = mx.compile(erased(_note, _erasers), shapeless=True)


def _any_traced(*arrays: mx.array) -> bool:
    """True may only be a first call, another thread's, or compile disabled."""
    before = _last
    _probe(*arrays)
    return _last != before and not _is_final.get()


@contextlib.contextmanager
def final_graph() -> Iterator[None]:
    """For a trace of mx.compile's that no other transform surrounds. Its arrays count as untraced.

    Its graph is only ever replayed, and gradient rules in it would cost host time at each replay.
    """
    token = _is_final.set(True)
    try:
        yield
    finally:
        _is_final.reset(token)


def is_followed(*arrays: mx.array) -> bool:
    """Asks twice, so that a first call takes the path of later ones, and gives their bits."""
    return _any_traced(*arrays) and _any_traced(*arrays)


def is_traced(x: mx.array) -> bool:
    """Certain, except that every array seems so in a vjp rule or with mx.compile disabled."""
    runs: list[mx.array] = []
    probe = mx.compile(lambda x: runs.append(x) or ())  # type: ignore[func-returns-value]
    # A process's very first compiled function traces twice.
    for _ in range(2 if _any_traced(x) else 0):
        probe(x)
    before = len(runs)
    if before:
        probe(x)
    return len(runs) > before


@functools.cache
def stray_tracer() -> mx.array:
    """An array that outlived its trace. MLX takes it for a tracer inside any later one."""
    strays: list[mx.array] = []
    mx.vjp(lambda x: strays.append(x + 1) or -x, [mx.zeros(())], [mx.zeros(())])  # type: ignore[func-returns-value]
    return strays[0]


def in_transform() -> bool:
    """Whether a transform is tracing on this thread, or mx.compile is disabled."""
    return is_followed(stray_tracer())


def evaluate(*arrays: mx.array) -> None:
    """mx.eval cuts an unmarked array off from its gradient, except in a vjp rule."""
    if not in_transform():
        return mx.eval(*arrays)
    identity = mx.custom_function(lambda x: x)
    identity.vjp(lambda _, cotangent, __: mx.eval(*arrays) or cotangent)  # type: ignore[func-returns-value]
    mx.vjp(identity, [mx.zeros(())], [mx.zeros(())])
