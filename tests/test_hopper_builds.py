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

# Each row is built three ways, with the two dtypes taking turns.
PLANS = [
    plan
    for plan in catalogue.every_row(parse_chip("h100"))
    if (plan.problem.dtype == "float16") == (plan.op == "addmm")
]


@pytest.mark.parametrize("plan", PLANS, ids=lambda plan: f"{plan.op} {plan.schedule}")
def test_kernel_compiles(plan):
    cubin, log = compile_for_hopper(plan.source)
    assert cubin.startswith(b"\x7fELF")
    assert log.count("Compiling entry function") == (2 if plan.parts > 1 else 1)
    # ptxas says so when it serialises wgmma or ignores setmaxnreg.
    assert "Performance Loss" not in log and "ignored" not in log
    if plan.op == "linear":
        assert set(re.findall(r"(\d+) bytes spill stores", log)) == {"0"}


def test_a_bad_tile_is_refused_in_words():
    plan = next(plan for plan in PLANS if plan.loop == "tma")
    source = re.sub(r"TileShape<(\d+), \d+,", r"TileShape<\1, 48,", plan.source)
    with pytest.raises(RuntimeError, match="BN must be"):
        compile_for_hopper(source)
