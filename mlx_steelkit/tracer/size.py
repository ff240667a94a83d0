"""Draws and counts the primitives behind some arrays, however deep their history.

MLX exports a graph by recursion, so a long chain of lazy operations overflows an ordinary stack.
The drawing recurses too, but in a thread whose stack holds some millions of them.
"""

import functools
import io
import os
import queue
import threading
from collections.abc import Sequence
from concurrent.futures import Future

import mlx.core as mx

from mlx_steelkit.core.quirks.lifetimes import uncollected

Request = tuple[Sequence[mx.array], "Future[str]"]

PRIMITIVE = "shape=rectangle"  # a drawing has this once for each
_STACK_BYTES = 2**30  # of address space: only the pages that a walk reaches take memory
_lock = threading.Lock()


def count_primitives(arrays: Sequence[mx.array]) -> int:
    return drawn(arrays).count(PRIMITIVE)


def drawn(arrays: Sequence[mx.array]) -> str:
    """What `mx.export_to_dot` writes."""
    answer: Future[str] = Future()
    with _lock, uncollected():
        _requests(os.getpid()).put((arrays, answer))
        return answer.result()


@functools.cache
def _requests(process: int) -> "queue.SimpleQueue[Request]":
    """A daemon serves them: an executor would refuse work once the main thread has finished."""
    requests: queue.SimpleQueue[Request] = queue.SimpleQueue()
    thread = threading.Thread(target=_serve, args=(requests,), name="steelkit-size", daemon=True)
    usual = threading.stack_size(_STACK_BYTES)
    try:
        thread.start()
    finally:
        threading.stack_size(usual)
    return requests


def _serve(requests: "queue.SimpleQueue[Request]") -> None:
    while True:
        _answer(*requests.get())


def _answer(arrays: Sequence[mx.array], answer: "Future[str]") -> None:
    try:
        drawing = io.StringIO()
        mx.export_to_dot(drawing, *arrays)
        answer.set_result(drawing.getvalue())
    except Exception as error:
        answer.set_exception(error)
