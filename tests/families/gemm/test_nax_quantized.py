"""Quantized weights on the nax layer: decoded into threadgroup memory, or block-scaled."""

import contextlib
import re
import warnings

import mlx.core as mx
import numpy as np
import pytest

import mlx_steelkit as sk
from mlx_steelkit.core.chips import parse_chip
from mlx_steelkit.core.quantized import Format
from mlx_steelkit.core.schedule import Schedule
from mlx_steelkit.families.gemm import catalogue, planner
from mlx_steelkit.families.gemm.problem import Gemm
from mlx_steelkit.runtime.check import check
from mlx_steelkit.runtime.samples import Storage, stored_as
from tests.support.formats import (
    MXFP4,
    MXFP8,
    NVFP4,
    Coded,
    assert_equal,
    exact_weight,
    integers,
    multiply,
    stored,
)
from tests.support.harness import tf32_variable
from tests.support.machines import a_mac, edited_header, kit_wins

LAYOUTS = ("m5", "m1-m4")
Q3 = Format("affine", 3, 128)
# Each width once, and each group size in turn.
FORMATS = [Format("affine", bits, 32 << bits % 3) for bits in (1, 2, 3, 4, 5, 6, 8)]
FORMATS += [MXFP4, MXFP8, NVFP4]


def assert_runs(function, expected, loop, kernel="fused", path=None, layouts=LAYOUTS):
    """`path` is what the kernel should then do: only decoding writes to threadgroup memory."""
    macos = "27" if loop == "block_scaled" else "26.2"
    for layout in layouts:
        with tf32_variable(None), sk.simulate("m5-max", macos=macos, fragment_layout=layout) as run:
            assert_equal(function(), expected)
        (launch,) = (each for each in run.launches if loop in each.kernel)
        assert (launch.plan.layer, launch.plan.loop, launch.plan.kernel) == ("nax", loop, kernel)
        assert (launch.counters.threadgroup_written > 0) == ((path or loop) == "decoded")
    return launch


def product(format, m, n, k, dtype=mx.float16, transpose=True):
    x, w = integers((m, k)), exact_weight(format, (n, k) if transpose else (k, n))
    return stored(x, dtype), w.quantized(dtype), x @ (w.values.T if transpose else w.values)


@pytest.mark.sweep(keep=["affine4g64-nt"])
@pytest.mark.parametrize("transpose", [True, False], ids=["nt", "nn"])
@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_every_format_with_ragged_edges(format, transpose):
    dtype = (mx.bfloat16, mx.float16, mx.float32)[(FORMATS.index(format) + transpose) % 3]
    line = 128 + format.group
    n, k = (67, line) if transpose else (line, 77)
    x, w, expected = product(format, 69, n, k, dtype, transpose)
    assert_runs(lambda: multiply(x, w, transpose), expected, "decoded")


def relaid(array, storage):
    values = np.array(array if "int" in str(array.dtype) else array.astype(mx.float32))
    return stored_as(values, storage, array.dtype)


@pytest.mark.sweep
@pytest.mark.parametrize("transpose", [True, False], ids=["nt", "nn"])
def test_any_strides(transpose):
    n, k = (67, 256) if transpose else (256, 77)
    x, w, expected = product(Q3, 35, n, k, mx.bfloat16, transpose)
    views = [
        *(lambda a, s=s: relaid(a, s) for s in (Storage("columns"), Storage("strided", 1))),
        lambda a: relaid(a, Storage("rows", 3)),
        lambda a: mx.contiguous(a[::-1, ::-1])[::-1, ::-1],
    ]
    for turn in range(len(views)):
        a, *parts = (views[(turn + i) % len(views)](each) for i, each in enumerate((x, *w[:3])))
        b = sk.Quantized(*parts, *w[3:])
        assert_runs(lambda a=a, b=b: multiply(a, b, transpose), expected, "decoded")


both_loops = pytest.mark.parametrize(("loop", "format"), [("decoded", Q3), ("block_scaled", MXFP4)])


@pytest.mark.sweep
@both_loops
def test_split_k_keeps_float32_partials(loop, format):
    x, w, expected = product(format, 9, 40, 1792)
    wide = assert_runs(lambda: multiply(x, w, out_dtype=mx.float32), expected, loop, "split_k")
    assert wide.counters.device_written == 4 * wide.plan.parts * expected.size


@pytest.mark.sweep(keep=["^sorted_gather-block_scaled"])
@both_loops
@pytest.mark.parametrize("is_sorted", [False, True], ids=["gather", "sorted_gather"])
def test_experts(loop, format, is_sorted):
    indices = np.repeat([0, 2, 3], [37, 1, 6]) if is_sorted else np.array([3, 0, 3])
    x = integers((len(indices), 1 if is_sorted else 7, 256))
    w = exact_weight(format, (4, 80, 256))
    options = {"rhs_indices": mx.array(indices), "sorted_indices": is_sorted}
    assert_runs(
        lambda: multiply(stored(x, mx.float16), w.quantized(mx.float16), **options),
        x @ w.values[indices].swapaxes(1, 2),
        loop,
        "sorted_gather" if is_sorted else "gather",
    )


@pytest.mark.sweep
@both_loops
@pytest.mark.parametrize("rows", [21, 67])
def test_gated_with_an_epilogue(loop, format, rows):
    x, bias, extra = integers((rows, 256)), integers((70,)), integers((rows, 70), 1)
    gate, up = (exact_weight(format, (70, 256), seed) for seed in (0, 1))
    assert_runs(
        lambda: sk.gated_linear(
            stored(x, mx.float16),
            gate.quantized(mx.float16),
            up.quantized(mx.float16),
            up_bias=stored(bias, mx.float16),
            activation=lambda g, u, e: mx.maximum(g, 0) - 2 * u + e,
            operands=(stored(extra, mx.float32),),
        ),
        np.maximum(x @ gate.values.T, 0) - 2 * (x @ up.values.T + bias) + extra,
        loop,
        "gated_fused",
    )


@pytest.mark.sweep(keep=["decoded"])
@pytest.mark.parametrize(
    ("loop", "format", "rows", "transpose"),
    [
        ("decoded", Q3, 5, True),
        ("decoded", Q3, 32, True),
        ("decoded", Q3, 32, False),
        ("block_scaled", MXFP8, 32, True),
    ],
)
def test_up_to_32_rows_read_each_weight_once(loop, format, rows, transpose):
    x, w, expected = product(format, rows, 256, 256, transpose=transpose)
    launch = assert_runs(lambda: multiply(x, w, transpose), expected, loop)
    sharers = format.group // 32  # each run of 32 codes reads its group's scale and bias
    for name, array, reads in zip(
        ("b", "b_scales", "b_biases"), w, (1, sharers, sharers), strict=False
    ):
        assert array is None or launch.counters.buffers[name] == (reads * array.nbytes, 0)


def loops(macos="27", tuned=None, **changes):
    sizes = {"m": 64, "n": 64, "k": 256, "dtype": "float16", "weight": True, "format": MXFP4}
    problem, chip = Gemm("linear", **sizes | changes), parse_chip("m5-max", macos)
    first = [tuned] if tuned and planner.takes(problem, chip, tuned) else []
    return [each.loop for each in (*first, *planner.plans(problem, chip))]


def test_block_scaling_is_planned_only_where_its_rules_can_hold():
    assert loops() == loops(format=MXFP8, k=128) == ["block_scaled", "decoded", "staged"]
    assert loops(m=4) == ["gemv"]
    tuned = Schedule("nax", "block_scaled", sk.Tile(32, 64, 64, 2, 2))
    for change in (
        {"macos": "26.5"},
        {"dtype": "bfloat16"},
        {"weight": False},
        {"format": NVFP4},
        {"format": Format("affine", 4, 32)},
        {"k": 384},
        {"k": 65536},
    ):
        assert loops(**change) == loops(tuned=tuned, **change) == ["decoded", "staged"], change


@pytest.mark.sweep(keep=["27"])
@pytest.mark.parametrize("macos", ["26.5", "27"])
def test_sources_mention_only_what_their_loop_needs(macos):
    chip = parse_chip("m5-max", macos)
    plans = catalogue.every_quantized_row(chip) + catalogue.every_quantized_wiring(chip, "float16")
    assert any(plan.loop == "block_scaled" for plan in plans) == (macos == "27")
    for plan in plans:
        newest = re.search(r"blockwise|tensor_plane|metal_fp[48]", plan.source)
        assert bool(newest) == (plan.loop == "block_scaled"), plan
        assert bool(re.search(r"mpp::|metal_tensor", plan.source)) == (plan.layer == "nax"), plan


@pytest.mark.sweep
@pytest.mark.parametrize("format", [MXFP4, MXFP8], ids=str)
def test_block_scaling_takes_every_code_and_scale(format):
    """Rows of the identity pick weights out, and most of them are beyond float16."""
    codes = np.add.outer(np.arange(255), np.arange(256)) % 2**format.bits
    codes[codes % 128 == 127] = 0  # NaN would spread along its line
    scales = np.add.outer(np.arange(255), 31 * np.arange(8)) % 246
    w = Coded(format, codes, scales)
    x, packed = mx.eye(256, dtype=mx.float16)[:67], w.quantized(mx.float16)
    assert_runs(lambda: multiply(x, packed, out_dtype=mx.float32), w.values.T[:67], "block_scaled")


def with_gaps(array, gap):
    return mx.pad(array, ((0, 0), (0, gap)))[:, : array.shape[1]]


def shifted(array):
    return mx.pad(array.flatten(), (1, 0))[1:].reshape(array.shape)


MISSES = {
    "nothing": {},
    "codes off 128 bytes": {"b": shifted},
    "codes with gaps": {"b": lambda a: with_gaps(a, 32)},
    "codes by columns": {"b": lambda a: mx.contiguous(a.T).T},
    "scales off 128 bytes": {"scales": shifted},
    "scales with gaps": {"scales": lambda a: with_gaps(a, 8)},
    "scales backwards": {"scales": lambda a: mx.contiguous(a[:, ::-1])[:, ::-1]},
    "x by columns": {"x": lambda a: mx.contiguous(a.T).T},
    "x with rows far apart": {"x": lambda a: with_gaps(a, 65536)},
}


@pytest.mark.sweep(keep=["nothing", "codes off"])
@pytest.mark.parametrize("miss", MISSES)
def test_a_block_scaled_kernel_decodes_what_misses_the_rules(miss):
    x, w, expected = product(MXFP4, 67, 70, 256)
    named = {"x": x, "b": w[0], "scales": w[1]}
    x, *parts = (MISSES[miss].get(name, lambda a: a)(array) for name, array in named.items())
    w, path = sk.Quantized(*parts, *w[2:]), "decoded" if MISSES[miss] else None
    assert_runs(lambda: multiply(x, w), expected, "block_scaled", path=path, layouts=LAYOUTS[:1])


@pytest.mark.sweep
def test_each_matrix_of_a_batch_takes_the_path_that_its_address_allows():
    x, w = integers((2, 16, 256)), exact_weight(MXFP4, (2, 64, 256))
    words, *rest = w.quantized(mx.float16)
    padded = mx.pad(words.reshape(2, -1), ((0, 0), (0, 16)))  # the second starts 64 bytes off
    skewed = sk.Quantized(mx.as_strided(padded, words.shape, (padded.shape[1], 32, 1)), *rest)
    launch = assert_runs(
        lambda: multiply(stored(x, mx.float16), skewed),
        x @ w.values.swapaxes(1, 2),
        "block_scaled",
        path="decoded",
    )
    assert launch.counters.threadgroup_written == 2 * w.codes[1].size


# The first spoils only what matmul2d is given as it is stored, and the second only decoded blocks.
WRONG_PLANE = ("nax/block_scaled_loop.h", "type)lines.scales.data", "type)b.scales.data")
WRONG_PIECE = ("nax/decoding_loop.h", "k, first.col + n * kSide)", "0, first.col + n * kSide)")
NO_PLANES = ("nax/block_scaled_loop.h", "metal::tensor_plane_scales", "metal::no_such_plane")


@pytest.mark.sweep(keep=["None"])
@pytest.mark.parametrize(
    ("edits", "loop", "kind"),
    [
        ((), "block_scaled", None),
        ((WRONG_PLANE,), "decoded", "wrong result"),
        ((NO_PLANES, WRONG_PIECE), "fragments", "compile error"),
    ],
)
def test_first_use_steps_down(edits, loop, kind):
    x, w, expected = product(MXFP8, 9, 40, 128)
    with contextlib.ExitStack() as stack:
        run = stack.enter_context(a_mac("m5-max", "27"))
        stack.enter_context(kit_wins())
        for edit in edits:
            stack.enter_context(edited_header(*edit))
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always")
        assert_equal(multiply(x, w), expected)
    assert loop in run.launches[-1].kernel
    assert [kind in str(each.message) for each in caught] == ([True] if kind else [])


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("edit", "k"), [(WRONG_PLANE, 2048), (WRONG_PIECE, 256)], ids=["plane", "piece"]
)
def test_the_check_reaches_both_paths_of_a_block_scaled_kernel(edit, k):
    problem = Gemm("linear", 9, 40, k, "float16", weight=True, format=MXFP4)
    plan = planner.plans(problem, parse_chip("m5-max", "27"))[0]
    assert (plan.loop, plan.parts > 1) == ("block_scaled", k > 256)
    with edited_header(*edit):
        assert check(plan, sk.sim.Run(macos="27")).kind == "result"
