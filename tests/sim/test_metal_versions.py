"""Every row of the tile tables compiles clean under each Metal version that MLX can ask for."""

import itertools

import mlx.core as mx
import pytest

from mlx_steelkit import sim
from mlx_steelkit.catalogue import every_row
from mlx_steelkit.dispatch.chips import parse_chip
from mlx_steelkit.runtime.execute import executor, operand_shapes

MACOS = {"3.1": "14.0", "3.2": "15.0", "4.0": "26.2", "4.1": "27.0"}


def cases():
    """A row has a form for each dtype and wiring. Rows take turns, so each version sees all."""
    turns = itertools.count()
    for metal, macos in MACOS.items():
        plans = every_row(parse_chip("m5-max", macos))
        for row, group in itertools.groupby(plans, lambda plan: plan.schedule._replace(parts=1)):
            forms = list(group)
            yield pytest.param(forms[next(turns) % len(forms)], macos, id=f"{metal}-{row}")
    # Every form of each nax loop, under the version that the other tests do not use.
    plans = every_row(parse_chip("m5-max", MACOS["4.1"]))
    forms = {(p.loop, p.op): p for p in plans if p.layer == "nax" and p.problem.dtype == "bfloat16"}
    for (loop, op), plan in forms.items():
        yield pytest.param(plan, MACOS["4.1"], id=f"4.1-{loop}-{op}")


@pytest.mark.parametrize(("plan", "macos"), list(cases()))
def test_row_compiles(plan, macos):
    run = sim.Run(macos=macos, threadgroups=lambda grid: [])
    dtype = getattr(mx, plan.problem.dtype)
    executor(plan, run=run)(*(mx.zeros(shape, dtype) for shape in operand_shapes(plan)))
    assert len(run.launches) == 1 + (plan.parts > 1)
