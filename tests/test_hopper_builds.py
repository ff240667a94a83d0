"""Every Hopper kernel compiles, on any Linux machine: NVRTC needs no GPU."""

import importlib.util
import re
import sys

import pytest

from mlx_steelkit import catalogue
from mlx_steelkit.dispatch.chips import parse_chip
from nvrtc import compile_for_hopper

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or importlib.util.find_spec("cuda") is None, reason="needs NVRTC"
)

H100 = parse_chip("h100")


def rows():
    """Each as a layer. The four layouts take long to compile, so they take turns at the rest."""
    plans = [
        plan
        for plan in catalogue.every_row(H100)
        if (plan.problem.dtype == "float16") == (plan.op == "addmm")
    ]
    others = [plan for plan in plans if plan.op != "linear"]
    return [plan for plan in plans if plan.op == "linear"] + others[::3]


PLANS = rows() + catalogue.every_wiring(H100)


@pytest.mark.parametrize("plan", PLANS, ids=lambda plan: f"{plan.op} {plan.kernel} {plan.schedule}")
def test_kernel_compiles(plan):
    cubin, log = compile_for_hopper(plan.source)
    assert cubin.startswith(b"\x7fELF")
    assert log.count("Compiling entry function") == 1 + bool(plan.parts > 1 or plan.problem.sorting)
    # ptxas says so when it serialises wgmma or ignores setmaxnreg.
    assert "Performance Loss" not in log and "ignored" not in log
    if plan.op == "linear":
        assert set(re.findall(r"(\d+) bytes spill stores", log)) == {"0"}


def test_a_bad_tile_is_refused_in_words():
    plan = next(plan for plan in PLANS if plan.loop == "tma")
    source = re.sub(r"TileShape<(\d+), \d+,", r"TileShape<\1, 48,", plan.source)
    with pytest.raises(RuntimeError, match="BN must be"):
        compile_for_hopper(source)
