"""`steelkit doctor`."""

import re
from unittest import mock

import pytest

from mlx_steelkit.cli import doctor
from mlx_steelkit.core.chips import parse_chip
from mlx_steelkit.families import FAMILIES
from mlx_steelkit.families.gemm.tables import QUANTIZED_LOOPS
from tests.support.machines import a_mac, no_gpu


def checklist(chip):
    return [plan for family in FAMILIES for plan in family.checklist(chip)]


@pytest.mark.sweep
def test_doctor_checks_every_kind_of_kernel(steelkit):
    with a_mac("m3-max"):
        report = steelkit("doctor --json")
    assert not report["simulated"] and report["machine"]["chip"] == "m3-max"
    assert report["layers"]["steel"] == "available"
    assert "neural accelerators" in report["layers"]["nax"]
    kernels = {check["kernel"] for check in report["checks"]}
    assert kernels == {
        *("fused", "split_k", "gemv", "gemv_split_k", "gated_fused", "gated_gemv"),
        *("masked", "gather", "sorted_gather", "segmented", "fused_loss", "linears"),
        *("rope", "top_k", "weighted_sum", "paged_attention", "paged_attention_decode_split"),
        *(f"attention{name}" for name in ("", "_decode", "_decode_split", "_dq", "_dkv")),
    }
    products = [check for check in report["checks"] if "attention" not in check["op"]]
    quantized = [check for check in products if len(check["problem"].split("float")[1]) > 2]
    assert {check["loop"] for check in quantized} == {"gemv", "fragments", "staged"}
    assert len({check["problem"].split()[-1] for check in quantized}) == 5
    assert ["lora"] in [check["extras"] for check in quantized]


@pytest.mark.parametrize("chip", ["m1", "m5-max", "h100"])
def test_doctors_rows_are_distinct(steelkit, chip):
    passing = mock.patch("mlx_steelkit.cli.doctor._failure", return_value=None)
    with a_mac(chip, "27"), passing:
        rows = re.findall(r"^\w+ .* ok$", steelkit("doctor").out, re.MULTILINE)
    assert len(set(rows)) == len(checklist(parse_chip(chip, "27")))
    assert any(", traced" in row for row in rows)
    for layer, loops in QUANTIZED_LOOPS.items():
        for loop in loops if any(row.startswith(layer) for row in rows) else ():
            assert any(re.match(f"{layer} .* {loop} .*(affine|fp[48])", row) for row in rows)


def test_doctor_reports_a_broken_kernel(steelkit, wrong_sums):
    plans = [plan for plan in checklist(parse_chip("m1")) if plan.parts == 1]
    staged = next(plan for plan in plans if plan.loop == "staged")
    few = mock.patch.object(doctor, "FAMILIES", [mock.Mock(checklist=lambda _: [plans[0], staged])])
    with no_gpu(), few, wrong_sums():
        printed = steelkit("doctor --chip m1", status=1)
    assert "in the simulator" in printed.out and "1 of 2 checks passed" in printed.out
    assert re.search(r"staged .* FAILED", printed.out) and "results were wrong" in printed.out
    assert "[2/2] checking" in printed.err
