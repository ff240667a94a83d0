"""No default `steel` plan spills at Apple's 128 registers, by NVIDIA's assembler. It needs no GPU.

`make check-registers` checks every kernel in one form, and the forms take turns. With
`ARGS="-k form"` it checks them all, which takes several times as long.
"""

import itertools
import sys

import mlx.core as mx
import pytest

import mlx_steelkit as sk
from bench.metal import defaults, judging, report, rows, sides
from mlx_steelkit.families.gemm import schedules

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs ptxas")

PRODUCTS, ATTENTIONS = defaults.products(), defaults.attentions()
NORMS = defaults.norms() + defaults.linears()


def planned(row, chip):
    return sides.plan_for(row.problem, chip)


def benchmarked():
    """One row for each kernel."""
    chip, found = defaults.CHIPS[0], {}
    for row in rows.tuned() + rows.held_out():
        found.setdefault(planned(row, chip).source, (row, chip))
    return list(found.values())


def in_turn():
    """Attention comes nearest to the limit, so it always has its widest head."""
    return [
        *(forms[turn % len(forms)] for turn, forms in enumerate(PRODUCTS + NORMS)),
        *(forms[turn % 3] for turn, forms in enumerate(ATTENTIONS)),
    ]


def losses():
    """The forward pass's kernel and the backward pass's first, with edges, in every tile."""
    found = {}
    for m, bits, dtype in itertools.product((7, 15, 31, 1021), (0, 4), (mx.bfloat16, mx.float32)):
        x, w = mx.zeros((m, 256), dtype), mx.zeros((4001, 256), dtype)
        w = sk.Quantized(*mx.quantize(w), 64, 4) if bits else w
        step = mx.grad(lambda x, w: sk.linear_cross_entropy(x, w, mx.arange(len(x))).sum())
        for chip in defaults.CHIPS:
            for plan in sk.explain(step, x, w, chip=chip.name)[:2]:
                if plan.loop == "staged":
                    key = plan.tile, bits, plan.problem.reduces
                    found.setdefault(key, (rows.Row("given", plan.problem), chip))
    return list(found.values())


def cases(pairs):
    def name(row, chip):
        plan = planned(row, chip)
        layout = " untransposed" * (plan.op in ("matmul", "quantized_matmul"))
        layout += " of the loss" * (plan.op == "linear_cross_entropy")
        return f"{row.name}{layout}: {plan.loop} {plan.tile}"

    return pytest.mark.parametrize(("row", "chip"), pairs, ids=[name(*pair) for pair in pairs])


def assert_no_spill(row, chip):
    table = report.of_registers([judging.registers(row, chip)])
    assert table.lines[1:]
    if table.misses:
        pytest.fail("; ".join(table.misses), pytrace=False)


SAMPLED = benchmarked() + in_turn() + losses()


@pytest.mark.parametrize("quantized", [False, True])
def test_sampled_forms_reach_every_table_row(quantized):
    plans = [planned(*pair) for pair in in_turn()[: len(PRODUCTS)]]
    reached = {plan.schedule[:3] for plan in plans if bool(plan.problem.format) == quantized}
    assert reached == {each[:3] for each in schedules.table_schedules(plans[0].chip, quantized)}


@cases(SAMPLED)
def test_sampled_form(row, chip):
    assert_no_spill(row, chip)


@cases([pair for forms in PRODUCTS + NORMS + ATTENTIONS for pair in forms if pair not in SAMPLED])
def test_other_form(row, chip):
    assert_no_spill(row, chip)
