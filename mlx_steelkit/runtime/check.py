"""The first-use check: does this kernel variant compile, launch and give exact results here?

Inputs are small whole numbers, so every sum is exact and one wrong element shows. They come from
NumPy, which leaves MLX's random stream alone.
"""

import dataclasses
import itertools
from typing import Literal, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_steelkit import sim
from mlx_steelkit.codegen.gemm import variant_of
from mlx_steelkit.dispatch.plan import Plan, ceil_div
from mlx_steelkit.runtime.execute import executor, operand_shapes


class Storage(NamedTuple):
    order: Literal["rows", "columns", "strided"]
    offset: int = 0  # elements from an aligned address


# A's and B's, covering each stride branch of every loader.
_STORAGES = (
    *itertools.product((Storage("rows"), Storage("columns")), repeat=2),
    (Storage("rows", 1), Storage("columns", 2)),
    (Storage("columns", 4), Storage("rows", 1)),
    (Storage("rows", 2), Storage("rows", 4)),
    (Storage("columns", 1), Storage("strided")),
    (Storage("strided"), Storage("columns", 1)),
)


class Failure(NamedTuple):
    kind: Literal["compile", "launch", "result"]
    message: str


def check(plan: Plan, run: sim.Run | None = None) -> Failure | None:
    """Runs the plan's variant on small problems. `run` says how to simulate, if that is needed."""
    if run is not None:
        run = dataclasses.replace(run, threadgroups=None, launches=[])
    random = np.random.default_rng(0)
    for index, storages in enumerate(_STORAGES):
        small = _miniature(plan, shared_b=index % 2 == 0)
        problem = small.problem
        values = [
            random.integers(-2, 3, shape).astype(np.float32) for shape in operand_shapes(small)
        ]
        dtype = getattr(mx, problem.dtype)
        alpha, beta = (0.5, 2.0) if problem.scaled else (1.0, 1.0)
        a, b, *c = values
        exact = alpha * (a @ (b.swapaxes(-1, -2) if problem.weight else b)) + beta * sum(c)
        try:
            arrays = map(stored_as, values, (*storages, storages[0]), itertools.repeat(dtype))
            result = executor(small, alpha, beta, run=run, poison=True)(*arrays)
            wrong = (result != mx.array(exact, mx.float32).astype(dtype)).sum().item()
        except (RuntimeError, ValueError, sim.CompileError, sim.KernelFault) as error:
            return _failure(error)
        if wrong:
            layouts = "A by {}, B by {}".format(*(storage.order for storage in storages))
            return Failure("result", f"{wrong} of {exact.size} results were wrong ({layouts})")
    return None


def stored_as(values: np.ndarray, storage: Storage, dtype: mx.Dtype) -> mx.array:
    """`values` as a view into a buffer that holds NaN everywhere else."""
    if storage.order == "columns" and values.ndim > 1:
        by_rows = storage._replace(order="rows")
        return stored_as(values.swapaxes(-1, -2), by_rows, dtype).swapaxes(-1, -2)
    step = 2 if storage.order == "strided" else 1
    end = storage.offset + values.shape[-1] * step
    window = (..., slice(storage.offset, end, step))
    buffer = np.full((*values.shape[:-1], ceil_div(end, 8) * 8), np.nan, np.float32)
    buffer[window] = values
    return mx.array(buffer).astype(dtype)[window]


def _miniature(plan: Plan, shared_b: bool) -> Plan:
    """The same variant on 2 x 2 tiles and several K blocks, with edges where it has edge code."""
    assert plan.schedule is not None and plan.chip is not None
    variant, tile = variant_of(plan), plan.schedule.tile
    parts = {0: 1, 1: 2}.get(variant.ways, 17)
    blocks = (1, 1, max(2, parts))
    m, n, k = (
        count * size + (size if whole else min(size, 3))
        for count, size, whole in zip(blocks, tile[:3], variant.whole, strict=True)
    )
    batch = (2, *(1,) * (variant.axes - 1)) if variant.axes else ()
    problem = dataclasses.replace(
        plan.problem, m=m, n=n, k=k, batch=batch, shared_b=shared_b or not batch
    )
    # Few enough cores that a persistent threadgroup takes several tiles.
    chip = dataclasses.replace(plan.chip, cores=parts)
    small = Plan(problem, chip, plan.schedule._replace(parts=parts), "the first-use check")
    assert variant_of(small) == variant
    return small


def _failure(error: Exception) -> Failure:
    text = str(error).strip()
    if isinstance(error, sim.KernelFault):
        return Failure("result", text)
    compiling = isinstance(error, sim.CompileError) or "error:" in text or "compile" in text
    return Failure("compile" if compiling else "launch", text)
