"""Profiles a launch from a sample of its threadgroups."""

import math
from collections.abc import Iterator

import mlx.core as mx
import numpy as np

from ..launcher import Dispatch
from ..run import Counters, MacOS
from . import rates
from .counting import Counter, Counts, counting_build
from .profile import Profile

# A few threadgroups show whether they differ. If so, the larger sample is within about 1%.
_FEW, _MANY = 8, 144
_ALIKE = 0.01
_WEIGHTS = np.array([rate.slots for rate in rates.RATES.values()])


def measure(dispatch: Dispatch, chip: str, macos: str) -> Profile:
    name, groups = dispatch.signature.definition.name, math.prod(dispatch.groups)
    built = counting_build(dispatch.signature, MacOS.parse(macos), dispatch.places)
    counter = Counter(built, dispatch)
    # A later launch may index by integers that this one writes, so they have to be real.
    whole = any(mx.issubdtype(view.array.dtype, mx.integer) for view in dispatch.outputs)
    sample = list(_sample(counter, groups, whole))
    scale = groups / max(1, len(sample))

    def total(values: list[int]) -> int:
        return round(scale * sum(values))

    issued = [each.instructions.sum(0) for each in sample]
    instructions = {
        kind: count
        for at, kind in enumerate(rates.RATES)
        if (count := total([int(each[at]) for each in issued]))
    }
    slots = [each.instructions @ _WEIGHTS for each in sample]
    reports, parameters = [each.report for each in sample], dispatch.signature.parameters
    buffers = {
        parameter.name: (
            total([r.read[at] for r in reports]),
            total([r.written[at] for r in reports]),
        )
        for at, parameter in enumerate(parameters)
        if parameter.space == "device"
    }
    counters = Counters(
        device_read=sum(read for read, _ in buffers.values()),
        device_written=sum(written for _, written in buffers.values()),
        threadgroup_read=total([int(each.threadgroup_bytes[0]) for each in sample]),
        threadgroup_written=total([int(each.threadgroup_bytes[1]) for each in sample]),
        mma_flops=total([report.mma_flops for report in reports]),
        barriers=total([report.barriers for report in reports]),
        buffers=buffers,
    )
    return Profile(
        kernel=name,
        plan=dispatch.plan,
        chip=chip,
        grid=dispatch.grid,
        threadgroup=dispatch.threadgroup,
        instructions=instructions,
        longest_simdgroup=max((int(each.max()) for each in slots), default=0),
        longest_threadgroup=max((int(each.sum()) for each in slots), default=0),
        code_bytes=rates.INSTRUCTION_BYTES * int(built.issued.sum()),
        threadgroup_memory=built.kernel.threadgroup_bytes,
        counters=counters,
        memory_bytes=sum(min(size, total([touched])) for touched, size in counter.touched()),
        sampled=len(sample),
    )


def _sample(counter: Counter, groups: int, whole: bool) -> Iterator[Counts]:
    if whole or groups <= 2 * _FEW:
        yield from map(counter.count, range(groups))
        return
    few = [counter.count(group) for group in _spread(groups, _FEW)]
    slots = [int(each.instructions.sum(0) @ _WEIGHTS) for each in few]
    if max(slots) <= (1 + _ALIKE) * min(slots):
        yield from few
    else:
        yield from map(counter.count, _spread(groups, min(groups, _MANY)))


def _spread(groups: int, count: int) -> list[int]:
    """One from each of `count` equal ranges. Golden-ratio steps share no period with a grid."""
    ends = [groups * at // count for at in range(count + 1)]
    places = ((at * (math.sqrt(5) - 1) / 2) % 1 for at in range(count))
    return [ends[at] + int(place * (ends[at + 1] - ends[at])) for at, place in enumerate(places)]
