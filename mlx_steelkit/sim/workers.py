"""Spreads a job's threadgroups over the cores, and watches for hangs and Ctrl-C."""

import ctypes
import functools
import os
import threading
import time
from ctypes import c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from ..core import cache
from . import abi
from .compiler import build

_POLL_SECONDS = 0.05
_MAX_WORKERS = 64

# A launch takes every core and the process's signal handlers, so there is one at a time.
_launching = threading.Lock()


class Runtime:
    """The functions of runtime/, loaded so that kernels can find them."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL(cache.loadable(build.runtime_library()), ctypes.RTLD_GLOBAL)
        self.worker = self._function("worker", c_void_p, c_uint32)
        self.work = self._function("work", None, c_void_p, c_void_p, c_void_p)
        self.interrupt = self._function("interrupt", None, c_void_p)
        self.catch_signals = self._function("catch_signals", None)
        self.release_signals = self._function("release_signals", None)
        self.unwritten = self._function("unwritten", c_uint64, c_void_p, c_void_p, c_uint64)

    def _function(self, name: str, result: Any, *arguments: Any) -> Any:
        return ctypes.CFUNCTYPE(result, *arguments)((f"__sim_{name}", self._library))


@functools.cache
def runtime() -> Runtime:
    return Runtime()


def load(library: Path) -> ctypes.CDLL:
    """A compiled kernel, after the runtime that it calls."""
    runtime()
    return ctypes.CDLL(cache.loadable(library))


class _Worker(threading.Thread):
    def __init__(self, index: int, job: abi.Job) -> None:
        super().__init__(name=f"steelkit-sim-{index}", daemon=True)
        self.handle = runtime().worker(index)
        if not self.handle:
            raise MemoryError("the simulator could not reserve 1 GiB of address space for a core")
        self.job = job
        self.report = abi.Report()
        self.finished = threading.Event()
        self._groups_seen = 0
        self._progressed_at = time.monotonic()

    def run(self) -> None:
        runtime().work(self.handle, ctypes.byref(self.job), ctypes.byref(self.report))
        self.finished.set()

    def seconds_in_threadgroup(self) -> float:
        if self.report.groups_begun != self._groups_seen:
            self._groups_seen = self.report.groups_begun
            self._progressed_at = time.monotonic()
        return time.monotonic() - self._progressed_at


def execute(job: abi.Job, timeout: float | None) -> list[abi.Report]:
    """Returns when no worker runs any more. One that outlasts `timeout` is interrupted."""
    with _launching:
        workers = [_Worker(index, job) for index in range(min(cores(), job.group_count))]
        runtime().catch_signals()
        try:
            for worker in workers:
                worker.start()
            _supervise(workers, timeout)
        finally:
            _halt(job, workers)
            runtime().release_signals()
    return [worker.report for worker in workers]


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return min(len(os.sched_getaffinity(0)), _MAX_WORKERS)
    return min(os.cpu_count() or 1, _MAX_WORKERS)


def _supervise(workers: list[_Worker], timeout: float | None) -> None:
    for awaited in workers:
        while not awaited.finished.wait(_POLL_SECONDS):
            for worker in workers:
                if timeout is not None and worker.seconds_in_threadgroup() > timeout:
                    runtime().interrupt(worker.handle)


def _halt(job: abi.Job, workers: list[_Worker]) -> None:
    """Kernels hold raw addresses, so not even a second Ctrl-C may leave one running."""
    job.stop = True
    for worker in workers:
        while worker.ident is not None and not worker.finished.is_set():
            try:
                runtime().interrupt(worker.handle)
                worker.finished.wait(_POLL_SECONDS)
            except KeyboardInterrupt:
                continue
