"""MLX's own attention kernels, known to work on Macs, give right results in the simulator."""

import pytest

from mlx_steelkit import sim
from mlx_steelkit.core.chips import parse_chip
from mlx_steelkit.families.attention import baselines
from tests.support.attention_cases import arguments, form, sized
from tests.support.attention_reference import Reference
from tests.support.harness import UNIT_ROUNDOFF

CASES = [
    ("steel", "m3-max", sized(form("float32", 64), 2, 2, 1, 43, 75)),
    ("steel", "m1", sized(form("float16", 128), 1, 4, 2, 70, 141, causal=True, window=50)),
    ("nax", "m5-max", sized(form("bfloat16", 64), 2, 2, 1, 43, 75)),
    ("nax", "m5-max", sized(form("float16", 128), 1, 4, 2, 70, 141, causal=True, window=50)),
    ("nax_dsplit", "m5-max", sized(form("bfloat16", 256), 1, 2, 1, 70, 141, causal=True)),
    ("vector", "m3-max", sized(form("float16", 128), 2, 4, 2, 3, 141, causal=True)),
    (
        "vector_2pass",
        "m3-max",
        sized(form("float16", 64), 2, 2, 1, 2, 1100, causal=True, window=999),
    ),
]


def assert_right(run, chip, problem):
    given, choice = arguments(problem), baselines.choose(parse_chip(chip), problem)
    result = baselines.attention(run, problem, given["q"], given["k"], given["v"], choice)
    reference = Reference(**given)
    # The first of two passes rounds its sums.
    partial = UNIT_ROUNDOFF[result.dtype] * reference.p.exact @ reference.v.size
    reference.out.widened(partial * (choice.parts > 1)).check(result)
    return choice.algorithm


@pytest.mark.sweep(keep=["^steel", "^vector"])
@pytest.mark.parametrize(("algorithm", "chip", "problem"), CASES, ids=str)
def test_stock_attention(algorithm, chip, problem):
    assert assert_right(sim.Run(), chip, problem) == algorithm


@pytest.mark.sweep
def test_nax_attention_is_right_under_the_m5_layout_alone():
    with pytest.raises(AssertionError, match="elements are off"):
        assert_right(sim.Run(fragment_layout="m1-m4"), *CASES[2][1:])


def test_steel_attention_counts_follow_from_its_tile():
    run, strips = sim.Run(), 4
    assert_right(run, "m3-max", sized(form("float16", 64), 1, 1, 1, 128, 128, causal=True))
    counters, blocks, block_bytes = (
        run.launches[0].counters,
        strips * (strips + 1) // 2,
        32 * 64 * 2,
    )
    assert counters.device_read == (strips + 2 * blocks) * block_bytes
    assert counters.device_written == strips * block_bytes
    assert counters.mma_flops == blocks * 2 * (2 * 32 * 32 * 64)
