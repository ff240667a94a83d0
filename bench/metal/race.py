"""Verifies and times exported rows on an NVIDIA GPU.

A time is the sum of a side's kernel times. Each is the median of several calls, with the L2 cache
flushed before every call, at the register cap that suits that kernel best.
"""

import base64
import math
import statistics
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import cupy
import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

from bench.metal import ptxas, reference

Data = dict[str, Any]

_CALLS = 9
_FLUSH_BYTES = 2**28
# A bfloat16 result is within 2^-9. Weights, partial sums and probabilities may be rounded too.
_TOLERANCE = 2**-5


def hardware() -> str:
    return torch.cuda.get_device_name()


def raced(rows: list[Data], programs: dict[str, str]) -> Iterator[Data]:
    """For each row, every side's time, registers and error."""
    with ThreadPoolExecutor() as pool:
        builds: dict[str, Future[list[ptxas.Assembled]]] = {}
        for launch in (each for row in rows for side in row["sides"] for each in side["launches"]):
            if (name := launch["program"]) not in builds:
                builds[name] = pool.submit(ptxas.at_each_cap, programs[name], launch["threads"])
        assembled = {name: build.result() for name, build in builds.items()}
    flush = torch.zeros(_FLUSH_BYTES // 4, device="cuda")
    for row in rows:
        print(row["name"], file=sys.stderr)
        sides = [_Side(side, assembled) for side in row["sides"]]
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            order = [key for _ in range(_CALLS) for side in sides for key in side.call(flush.sum)]
            torch.cuda.synchronize()
        events = [event for event in trace.events() if event.name == "kernel"]
        events.sort(key=lambda event: event.time_range.start)
        for times, event in zip(order, events, strict=True):
            times.append(event.device_time)
        yield row | {"sides": [side.figures() for side in sides]}


class _Side:
    def __init__(self, side: Data, assembled: dict[str, list[ptxas.Assembled]]) -> None:
        self.side, self.launches = side, side["launches"]
        self.builds = [assembled[launch["program"]] for launch in self.launches]
        self.modules = [
            [_loaded(each.cubin, base64.b64decode(launch["constants"])) for each in builds]
            for launch, builds in zip(self.launches, self.builds, strict=True)
        ]
        self.times: list[list[list[float]]] = [[[] for _ in builds] for builds in self.builds]
        torch.manual_seed(0)
        format = side["problem"]["format"]
        self.buffers = {name: reference.filled(x, format) for name, x in side["buffers"].items()}

    def call(self, flush: Callable[[], object]) -> Iterator[list[float]]:
        """Launches the side once for each cap. Yields the list that each kernel's time goes to."""
        for turn in range(max(map(len, self.builds))):
            caps = [min(turn, len(builds) - 1) for builds in self.builds]
            for at, (cap, launch) in enumerate(zip(caps, self.launches, strict=True)):
                if at == self.side["untimed"]:
                    flush()
                pointers = [np.uint64(self.buffers[x].data_ptr()) for x in launch["arguments"]]
                kernel = self.modules[at][cap].get_function("kernel")
                kernel(tuple(launch["groups"]), (launch["threads"],), tuple(pointers))
                yield self.times[at][cap]

    def figures(self) -> Data:
        launches = []
        for launch, builds, times in zip(self.launches, self.builds, self.times, strict=True):
            medians = list(map(statistics.median, times))
            best = builds[medians.index(min(medians))]
            launches.append({
                "kernel": launch["kernel"],
                "microseconds": min(medians),
                "registers": best.registers,
                "stack_bytes": best.stack_bytes,
            })  # fmt: skip
        del launches[: self.side["untimed"]]
        error = self._error()
        return {
            "name": self.side["name"],
            "microseconds": math.fsum(each["microseconds"] for each in launches),
            "error": error,
            "right": error <= _TOLERANCE,
            "launches": launches,
        }

    def _error(self) -> float:
        def viewed(array: Data) -> torch.Tensor:
            return self.buffers[array["buffer"]].as_strided(array["shape"], array["strides"])

        operands = {role: viewed(array) for role, array in self.side["operands"].items()}
        results = list(map(viewed, self.side["results"]))
        wanted = reference.expected(self.side["problem"], operands, len(results))
        return max(map(reference.error, results, wanted))


def _loaded(cubin: bytes, constants: bytes) -> Any:
    module, values = cupy.cuda.function.Module(), np.frombuffer(constants, np.uint8)
    module.load(cubin)
    kind = cupy.cuda.runtime.memcpyHostToDevice
    cupy.cuda.runtime.memcpy(
        module.get_global_var("constants"), values.ctypes.data, len(values), kind
    )
    return module
