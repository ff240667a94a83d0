"""Every Hopper kernel compiles, on any Linux machine: NVRTC needs no GPU."""

import importlib.util
import itertools
import re
import sys
from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn
import pytest

import mlx_steelkit as sk
from mlx_steelkit.core.chips import parse_chip
from mlx_steelkit.core.quantized import Format
from mlx_steelkit.families.attention import catalogue as attention
from mlx_steelkit.families.gemm import catalogue, examples, planner
from mlx_steelkit.families.gemm.linears.family import SeveralProducts
from mlx_steelkit.families.gemm.linears.problem import Linears
from mlx_steelkit.families.gemm.problem import Norm
from mlx_steelkit.families.rowwise.family import RowwiseKernels
from tests.support.nvrtc import compile_for_hopper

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


def quantized_rows():
    """Each once. Formats, dtypes and forms take turns."""
    by_row = itertools.groupby(catalogue.every_quantized_row(H100), lambda plan: plan.schedule[:3])
    groups = [list(group) for _, group in by_row]
    return [group[turn % len(group)] for turn, group in enumerate(groups)]


def largest_stages():
    """Eight bits in groups of 32 take the most shared memory: gated, and with groups along N."""
    widest = Format("affine", 8, 32)
    for op, transposed in (("gated_linear", True), ("quantized_matmul", False)):
        plans = {}
        for m, n in itertools.product((16, 32, 64, 128, 256, 4096), (256, 14336)):
            problem = examples.problem(
                op, (m, n, 1024), "bfloat16", format=widest, transposed=transposed
            )
            (plan,) = planner.plans(problem, H100)
            plans[plan.tile] = plan
        # The most of B, and the most of A.
        tiles = {max(plans, key=lambda t: (t.bk, t.bm)), max(plans, key=lambda t: (t.bm, t.bk))}
        yield from (plans[tile] for tile in sorted(tiles))


def quantized_wirings():
    """Sorted experts, and a LoRA."""
    plans = catalogue.every_quantized_wiring(H100)
    return [
        next(plan for plan in plans if plan.problem.sorting),
        next(plan for plan in plans if any(plan.problem.low_ranks)),
    ]


def losses():
    """A block's forward and backward products, plain, with a softcap and in 4 bits.

    Then a small block's.
    """

    def step(x, w, epilogue):
        targets = mx.zeros(len(x), mx.int32)
        return sk.linear_cross_entropy(x, w, targets, epilogue=epilogue).sum()

    x, plans = mx.zeros((4096, 2560), mx.bfloat16), []
    with sk.policy("kit"):
        for epilogue in (None, lambda y: 30 * mx.tanh(y / 30)):
            found = sk.explain(mx.grad(step), x, x, epilogue, chip="h100")
            plans += found[: 2 if epilogue else 3]
        plans += sk.explain(
            mx.grad(step), x, sk.Quantized(*mx.quantize(x), 64, 4), None, chip="h100"
        )
        return plans + sk.explain(step, x[:9], x[:1001], None, chip="h100")


def addends():
    """A bias before a deferred GELU, in a batch too, and LoRAs that mma.sync adds."""
    for op, sizes, options in (
        ("linear", (16384, 3072, 768), {"bias": True, "epilogue": nn.gelu}),
        ("linear", (2, 500, 3584, 768), {"bias": True, "epilogue": nn.gelu}),
        ("linear", (2048, 14336, 4096), {"rank": 8}),
        ("linear", (1000, 1600, 6400), {"bias": True, "rank": 19}),
        ("gated_linear", (1000, 6400, 1600), {"rank": 8}),
    ):
        yield from planner.plans(examples.problem(op, sizes, "bfloat16", **options), H100)


def residuals():
    """After a bias: a 16-bit one, which is staged in two pieces, and a float32 one in four."""
    x, w = mx.zeros((16384, 768), mx.bfloat16), mx.zeros((768, 768), mx.bfloat16)
    with sk.policy("kit"):
        for residual in (x, x.astype(mx.float32)):
            options = {"epilogue": mx.add, "operands": (residual,)}
            yield from sk.explain(sk.linear, x, w, w[0], **options, chip="h100")


def chosen_loops():
    """Streaming with addends, split and batched. Tall experts, and unaligned rows."""
    for op, sizes, dtype, group, options in (
        ("linear", (16, 14336, 4096), "float16", 64, {"bias": True}),
        ("linear", (16, 4096, 14336), "bfloat16", 64, {}),
        ("linear", (16, 14336, 4096), "bfloat16", 64, {"rank": 8}),
        ("linear", (12, 1, 14336, 4096), "bfloat16", 64, {"bias": True, "epilogue": nn.gelu}),
        ("gather_qmm", (128, 16384, 768, 2048), "bfloat16", 64, {}),
        ("linear", (4100, 4100, 4100), "bfloat16", None, {"bias": True, "epilogue": nn.gelu}),
    ):
        format = group and Format("affine", 4, group)
        yield from planner.plans(examples.problem(op, sizes, dtype, format=format, **options), H100)


def norms():
    """The loop for a few rows takes one: alone, gated, and with several weights."""
    normed = (
        replace(examples.problem(op, sizes, dtype, True, format=format), norm=Norm(1e-5, weighted))
        for op, sizes, dtype, format, weighted in (
            ("linear", (1, 131, 131), "float16", None, False),
            ("gated_linear", (1, 131, 131), "bfloat16", None, True),
            ("linear", (1, 14336, 4096), "bfloat16", Format("affine", 8, 32), True),
            ("linear", (3, 131, 384), "bfloat16", Format("nvfp4", 4, 16), False),
            ("gated_linear", (1, 14336, 4096), "bfloat16", Format("affine", 4, 64), True),
            ("linear", (1, 4096, 4096), "bfloat16", Format("affine", 4, 32), True),
            ("linear", (32, 4096, 4096), "bfloat16", Format("affine", 4, 64), True),
            ("linear", (32, 4096, 4096), "bfloat16", None, True),
            ("linear", (16, 4096, 4096), "float16", Format("affine", 4, 64), True),
            ("linear", (32, 4096, 4096), "bfloat16", Format("affine", 3, 32), True),
            ("gated_linear", (32, 14336, 4096), "bfloat16", None, True),
        )
    )
    family = SeveralProducts()
    qkv = family.example("linears", (1, 4096, 4096), "bfloat16", Format("affine", 4, 64))
    plans = [plan for each in normed for plan in planner.plans(each, H100)]
    bare = Linears(tuple(replace(each, norm=None) for each in qkv.members))
    return [*plans, *family.catalogue(H100), *family.plans(qkv, H100), *family.plans(bare, H100)]


PLANS = [
    *rows(),
    *catalogue.every_wiring(H100),
    *quantized_rows(),
    *largest_stages(),
    *quantized_wirings(),
    *losses(),
    *addends(),
    *residuals(),
    *chosen_loops(),
    *norms(),
    *RowwiseKernels().catalogue(H100),
]


def name(plan):
    return f"{plan.op} {plan.kernel} {plan.schedule} {plan.problem.slug}"


@pytest.mark.parametrize("plan", PLANS, ids=name)
def test_kernel_compiles(plan):
    cubin, log = compile_for_hopper(plan.source)
    assert cubin.startswith(b"\x7fELF")
    assert log.count("Compiling entry function") == 1 + (plan.parts > 1 or "sorted" in plan.kernel)
    # ptxas says so when it serialises wgmma or ignores setmaxnreg.
    assert "Performance Loss" not in log and "ignored" not in log
    # A softcap's derivative spills in the copy of the loop that serves odd strides.
    is_loss = plan.op == "linear_cross_entropy" and (
        plan.problem.reduces or "math::tanh" not in plan.kernels[0].config
    )
    if plan.op in ("linear", "linears") or plan.loop == "rowwise" or is_loss:
        assert set(re.findall(r"(\d+) bytes spill stores", log)) == {"0"}


@pytest.mark.parametrize("plan", attention.every_tile(H100), ids=str)
def test_attention_compiles(plan):
    cubin, log = compile_for_hopper(plan.source)
    assert cubin.startswith(b"\x7fELF")
    assert "Performance Loss" not in log and "ignored" not in log


def test_a_bad_tile_is_refused_in_words():
    plan = next(plan for plan in PLANS if plan.loop == "tma")
    source = re.sub(r"TileShape<(\d+), \d+,", r"TileShape<\1, 40,", plan.source)
    with pytest.raises(RuntimeError, match="BN must be"):
        compile_for_hopper(source)
