"""Binds a plan's launches, which a family gives as data, to a function of the operands."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from mlx_steelkit import sim
from mlx_steelkit.codegen.source import KernelSource
from mlx_steelkit.core.operands import Shape
from mlx_steelkit.runtime.launchers import configured, replayed
from mlx_steelkit.runtime.plan import Plan
from mlx_steelkit.runtime.registry import family_of

Function = Callable[..., Any]
Step = Callable[[mx.array], mx.array]


@dataclass(frozen=True)
class Launch:
    """A kernel finds its inputs by name among operands, constants and earlier launches' outputs."""

    source: KernelSource
    threadgroups: tuple[int, int]
    outputs: Mapping[str, Shape]  # in the kernel's order, by the names that they then go by
    views: Mapping[str, Sequence[Step]] = field(default_factory=dict)  # that make an input
    # For outputs with room that the kernel may not need: a value that would show if it were used.
    spare: float | None = None


@dataclass(frozen=True)
class Launches:
    operands: Sequence[str]
    launches: Sequence[Launch]
    results: Callable[[Mapping[str, mx.array]], Any]  # from all of the arrays, by name
    constants: Mapping[str, mx.array] = field(default_factory=dict)
    # Steps on operands that keep their own results, and so stay out of a replayed graph.
    memoized: Mapping[str, Step] = field(default_factory=dict)


def bind(data: Launches, plan: Plan, run: sim.Run | None = None, poison: bool = False) -> Function:
    """`run` sends the kernels to the simulator. `poison` fills their outputs with NaN first."""
    launchers = [
        configured(
            each.source, plan, each.outputs.values(), each.threadgroups, run, poison, each.spare
        )
        for each in data.launches
    ]

    def launched(*operands: mx.array) -> Any:
        arrays = dict(zip(data.operands, operands, strict=True), **data.constants)
        for each, launch in zip(data.launches, launchers, strict=True):
            inputs = []
            for name in each.source.inputs:
                inputs.append(arrays[name])
                for step in each.views.get(name, ()):
                    inputs[-1] = step(inputs[-1])
            arrays.update(zip(each.outputs, launch(inputs=inputs), strict=False))
        return data.results(arrays)

    steps = ([data.memoized[role]] if role in data.memoized else [] for role in data.operands)
    return after_steps(steps, replayed(launched, run))


def after_steps(by_argument: Iterable[Sequence[Step]], function: Function) -> Function:
    """Each argument goes through its own steps, in order, before `function` gets it."""
    steps = [(place, step) for place, own in enumerate(by_argument) for step in own]
    if not steps:
        return function

    def stepped(*given: mx.array) -> Any:
        arrays = list(given)
        for place, step in steps:
            arrays[place] = step(arrays[place])
        return function(*arrays)

    return stepped


def executor(plan: Plan, run: sim.Run | None = None, poison: bool = False) -> Function:
    """What a plan computes, kit or stock, as a function of its problem's operands."""
    family = family_of(plan.problem)
    return (
        bind(family.launches(plan), plan, run, poison)
        if plan.schedule
        else family.stock(plan.problem)
    )
