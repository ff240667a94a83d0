"""Tells the user what first use is doing, once it has kept them waiting for a second."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator

from mlx_steelkit.core.quirks.lifetimes import uncollected

PATIENCE_SECONDS = 1.0

_log = logging.getLogger("mlx_steelkit")


class _Wait(threading.local):
    """Steps that follow each other closely are one wait."""

    began = ended = -math.inf
    is_told = False


_wait = _Wait()


@contextlib.contextmanager
def announced(step: str) -> Iterator[None]:
    """Each step is logged as INFO. A long wait gets one WARNING, which Python shows by default."""
    now = time.monotonic()
    if now - _wait.ended > PATIENCE_SECONDS:
        _wait.began, _wait.is_told = now, False
    _log.info("%s", step)
    told = threading.Event()

    def tell() -> None:
        told.set()
        _log.warning(
            "mlx_steelkit is %s. It checks and times each kernel once on this machine, and later "
            "runs reuse the result.",
            step,
        )

    left = _wait.began + PATIENCE_SECONDS - now
    try:
        with contextlib.nullcontext() if _wait.is_told else _after(left, tell):
            yield
    finally:
        _wait.ended, _wait.is_told = time.monotonic(), _wait.is_told or told.is_set()


@contextlib.contextmanager
def _after(seconds: float, function: Callable[[], None]) -> Iterator[None]:
    """Calls it from another thread, if the block lasts that long."""
    with uncollected():
        timer = threading.Timer(seconds, function)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
