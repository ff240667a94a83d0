"""The stock route against float64, with operands and cotangents in every layout.

MLX picks kernels by strides, and some of them are wrong for some, so this matters most on a GPU.
"""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

import mlx_steelkit as sk
from tests.support.attention_cases import LAYOUTS, PLAIN, WITH_LSE, arguments, on_stock, sized
from tests.support.attention_reference import Reference
from tests.support.harness import f64, needs_gpu, normal
from tests.support.layouts import stored
from tests.support.transform_cases import EVERY, Case
from tests.support.transforms import whole_numbers

everywhere = pytest.mark.parametrize(
    "device", [pytest.param(mx.cpu, id="cpu"), pytest.param(mx.gpu, id="gpu", marks=needs_gpu)]
)

# On CUDA, MLX has a backward kernel only for a multiple of 128 queries.
TRAINING = sized(PLAIN, 2, 4, 2, 128, 128, causal=True)
PROBLEMS = {
    "causal": TRAINING,
    "ragged": replace(TRAINING, queries=37, keys=70, causal=False),
    "window": replace(TRAINING, window=40),
    "boolean mask": replace(TRAINING, mask="bool"),
    "added mask": replace(TRAINING, mask="bfloat16"),
    "sinks": replace(TRAINING, sinks=True),
    "decoding": replace(TRAINING, queries=1, keys=300),
    "masked decoding": replace(TRAINING, queries=1, keys=300, causal=False, mask="bool"),
    "speculating": replace(TRAINING, queries=2, keys=300),
    "unfused": sized(WITH_LSE, 2, 4, 2, 20, 33, softcap=3.0, has_lse=False),
}
ATTENTION_LAYOUTS = LAYOUTS | {
    "shared by heads": lambda x: mx.broadcast_to(x[:, :1], x.shape),
    "one value": lambda x: mx.broadcast_to(x[0, 0, 0, 1], x.shape),
}


def assert_attention(given, cotangent):
    moved = [x for x in ("q", "k", "v", "mask", "sinks") if isinstance(given.get(x), mx.array)]
    moved = [role for role in moved if given[role].dtype != mx.bool_]

    def attend(*arrays):
        return sk.scaled_dot_product_attention(**given | dict(zip(moved, arrays, strict=True)))

    primals = [given[role] for role in moved]
    with on_stock() as plans:
        (result,), found = mx.vjp(attend, primals, [cotangent])
        mx.eval(result, found)
        reference = Reference(**given, plans=plans)
        reference.check(attend(*primals))
    reference.check(result)
    expected = reference.gradients(cotangent, reference.deltas(cotangent, out=result))
    for role, gradient in zip(moved, found, strict=True):
        expected[role].rounded(gradient.dtype).check(gradient)
        # The bounds above allow for the worst case, which is far from the usual one.
        exact = expected[role].exact
        assert np.linalg.norm(f64(gradient) - exact) <= 0.1 * max(np.linalg.norm(exact), 30), role


@pytest.mark.sweep(
    keep=[
        "causal-transposed-q",
        "ragged-stepped",
        "window-cache slice-k",
        "boolean mask-reversed-k",
        "added mask-one value",
        "sinks-odd offset",
        "decoding-shared by heads-k",
        "unfused-batch inside",
    ]
)
@pytest.mark.parametrize("roles", ["cotangent", "q", "k v mask"])
@pytest.mark.parametrize("layout", ATTENTION_LAYOUTS)
@pytest.mark.parametrize("name", PROBLEMS)
@everywhere
def test_attention(device, name, layout, roles):
    problem = PROBLEMS[name]
    if device == mx.cpu:  # where no size picks another kernel
        problem = replace(problem, queries=min(problem.queries, 12), keys=12)
    with mx.stream(device):
        given = arguments(problem)
        given["cotangent"] = normal(given["q"].shape, given["q"].dtype, 9)
        for role in roles.split():
            if isinstance(given.get(role), mx.array):
                given[role] = ATTENTION_LAYOUTS[layout](given[role])
        cotangent = given.pop("cotangent")
        assert_attention(given, cotangent)


PRODUCTS = EVERY | {
    f"batch of {m}x{n}x{k}": Case(sk.matmul, mx.matmul, [(3, m, k), (3, k, n)])
    for m, n, k in ((1, 10, 64), (10, 1, 64), (10, 12, 1))
}
PRODUCTS["batch of rows by weights"] = Case(
    lambda a, b: sk.matmul(a, b.swapaxes(1, 2)),
    lambda a, b: a @ b.swapaxes(1, 2),
    [(3, 1, 64), (3, 10, 64)],
)
PRODUCT_LAYOUTS = ("transposed", "batch inside", "odd offset", "stepped", "broadcast")
PRODUCT_LAYOUTS += ("reversed", "reversed batch")


@pytest.mark.sweep(keep=["cpu-linear", "gather both", "segmented", "affine", "gated"])
@pytest.mark.parametrize("case", PRODUCTS)
@everywhere
def test_products(device, case):
    """Whole numbers, so that float32 gives the exact results, as float64 would."""
    kit, plain, shapes, slack = PRODUCTS[case]
    usual = whole_numbers(shapes, dtype=mx.float16)
    with mx.stream(mx.cpu):
        usual += whole_numbers([plain(*(x.astype(mx.float32) for x in usual)).shape], 1, mx.float16)
    wrong = []
    for layout in PRODUCT_LAYOUTS:
        for of_operands, of_cotangent in ((layout, "contiguous"), ("contiguous", layout)):
            with mx.stream(device), on_stock() as plans:
                arrays = [stored(x, of_operands) for x in usual[:-1]]
                cotangent = stored(usual[-1], of_cotangent)
                results, gradients = mx.vjp(kit, arrays, [cotangent])
                found = [f64(x) for x in (kit(*arrays), *results, *gradients)]
            assert {plan.layer for plan in plans} == {"stock"}
            with mx.stream(mx.cpu):
                *wide, seed = (mx.array(f64(x), mx.float32) for x in (*arrays, cotangent))
                results, gradients = mx.vjp(plain, wide, [seed])
                expected = [f64(x) for x in (*results, *results, *gradients)]
            for i, (x, wanted) in enumerate(zip(found, expected, strict=True)):
                assert x.shape == wanted.shape
                if not (abs(x - wanted) <= slack * abs(wanted).max(initial=0)).all():
                    wrong.append(f"array {i}: operands {of_operands}, cotangent {of_cotangent}")
    assert not wrong, "; ".join(wrong)


@pytest.mark.parametrize("rows", [1, 22])
@everywhere
def test_an_unaligned_input_of_a_quantized_product(device, rows):
    with mx.stream(device), on_stock():
        x = normal((rows, 512), mx.bfloat16, 1)
        w = mx.quantize(normal((128, 512), mx.bfloat16, 2))
        found = sk.quantized_matmul(stored(x, "unaligned"), *w)
        np.testing.assert_array_equal(f64(found), f64(mx.quantized_matmul(x, *w)))
