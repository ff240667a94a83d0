"""Each of MLX's kernels, as the profiler launches it, solves the kit's problem."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

import mlx_steelkit as sk
from bench.metal.rows import MXFP4, Q4, Model, experts, linear
from mlx_steelkit import sim
from mlx_steelkit.core.chips import parse_chip
from mlx_steelkit.core.quantized import Format
from mlx_steelkit.families.gemm.baselines.choices import baselines
from mlx_steelkit.families.gemm.examples import problem
from mlx_steelkit.families.gemm.problem import Gathering, Masking, Segmenting
from mlx_steelkit.families.gemm.samples import random_operands
from mlx_steelkit.runtime.registry import family_of
from tests.support.attention_cases import arguments, form, sized
from tests.support.attention_reference import Reference
from tests.support.formats import NVFP4, Coded, integers
from tests.support.harness import UNIT_ROUNDOFF, assert_within, f64

MOE = Model(width=512, hidden=64, heads=0, kv_heads=0, head_dim=0, experts=3, chosen=2)


def posed(op, *sizes, **options):
    return problem(op, sizes, "bfloat16", **options)


THREE_MASKS = replace(
    posed("block_masked_mm", 64, 96, 128), wiring=Masking(32, "bool", "bool", "bool")
)
PICKED = replace(posed("matmul", 5, 67, 70, 200), wiring=Gathering("uint32", "uint32", (3,), (4,)))
PRODUCTS = [
    ("m3-max", linear(1, 24, 200), "gemv"),
    ("m3-max", linear(1, 1, 1), "gemv"),
    ("m3-max", linear(4, 40, 512), "gemv_wide gemm split_k"),
    ("m2", posed("matmul", 67, 131, 45), "gemm"),
    ("m5-max", linear(16, 64, 256), "nax_split_k nax_gemm nax_thin"),
    ("m3-max", linear(1, 16, 512, Q4, gated=True), "qmv_fast"),
    ("m3-max", linear(1, 5, 64, Format("affine", 3, 64)), "qmv"),
    ("m3-max", linear(1, 16, 512, NVFP4), "qmv_fast"),
    ("m5-max", linear(4, 32, 512, Q4), "qmv_wide qmv_mma qmv_nax"),
    ("m5-max", linear(4, 32, 512, MXFP4), "qmv_wide qmv_mma qmv_nax"),
    ("m3-max", linear(20, 64, 256, Q4), "qmm_t_splitk qmm_t"),
    ("m3-max", linear(40, 64, 32, MXFP4), "qmm_t"),
    ("m5-max", linear(40, 64, 512, Q4), "qmm_t_splitk qmm_t_nax qmm_t_nax_splitk"),
    ("m3-max", experts(MOE, 1, Q4, down=False), "gather_qmv_fast"),
    ("m3-max", experts(MOE, 1, MXFP4, down=True), "gather_qmv"),
    ("m3-max", experts(MOE, 30, Q4, down=False), "gather_qmm_rhs"),
    ("m3-max", posed("gather_qmm", 20, 64, 512), "gather_qmm_rhs"),
    ("m5-max", experts(MOE, 30, MXFP4, down=False), "gather_qmm_rhs_nax"),
    ("m3-max", posed("block_masked_mm", 128, 64, 256), "block_masked_gemm"),
    ("m3-max", THREE_MASKS, "block_masked_gemm"),
    ("m3-max", posed("matmul", 2, 67, 70, 200), "gather_mm"),
    ("m3-max", PICKED, "gather_mm"),
    *((chip, posed("gather_mm", 3, 100, 128, 256), "gather_mm_rhs") for chip in ("m2", "m5")),
    *((chip, posed("segmented_mm", 3, 64, 128, 600), "segmented_mm") for chip in ("m2", "m5")),
]


def operands(p):
    """Small whole numbers, and weights that are exact, so float32 sums lose nothing."""
    arrays = dict(zip(p.operands(), random_operands(p), strict=True))
    for seed, role in enumerate(("a",) if p.format else ("a", "b")):
        arrays[role] = mx.array(integers(arrays[role].shape, seed)).astype(mx.bfloat16)
    return arrays


def expected(p, arrays, side):
    a, b, wiring = f64(arrays["a"]), arrays[side], p.wiring
    if p.format:
        parts = arrays[f"{side}_scales"], arrays.get(f"{side}_biases")
        b = Coded.of(sk.Quantized(b, *parts, p.format.group, p.format.bits, p.format.mode)).values
    b = (b if p.format else f64(b)).swapaxes(-1, -2 if p.weight else -1)
    if isinstance(wiring, Masking):
        block = np.ones((wiring.block,) * 2)
        out, lhs, rhs = (
            np.kron(np.array(arrays[role]), block) if role in arrays else 1
            for role in ("mask_out", "mask_lhs", "mask_rhs")
        )
        return (a * lhs) @ (b * rhs) * out
    if isinstance(wiring, Segmenting):
        return np.stack([a[:, i:j] @ b[i:j] for i, j in arrays["segments"].tolist()])
    if isinstance(wiring, Gathering):
        a = a[np.array(arrays["lhs"])] if wiring.lhs else a
        b = b.reshape(-1, p.k, p.n)[np.array(arrays["rhs"])]
    return a @ b


def kinds(ways):
    return " ".join(dict.fromkeys(way.name.split()[0] for way in ways))


@pytest.mark.sweep(keep=["-gemv$", "qmv_fast", "gather_mm$"])
@pytest.mark.parametrize(("chip", "p", "kernels"), PRODUCTS, ids=str)
def test_products(chip, p, kernels):
    ways, arrays = baselines(p, parse_chip(chip)), operands(p)
    assert kinds(ways) == kernels
    for way in ways:
        # Some of MLX's kernels race harmlessly, which a checked run would stop.
        results = way.launch(sim.Run(checked=False), arrays)
        for result, (side, _) in zip(results, p.sides, strict=True):
            exact = expected(p, arrays, side).reshape(result.shape)
            assert exact.any()
            assert_within(result, exact, UNIT_ROUNDOFF[mx.bfloat16] * abs(exact))


@pytest.mark.sweep(keep=["steel"])
@pytest.mark.parametrize(
    ("chip", "p", "kernels"),
    [
        ("m3-max", sized(form("float16", 64), 1, 8, 1, 1, 300), "vector vector_2pass vector_gqa"),
        ("m5-max", sized(form("float16", 80), 1, 2, 1, 43, 75, causal=True), "steel"),
        ("m5-max", sized(form("bfloat16", 64), 2, 2, 1, 43, 75), "nax"),
    ],
    ids=str,
)
def test_attention(chip, p, kernels):
    ways, given = family_of(p).baselines(p, parse_chip(chip)), arguments(p)
    assert kinds(ways) == kernels
    reference = Reference(**given)
    for way in ways:
        (result,) = way.launch(sim.Run(checked=False), given)
        # The first of two passes rounds its sums.
        partial = UNIT_ROUNDOFF[result.dtype] * reference.p.exact @ reference.v.size
        reference.out.widened(partial * (" in " in way.name)).check(result)


def test_a_quantized_cache_is_set_beside_a_dense_one():
    dense, chip = sized(form("bfloat16", 64), 1, 4, 1, 1, 300), parse_chip("m3-max")
    ways = family_of(dense).baselines(replace(dense, key_format=Q4, value_format=Q4), chip)
    assert {way.problem for way in ways} == {dense}
