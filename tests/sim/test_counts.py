"""Under MLX's tile and algorithm, the kit moves and multiplies no more than MLX does."""

import mlx.core as mx
import numpy as np
import pytest

from bench.counts import dense, quantized, report, targets, wirings
from bench.counts.measure import count, count_all
from bench.counts.quantized import MXFP4, Q4
from formats import Coded
from harness import assert_product, assert_within, f64
from machines import edited_header
from mlx_steelkit import sim

DENSE = {
    "gemm": dense.row("m3-max", 128, 192, 64, "bfloat16", "nt"),
    "ragged": dense.row("m2", 67, 131, 45, "float32", "nn"),
    "split_k": dense.row("m3-max", 16, 64, 512, "bfloat16", "nt"),
    "gemv": dense.row("m3-max", 1, 64, 512, "bfloat16", "nt"),
    "gemv_wide": dense.row("m3-max", 4, 32, 512, "bfloat16", "nt"),
    "nax_gemm": dense.row("m5-max", 67, 131, 45, "bfloat16", "nn"),
    "nax_split_k": dense.row("m5-max", 64, 64, 512, "bfloat16", "nt"),
}
# MLX splits K unless there are hundreds of tiles, or K is one group.
QUANTIZED = [
    ("qmv_fast", "m3-max", 1, 16, 512, Q4),
    ("qmv_fast", "m3-max", 1, 16, 512, MXFP4),
    ("qmv", "m3-max", 1, 16, 576, Q4),
    ("qmv_wide", "m3-max", 4, 16, 512, Q4),
    ("qmv_wide", "m3-max", 4, 16, 512, MXFP4),
    ("qmm_split_k", "m3-max", 16, 64, 256, Q4),
    ("qmm", "m3-max", 64, 64, 64, Q4),
    ("qmm", "m3-max", 64, 4128, 64, MXFP4),
    ("nax_qmm", "m5-max", 64, 128, 64, Q4),
    ("nax_qmm", "m5-max", 64, 4160, 64, MXFP4),
]


def assert_within_limit(row):
    kit, stock = count_all(row.kit), count_all(row.stock)
    assert 0 < kit.device_bytes <= 1.05 * stock.device_bytes
    assert kit.mma_flops <= 1.05 * stock.mma_flops
    if row.regular:
        assert (count(row.kit), count(row.stock)) == (kit, stock), "sampling is exact"


@pytest.mark.parametrize(("name", "row"), DENSE.items(), ids=DENSE)
def test_dense(name, row):
    """test_calibration.py checks the results of these stock kernels."""
    assert row.choice.split()[0] == {"ragged": "gemm"}.get(name, name)
    assert_within_limit(row)


@pytest.mark.parametrize(("name", "chip", "m", "n", "k", "format"), QUANTIZED, ids=str)
def test_quantized(name, chip, m, n, k, format):
    row = quantized.row(chip, m, n, k, format)
    assert row.choice.split()[0] == name
    x, w = quantized.operands(m, n, k, format)
    weight = mx.array(Coded.of(w).values.T.astype(np.float32))
    for work in (row.stock, row.kit):
        assert_product(work(sim.Run()), x, weight)
    assert_within_limit(row)


def assert_wiring(row, kernel, expected):
    """The operands are small whole numbers, so only the result's rounding is allowed."""
    run = sim.Run()
    for result in (row.stock(sim.Run()), row.kit(run)):
        assert_within(result, expected, 2.0**-8 * abs(expected))
    assert run.launches[-1].plan.kernel == kernel
    assert row.choice == f"{run.launches[-1].plan.layer} {run.launches[-1].plan.tile}"
    assert_within_limit(row)


def matrix(*shape):
    return f64(wirings.matrix(*shape))


@pytest.mark.parametrize(("block", "all_three"), [(64, False), (32, True)])
def test_masked(block, all_three):
    def mask(rows, cols, density):
        blocks = wirings.mask(rows // block, cols // block, density)
        return np.kron(np.array(blocks), np.ones((block, block)))

    a, b = matrix(128, 256), matrix(256, 192)
    if all_three:
        expected = (a * mask(128, 256, 0.5)) @ (b * mask(256, 192, 0.5)) * mask(128, 192, 0.5)
    else:
        expected = (a * mask(128, 256, 0.25)) @ b
    assert_wiring(wirings.masked("m3-max", 128, 192, 256, block, all_three), "masked", expected)


def test_gather():
    lhs, rhs = map(np.array, wirings.picks(5))
    expected = matrix(3, 67, 200)[lhs] @ matrix(4, 200, 70)[rhs]
    assert_wiring(wirings.gather("m3-max", 5, 67, 70, 200), "gather", expected)


@pytest.mark.parametrize("chip", ["m3-max", "m5-max"])
def test_sorted_gather(chip):
    cuts, a, b = wirings.uneven(100, 3), matrix(100, 1024), matrix(3, 1024, 128)
    expected = np.concatenate([a[cuts[i] : cuts[i + 1]] @ b[i] for i in range(3)])
    assert_wiring(wirings.sorted_gather(chip, 3, 100, 128, 1024), "sorted_gather", expected)


@pytest.mark.parametrize("chip", ["m3-max", "m5-max"])
def test_segmented(chip):
    cuts, a, b = wirings.uneven(600, 3), matrix(64, 600), matrix(600, 128)
    parts = [slice(*cuts[i : i + 2]) for i in range(3)]
    expected = np.stack([a[:, part] @ b[part] for part in parts])
    assert_wiring(wirings.segmented(chip, 3, 64, 128, 600), "segmented", expected)


TARGETS = [
    targets.fusion("m3-max", False, 64, 128, 64),
    targets.fusion("m5-max", False, 64, 128, 64, Q4),
    targets.fusion("m5-max", True, 64, 128, 64),
    targets.fusion("m3-max", True, 64, 128, 64, Q4),
    targets.sparsity("m3-max", 128, 192, 256, 64),
    targets.sparsity("m5-max", 128, 192, 256, 32),
    targets.weight_reads("m3-max", (1, 4, 32), 64, 512, Q4),
    targets.weight_reads("m5-max", (17, 32), 64, 512, MXFP4),
]


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
def test_target_is_met(target):
    counted, met = target.measure()
    assert met, counted


def test_targets_can_be_missed():
    split_k = targets.fusion("m3-max", False, 16, 64, 512)
    assert split_k.measure()[0].startswith("2 launches") and not split_k.measure()[1]
    two_tiles = targets.weight_reads("m3-max", (1, 128), 64, 64, Q4)
    assert two_tiles.measure() == ("codes 2.00, scales 2.00, biases 2.00", False)
    with edited_header("kernels/masked.h", "inside && factor(tile, mine) != 0", "inside"):
        assert targets.sparsity("m3-max", 128, 192, 256, 64).measure() == ("100.0%", False)


def test_exit_status_follows_the_limit_and_the_targets(monkeypatch, capsys):
    row = DENSE["gemm"]
    twice = row._replace(name="twice", kit=lambda run: (row.kit(run), row.kit(run)))
    monkeypatch.setattr(report, "FAMILIES", {"Dense": [row, twice]})
    monkeypatch.setattr(targets, "TARGETS", [targets.Target("never", "", lambda: ("", False))])
    assert report.main(["--only", row.name]) == 0
    assert report.main(["--only", "dense"]) == 1
    assert capsys.readouterr().out.endswith("MMA work: twice\n")
    assert report.main(["--only", "targets"]) == 1
    assert capsys.readouterr().out.endswith("Target missed: never\n")
