"""The kit's plans multiply and stream no more than MLX's, and fusion and sparsity save work."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

import mlx_steelkit as sk
from bench.metal.rows import LLAMA, MXFP4, Q4, QWEN_MOE, attention, experts, linear
from bench.metal.sides import plan_for
from mlx_steelkit.core.chips import parse_chip
from mlx_steelkit.core.schedule import Schedule, Tile
from mlx_steelkit.families.gemm.examples import problem
from mlx_steelkit.families.gemm.problem import Gathering
from mlx_steelkit.runtime.plan import Plan
from mlx_steelkit.runtime.profiling import as_baseline, profiled
from mlx_steelkit.runtime.registry import family_of
from tests.support.formats import exact_weight
from tests.support.machines import edited_header

LIMIT = 1.05
TWO_HEADS = LLAMA._replace(heads=2, kv_heads=1)
PICKS = Gathering("uint32", "uint32", a_batch=(3,), b_batch=(4,))

# Each names the kernel that MLX's host code picks.
CASES = [
    ("gemm", "m3-max", linear(1024, 2048, 512)),
    ("gemm", "m2", problem("matmul", (67, 131, 45), "float32")),
    ("split_k", "m3-max", linear(16, 4096, 4096)),
    ("gemv", "m3-max", linear(1, 4096, 4096)),
    ("gemv_wide", "m3-max", linear(4, 4096, 4096)),
    ("nax_gemm", "m5-max", linear(1024, 2048, 512)),
    ("nax_split_k", "m5-max", linear(128, 1024, 4096)),
    ("qmv_fast", "m3-max", linear(1, 4096, 4096, Q4)),
    ("qmv_fast", "m3-max", linear(1, 4096, 4096, MXFP4)),
    ("qmv", "m3-max", linear(1, 1536, 576, Q4)),
    ("qmv_wide", "m3-max", linear(4, 4096, 4096, Q4)),
    ("qmm_t_splitk", "m3-max", linear(16, 1024, 4096, Q4)),
    ("qmm_t", "m3-max", linear(1024, 2048, 512, Q4)),
    ("qmm_t_nax", "m5-max", linear(1024, 2048, 512, MXFP4)),
    ("gather_qmv_fast", "m3-max", experts(QWEN_MOE, 1, Q4, down=False)),
    ("block_masked_gemm", "m3-max", problem("block_masked_mm", (256, 256, 512), "bfloat16")),
    ("gather_mm", "m3-max", replace(problem("matmul", (5, 67, 70, 200), "bfloat16"), wiring=PICKS)),
    ("steel", "m3-max", attention(TWO_HEADS, 512, 512)),
    ("nax", "m5-max", attention(TWO_HEADS, 512, 512)),
    ("vector", "m3-max", attention(LLAMA, 1, 512)),
    ("vector_2pass", "m3-max", attention(LLAMA, 1, 8192)),
]
# Uneven experts and segments leave a share of every last tile empty, so these take MLX's tile.
UNEVEN = [
    ("m3-max", problem("gather_mm", (3, 100, 128, 1024), "bfloat16"), (16, 64, 16, 1, 2)),
    ("m5-max", problem("gather_mm", (3, 100, 128, 1024), "bfloat16"), (32, 128, 128, 1, 4)),
    ("m3-max", problem("segmented_mm", (3, 64, 128, 600), "bfloat16"), (64, 64, 16, 2, 2)),
    ("m5-max", problem("segmented_mm", (3, 64, 128, 600), "bfloat16"), (64, 64, 128, 2, 2)),
]


def assert_within_limit(plan, theirs):
    kit, mlx = (profiled(way, plan.chip) for way in (as_baseline(plan), theirs))
    assert 0 < kit.streamed_bytes <= LIMIT * mlx.streamed_bytes, "bytes"
    if mlx.mma_flops:  # MLX's vector kernels use no matrices
        assert 0 < kit.mma_flops <= LIMIT * mlx.mma_flops, "MMA work"


@pytest.mark.sweep(keep=["^qmv_fast"])
@pytest.mark.parametrize(("kernel", "chip", "posed"), CASES, ids=str)
def test_default_plan(kernel, chip, posed):
    chip = parse_chip(chip)
    theirs = family_of(posed).baselines(posed, chip)[0]
    assert theirs.name.split()[0] == kernel
    assert_within_limit(plan_for(posed, chip), theirs)


@pytest.mark.sweep
@pytest.mark.parametrize(("chip", "posed", "tile"), UNEVEN, ids=str)
def test_uneven_work(chip, posed, tile):
    loop = ("nax", "fragments") if chip == "m5-max" else ("steel", "staged")
    chip, schedule = parse_chip(chip), Schedule(*loop, Tile(*tile))
    (theirs,) = family_of(posed).baselines(posed, chip)
    assert theirs.name.endswith(str(schedule.tile))
    assert_within_limit(Plan(posed, chip, schedule, ""), theirs)


@pytest.mark.sweep
def test_the_limit_can_be_passed():
    """In bytes, by a tile that is too short for the rows. In MMA work, by twice the rows."""
    chip, short = parse_chip("m3-max"), Schedule("steel", "staged", Tile(16, 32, 32, 1, 2))
    many, few = linear(1024, 4096, 4096), linear(16, 4096, 4096)
    with pytest.raises(AssertionError, match="bytes"):
        assert_within_limit(Plan(many, chip, short, ""), family_of(many).baselines(many, chip)[0])
    with pytest.raises(AssertionError, match="MMA work"):
        assert_within_limit(
            plan_for(replace(few, m=32), chip), family_of(few).baselines(few, chip)[0]
        )


def zeros(*shape):
    return mx.zeros(shape, mx.bfloat16)


def weight(n, k, format):
    return exact_weight(format, (n, k)).quantized(mx.bfloat16) if format else zeros(n, k)


@pytest.mark.sweep(keep=["m3-max"])
@pytest.mark.parametrize(
    ("chip", "gated", "format"),
    [("m3-max", False, None), ("m5-max", False, Q4), ("m5-max", True, None), ("m3-max", True, Q4)],
    ids=str,
)
def test_a_fused_layer_is_one_launch_that_writes_only_its_result(chip, gated, format):
    x, w, residual = zeros(64, 64), weight(128, 64, format), zeros(64, 128)

    def layer():
        if gated:
            return sk.gated_linear(x, w, w)
        return sk.linear(
            x, w, zeros(128), epilogue=lambda y, r: mx.tanh(y) + r, operands=[residual]
        )

    (launch,) = sk.profile(layer, chip=chip)
    assert launch.counters.device_written == residual.nbytes


def share_of_dense_work(chip, block):
    """With a quarter of the left operand's blocks."""
    m, n, k = 128, 192, 256
    places = np.random.default_rng(0).permutation(m * k // block**2).reshape(m // block, -1)
    mask = mx.array(places < places.size / 4)
    (launch,) = sk.profile(
        sk.block_masked_mm, zeros(m, k), zeros(k, n), block, mask_lhs=mask, chip=chip
    )
    return launch.counters.mma_flops / (2 * m * n * k)


@pytest.mark.sweep(keep=["m3-max"])
@pytest.mark.parametrize(("chip", "block"), [("m3-max", 64), ("m5-max", 32)])
def test_masked_blocks_are_not_multiplied(chip, block):
    assert 0 < share_of_dense_work(chip, block) <= 0.3


def test_a_kernel_that_skips_no_block_shows():
    with edited_header("kernels/masked.h", "inside && factor(tile, mine) != 0", "inside"):
        assert share_of_dense_work("m3-max", 64) == 1


@pytest.mark.sweep(keep=["m3-max"])
@pytest.mark.parametrize(
    ("chip", "rows", "format"),
    [*(("m3-max", rows, Q4) for rows in (1, 4, 32)), ("m5-max", 17, MXFP4), ("m5-max", 32, MXFP4)],
    ids=str,
)
def test_up_to_32_rows_read_the_codes_once(chip, rows, format):
    posed, chip = linear(rows, 64, 512, format), parse_chip(chip)
    kit = profiled(as_baseline(plan_for(posed, chip)), chip)
    assert 1 <= kit.streamed_bytes / posed.operands()["b"].nbytes <= 1.1
