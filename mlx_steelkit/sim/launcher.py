"""One launch: binds the arrays, runs the threadgroups and records what they did."""

import ctypes
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from . import abi, buffers, faults, workers
from .buffers import View
from .compiler import build
from .compiler.diagnostics import Refusal
from .errors import Triple
from .places import Places
from .run import Counters, MacOS, Run
from .signature import Parameter, Signature


class Dispatch(NamedTuple):
    """A launch that is about to run. `grid` and `threadgroup` count threads."""

    signature: Signature
    places: Places
    plan: object
    inputs: Sequence[View]
    outputs: Sequence[View]
    grid: Triple
    threadgroup: Triple  # clamped to the grid

    @property
    def groups(self) -> Triple:
        x, y, z = (-(-n // size) for n, size in zip(self.grid, self.threadgroup, strict=True))
        return x, y, z

    def contents(self, parameter: Parameter) -> bytes:
        """Of an input, or of its shape, strides or rank."""
        view = self.inputs[parameter.operand]
        if parameter.role == "input":
            return ctypes.string_at(view.address, view.buffer().end)
        return bytes(_extra(view, parameter.role))


class Variant:
    """A compiled signature."""

    def __init__(self, signature: Signature, macos: MacOS, checked: bool, places: Places) -> None:
        self.name = signature.definition.name
        self.parameters = signature.parameters
        try:
            self.module = build.kernel(signature.program, macos, checked)
        except Refusal as refusal:
            raise refusal.as_error(self.name, places) from None
        self._library = workers.load(self.module.library)

    def launch(
        self, run: Run, dispatch: Dispatch
    ) -> tuple[Counters | None, dict[str, tuple[range, ...]]]:
        """Returns a `Launch`'s counters and unwritten elements."""
        job, alive = prepare_job(dispatch, self.module, self._library, run)
        groups = dispatch.groups
        job.group_count = math.prod(groups)
        if run.threadgroups is not None:
            chosen = sorted({_linear(position, groups) for position in run.threadgroups(groups)})
            job.chosen, job.group_count = (ctypes.c_uint64 * len(chosen))(*chosen), len(chosen)

        reports = workers.execute(job, run.timeout)
        reporter = faults.Reporter(dispatch, self.module, job, run)
        if found := [report.fault for report in reports if report.fault.kind]:
            raise reporter.fault(min(found, key=lambda fault: fault.party.group))

        unwritten = {}
        for parameter, buffer in zip(self.parameters, job.buffers, strict=False):
            if run.checked and parameter.role == "output":
                runs = unwritten[parameter.name] = _unwritten(buffer)
                excused = buffer.initialised or run.allow_unwritten or run.threadgroups is not None
                if runs and not excused:
                    raise reporter.unwritten(parameter, runs)
        del alive

        return _counters(self.parameters, reports) if run.checked else None, unwritten


def prepare_job(
    dispatch: Dispatch, module: build.Module, library: ctypes.CDLL, run: Run
) -> tuple[abi.Job, list[object]]:
    """A job that has no threadgroups to run yet, and the memory that must outlive it."""
    job = abi.Job(
        entry=ctypes.cast(library["__sim_entry"], ctypes.c_void_p),
        grid=dispatch.grid,
        group=dispatch.threadgroup,
        checked=run.checked,
        m5_layout=run.fragment_layout == "m5",
        variable_count=len(module.variables),
    )
    for index, variable in enumerate(module.variables):
        job.variables[index] = abi.Variable(variable.offset, variable.size)
        job.threadgroup_bytes = variable.offset + variable.size
    return job, _bind(job, dispatch)


def _bind(job: abi.Job, dispatch: Dispatch) -> list[object]:
    parameters, inputs, outputs = dispatch.signature.parameters, dispatch.inputs, dispatch.outputs
    alive: list[object] = []
    job.buffer_count = len(parameters)
    for index, parameter in enumerate(parameters):
        if parameter.role == "output":
            buffer = outputs[parameter.operand].buffer()
            if job.checked:
                alive.append(buffers.shadow(buffer))
        elif parameter.role == "input":
            buffer = inputs[parameter.operand].buffer()
        else:
            values = _extra(inputs[parameter.operand], parameter.role)
            alive.append(values)
            buffer = abi.Buffer(ctypes.addressof(values), 0, ctypes.sizeof(values))
            buffer.item_size = ctypes.sizeof(values._type_)
        job.buffers[index] = buffer
    return alive


def _extra(view: View, role: str) -> "ctypes.Array[Any]":
    values = {"shape": view.array.shape, "strides": view.strides, "ndim": [view.array.ndim]}[role]
    return ((ctypes.c_int64 if role == "strides" else ctypes.c_int32) * len(values))(*values)


def _linear(position: Sequence[int], groups: Triple) -> int:
    axes = tuple(map(operator.index, position))
    if len(axes) != 3 or not all(0 <= at < size for at, size in zip(axes, groups, strict=True)):
        raise ValueError(f"threadgroups chose {axes}, outside the grid of {groups} threadgroups")
    return axes[0] + groups[0] * (axes[1] + groups[1] * axes[2])


def _unwritten(buffer: abi.Buffer) -> tuple[range, ...]:
    scan = workers.runtime().unwritten
    count = scan(ctypes.byref(buffer), None, 0)
    boundaries = (ctypes.c_uint64 * count)()
    if count:
        scan(ctypes.byref(buffer), boundaries, count)
    return tuple(map(range, boundaries[0::2], boundaries[1::2]))


def _counters(parameters: Sequence[Parameter], reports: Sequence[abi.Report]) -> Counters:
    traffic = {
        parameter: (sum(r.read[index] for r in reports), sum(r.written[index] for r in reports))
        for index, parameter in enumerate(parameters)
        if parameter.role in ("input", "output")
    }
    return Counters(
        device_read=sum(read for key, (read, _) in traffic.items() if key.space == "device"),
        device_written=sum(written for _, written in traffic.values()),
        threadgroup_read=sum(report.threadgroup_read for report in reports),
        threadgroup_written=sum(report.threadgroup_written for report in reports),
        mma_flops=sum(report.mma_flops for report in reports),
        barriers=sum(report.barriers for report in reports),
        buffers={parameter.name: counts for parameter, counts in traffic.items()},
    )
