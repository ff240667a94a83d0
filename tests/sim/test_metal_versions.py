"""The kit's kernels compile clean under each Metal version that MLX can ask for."""

import collections
import itertools

import mlx.core as mx
import pytest

from mlx_steelkit import sim
from mlx_steelkit.core.chips import parse_chip
from mlx_steelkit.core.dtypes import dtype_named
from mlx_steelkit.families.gemm import catalogue
from mlx_steelkit.families.gemm.catalogue import every_row
from mlx_steelkit.runtime.binder import executor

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


def other_cases():
    """Each quantized loop and each wiring under every version.

    The other tests use 4.0. A wiring is one text for all layers and formats, so those take turns.
    """
    others = {metal: macos for metal, macos in MACOS.items() if metal != "4.0"}
    for turn, (metal, macos) in enumerate(others.items()):
        chip = parse_chip("m5-max", macos)
        groups = collections.defaultdict(list)
        for plan in catalogue.every_quantized_row(chip):
            groups[f"{plan.layer}-{plan.loop}"].append(plan)
        for plan in catalogue.every_wiring(chip) + catalogue.every_quantized_wiring(chip):
            problem = plan.problem
            # A gated product has a traced epilogue too.
            kind = "gated" if problem.gated else "lora" if any(problem.low_ranks) else None
            if kind := problem.wiring_name or kind:
                groups[kind].append(plan)
        for kind, plans in groups.items():
            plan = plans[turn * (len(plans) - 1) // 2]
            yield pytest.param(plan, macos, id=f"{metal}-{kind}-{plan.problem.format or 'dense'}")


@pytest.mark.sweep(keep=["3.1-steel staged", "4.1-nax thin"])
@pytest.mark.parametrize(("plan", "macos"), [*cases(), *other_cases()])
def test_kernel_compiles(plan, macos):
    run = sim.Run(macos=macos, threadgroups=lambda grid: [])
    operands = plan.problem.operands().values()
    executor(plan, run=run)(*(mx.zeros(shape, dtype_named(dtype)) for shape, dtype in operands))
    assert len(run.launches) == 1 + bool(plan.parts > 1 or plan.problem.sorting)
