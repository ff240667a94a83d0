"""`steelkit profile`."""

import importlib.util
import re
from pathlib import Path

import pytest

from mlx_steelkit.cli.profile import _amount
from tests.support.machines import a_mac, no_gpu
from tests.support.processes import python

ONE_ROW = "linear 1x4096x4096 --bits 4"


@pytest.fixture
def profile(steelkit):
    def run(line, status=0):
        with no_gpu():
            return steelkit(f"profile {line}", status=status)

    return run


def cells(text, title):
    (line,) = re.findall(rf"^{re.escape(title)}  +(.*)", text, re.MULTILINE)
    return re.split("  +", line)


def test_the_text_shows_the_figures_of_the_json(profile):
    report = profile(f"{ONE_ROW} --json")
    kit, mlx = report["kit"], report["mlx"]
    assert (report["chip"], mlx["name"].split()[0]) == ("m3-max", "qmv_fast")
    assert kit["streamed_bytes"] == mlx["streamed_bytes"] == 4096 * 4096 // 2
    assert kit["slots"] == sum(kit["launches"][0]["slots_by_class"].values())

    text = profile(ONE_ROW).out
    assert "not a Mac's timings" in text and report["notes"][0] in text
    ratio = f"{kit['slots'] / mlx['slots']:.2f}"
    assert cells(text, "issue slots") == [_amount(kit["slots"]), _amount(mlx["slots"]), ratio]
    assert cells(text, "bound by") == ["bandwidth", "bandwidth"]
    assert cells(text, "bandwidth")[:2] == [_amount(kit["seconds"], "s"), "█" * 16]
    assert 0 < len(cells(text, "issue")[1]) < 16
    assert cells(text, "float (1)")[0] == _amount(kit["instructions"]["float"])
    assert max(map(len, text.splitlines())) <= 80


@pytest.mark.sweep
def test_mlx_gets_its_best_kernel(profile):
    """Its own choice for 8 rows is qmv_wide."""
    report = profile("linear 8x4096x4096 --bits 4 --json")
    assert report["mlx"]["name"].startswith("qmv_mma")


def test_the_launches_of_a_plan_add_up(profile):
    report = profile("attention 1x4096x128 --bits 4 --json")
    launches = report["kit"]["launches"]
    assert len(launches) == 2 and "quantized cache" in report["notes"][-1]
    assert report["kit"]["seconds"] == sum(each["seconds"] for each in launches)


def test_the_kit_stands_alone_where_mlx_has_no_kernel(profile):
    line = "attention 1x64x64 --softcap 30"
    assert profile(f"{line} --json")["mlx"] is None
    text = profile(line).out
    assert "stands alone" in text and len(cells(text, "estimated time")) == 1


def test_a_mac_profiles_its_own_chip(steelkit):
    with a_mac("m1-pro"):
        assert "on m1-pro: 16 cores" in steelkit(f"profile {ONE_ROW}").out


@pytest.mark.sweep
def test_the_manuals_transcript(profile):
    page = (Path(__file__).parents[2] / "docs/profiling.md").read_text(encoding="utf-8")
    ((line, shown),) = re.findall(r"\$ steelkit profile (.*?)\n(.*?)```", page, re.DOTALL)
    assert profile(line).out.startswith(shown)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("linear 8x8x8 --chip h100", "models Apple's GPUs, not the h100"),
        ("linear 8x8x8 --chip a17", "but not of a17"),
        ("linear 8x64x96 --bits 4", "K must be a multiple of 64"),
        ("linear 8x2000000x2000000", "too large to profile"),
        ("attention 16x64x1024", "no kit kernel takes the head dims"),
    ],
)
def test_errors_come_before_any_work(profile, line, message):
    out, err = profile(line, status=1)
    assert message in err and not out and err.count("\n") == 1


def test_the_chart_survives_an_ascii_terminal():
    result = python("-m", "mlx_steelkit", "profile", *ONE_ROW.split(), PYTHONIOENCODING="ascii")
    assert result.returncode == 0 and "#" * 16 in result.stdout, result.stderr


def test_the_help_does_not_load_the_profiler():
    code = "import sys, mlx_steelkit.cli; print(*sys.modules)"
    loaded = set(python("-c", code).stdout.split())
    assert "mlx_steelkit.cli.profile" in loaded
    for heavy in ("mlx_steelkit.runtime.profiling", "mlx_steelkit.sim.profiler.pricing"):
        assert importlib.util.find_spec(heavy) and heavy not in loaded


@pytest.mark.parametrize(
    ("value", "unit", "text"),
    [(0, "B", "0"), (7, "", "7"), (999_600, "", "1M"), (82.66e-6, "s", "82.7 us"), (1, "B", "1 B")],
)
def test_amounts(value, unit, text):
    assert _amount(value, unit) == text
