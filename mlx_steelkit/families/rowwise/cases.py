"""Operands for checks, and their judge: the form's reference, in float32 on the CPU."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

import mlx.core as mx
import numpy as np

from mlx_steelkit.core.dtypes import dtype_named, is_floating
from mlx_steelkit.families.rowwise.problem import Form, Rowwise
from mlx_steelkit.runtime.family import Case
from mlx_steelkit.runtime.plan import Plan
from mlx_steelkit.runtime.samples import Storage, on_cpu, stored_as

# As a share of the largest result. Angles of up to 64 lose six of float32's bits.
_TOLERANCES = {mx.float32: 2.0**-14, mx.float16: 2.0**-9, mx.bfloat16: 2.0**-6}


def cases(plan: Plan[Rowwise]) -> Iterator[Case]:
    form, dtypes = plan.problem.form, [each.dtype for each in plan.problem.given]
    problem = Rowwise(form, tuple(form.small(*dtypes))).with_scalars(plan.problem.scalars)
    small = replace(plan, problem=problem)
    return (case(small, order) for order in ("rows", "strided"))


def case(plan: Plan[Rowwise], order: Literal["rows", "strided"]) -> Case:
    """Values are eighths, so that scores either tie or lie well apart in every dtype."""
    random, values, operands = np.random.default_rng(0), [], []
    for role, (shape, dtype) in plan.problem.operands().items():
        lowest = {"offset": 0, "freqs": 8, "scores": -8, "values": 1}.get(role, -24)
        whole = np.asarray(random.integers(lowest, lowest + 48, shape))
        values.append(whole.astype(np.int32) if role == "offset" else whole.astype(np.float32) / 8)
        stored = stored_as(values[-1], Storage(order), dtype_named(dtype)) if shape else None
        operands.append(mx.array(values[-1]) if stored is None else stored)
    return Case(f"by {order}", plan, operands, on_cpu(_count_wrong, plan.problem.form, values))


def _count_wrong(form: Form, values: Sequence[np.ndarray], results: Sequence[mx.array]) -> int:
    wrong = 0
    for found, expected in zip(results, form.reference(*map(mx.array, values)), strict=True):
        bound = _TOLERANCES[found.dtype] * mx.abs(expected).max() if is_floating(found) else 0
        wrong += found.size - int((mx.abs(found.astype(mx.float32) - expected) <= bound).sum())
    return wrong
