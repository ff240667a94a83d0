"""A user's wiring and its Implicit matrices are one text for steel, nax and Hopper."""

import ctypes
import importlib.util
import itertools
import re
import shutil
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

import mlx_steelkit as sk
from mlx_steelkit.codegen.includes import flatten
from mlx_steelkit.codegen.listing import CUDA_PREAMBLE
from tests.support.nvrtc import compile_for_hopper

FILES = Path(__file__).parent / "own_wirings"
EXAMPLES = Path(__file__).parents[2] / "examples"
INCLUDE = re.compile(r"#include <steelkit/(.*)>")
LOOPS = {"SteelLoop": "gemm/mainloop.h", "nax::FragmentLoop": "nax/fragment_loop.h"}
LAYOUTS = ["RowMajor, ColumnMajor", "ColumnMajor, RowMajor", "Any, Any"]
# The image, the filters, the stride and the padding.
CONVOLUTIONS = [
    ((1, 3, 200, 32), (70, 3, 3, 32), 1, 1),
    ((2, 4, 261, 3), (5, 2, 5, 3), 2, 2),
    ((1, 1, 2, 8), (3, 3, 5, 8), 2, 2),
    ((2, 3, 70, 13), (9, 2, 3, 13), 1, 0),
]


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("convolution")


def whole_numbers(*shape):
    """Small enough that every sum is exact in float16, in any order."""
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(np.int16)


def convolved(x, w, stride, padding):
    x, w = (mx.array(each, mx.float32) for each in (x, w))
    return np.array(mx.conv2d(x, w, stride, padding, stream=mx.cpu))


def holed_product(poison, scale=1):
    """A, B and their product as holes.h has it. The holes and the gap in K hold `poison`."""
    a, b = whole_numbers(67, 270), whole_numbers(270, 69)
    a[64, 144] = b[127, 63] = 0
    expected = a[:, :139] @ b[:139] + scale * a[:, 144:] @ b[144:]
    a, b = (each.astype(type(poison)) for each in (a, b))
    a[64, 144] = b[127, 63] = a[:, 139:144] = b[139:144] = poison
    return a, b, expected


def layouts(names):
    return "Layouts<Layout::{}, Layout::{}>".format(*names.split(", "))


@pytest.mark.sweep(keep=["SteelLoop", "FragmentLoop"])
@pytest.mark.parametrize("expected", LAYOUTS)
@pytest.mark.parametrize("loop", LOOPS)
def test_both_operands_can_be_implicit(loop, expected):
    scaled = expected == "Any, Any"
    source = f"""
        using namespace steelkit;
        using Shape = TileShape<32, 32, 32, 2, 1>;
        using Loop = {loop}<half, Shape, {layouts(expected)}, Aligned<false, false, false>>;
        const auto wiring = holes::Wiring<half, Shape, {str(scaled).lower()}>::of(
            Tensor<half, 0>::of(a, {{a_shape, 2}}, {{a_strides, 2}}).first,
            Tensor<half, 0>::of(b, {{b_shape, 2}}, {{b_strides, 2}}).first, out, cuts_rows);
        threadgroup Loop::Storage storage;
        Loop::run(wiring, TransformNone(), storage, make_worker(
            threadgroup_position_in_grid, threadgroups_per_grid,
            simdgroup_index_in_threadgroup, thread_index_in_simdgroup));
    """
    header = f"#include <steelkit/{LOOPS[loop]}>\n{(FILES / 'holes.h').read_text()}"
    kernel = sk.kernel("holes", ["a", "b", "cuts_rows"], ["out"], source, header, False)
    a, b, product = holed_product(np.float16("nan"), 1 + scaled)
    a, b = mx.array(a), mx.array(b)
    operands = [(a, mx.contiguous(b.T).T), (mx.contiguous(a.T).T, b)]
    for (a, b), cuts_rows in itertools.product(operands, (False, True)):
        with sk.simulate("m5-max", macos="15.0" if loop == "SteelLoop" else "26.2"):
            (out,) = kernel(
                inputs=[a, b, cuts_rows],
                output_shapes=[product.shape],
                output_dtypes=[mx.float16],
                grid=(4 * 64, 1, 1),
                threadgroup=(64, 1, 1),
            )
        np.testing.assert_array_equal(out, product)


@pytest.mark.sweep(keep=["steel"])
@pytest.mark.parametrize("loop", ["steel.h", "nax.h"])
def test_the_convolution_pads_by_itself(loop, example):
    for image, filters, stride, padding in CONVOLUTIONS:
        x, w = whole_numbers(*image), whole_numbers(*filters)
        arrays = mx.array(x, mx.float16), mx.array(w, mx.float16)
        with sk.simulate("m5-max"):
            out = example.Convolution(loop)(*arrays, stride, padding, pad_first=False)
        np.testing.assert_array_equal(out, convolved(x, w, stride, padding))


def test_the_convolution_names_no_layer():
    text = (EXAMPLES / "convolution.h").read_text()
    assert INCLUDE.findall(text) == ["core/tile.h"]
    assert not re.search(r"\b(steel|nax|hopper|stored_from|lines_of|window)\b|Loop|#if", text)


def released_convolution(example, loop):
    """As version 0.1.0 had it, with a view that overloads a function for each layer."""
    convolve = example.Convolution(loop)
    source, header = ((FILES / f"released_convolution.{end}").read_text() for end in ("metal", "h"))
    convolve.kernel = sk.kernel("conv2d", ["x", "w"], ["out"], source, example.read(loop) + header)
    return convolve


@pytest.mark.sweep(keep=["nax"])
@pytest.mark.parametrize("loop", ["steel.h", "nax.h"])
def test_the_released_convolution_still_works(loop, example):
    for image, filters, stride, padding in CONVOLUTIONS:
        x, w = whole_numbers(*image), whole_numbers(*filters)
        arrays = mx.array(x, mx.float16), mx.array(w, mx.float16)
        with sk.simulate("m5-max"):
            out = released_convolution(example, loop)(*arrays, stride, padding)
        np.testing.assert_array_equal(out, convolved(x, w, stride, padding))


@pytest.mark.sweep(keep=["steel"])
@pytest.mark.parametrize(("loop", "chip"), [("steel.h", "m3-max"), ("nax.h", "m5-max")])
def test_strided_blocks_cost_what_views_do(loop, chip, example):
    x, w = mx.zeros((1, 10, 58, 64), mx.float16), mx.zeros((64, 3, 3, 64), mx.float16)
    (implicit,) = sk.profile(example.Convolution(loop), x, w, chip=chip)
    (views,) = sk.profile(released_convolution(example, loop), x, w, chip=chip)
    assert implicit.slots <= 1.01 * views.slots


@pytest.mark.skipif(
    sys.platform != "linux" or importlib.util.find_spec("cuda") is None, reason="needs NVRTC"
)
def test_the_convolution_compiles_for_hopper(example, monkeypatch):
    """What the example hands to MLX, under the signature that MLX would write."""

    def cuda_kernel(name, inputs, outputs, source, header, shared_memory):
        def launch(template, **_):
            constants = "".join(f"constexpr int {name} = {value};" for name, value in template[1:])
            parameters = "".join(
                f"const __half* {each}, const __grid_constant__ PerDimension<int> {each}_shape,"
                f"const __grid_constant__ int {each}_ndim, "
                for each in inputs
            )
            kernel = f"__global__ void {name}({parameters}__half* out) {{ using T = __half;"
            return [compile_for_hopper(f"{CUDA_PREAMBLE}{header}{kernel}{constants}\n{source}}}")]

        return launch

    monkeypatch.setattr(mx.fast, "cuda_kernel", cuda_kernel)
    x = mx.zeros((1, 3, 3, 8), mx.float16)
    cubin, log = example.Convolution("hopper.h")(x, x, padding=1, pad_first=False)
    assert cubin.startswith(b"\x7fELF") and log.count("Compiling entry function") == 1
    assert "Performance Loss" not in log and "ignored" not in log
    assert set(re.findall(r"(\d+) bytes spill stores", log)) == {"0"}


@pytest.mark.gpu
def test_the_convolution_runs_on_hopper(example):
    if not example.has_hopper():
        pytest.skip("needs a Hopper GPU")
    many_tiles = ((4, 56, 56, 64), (128, 3, 3, 64), 1, 1)
    for image, filters, stride, padding in [*CONVOLUTIONS, many_tiles]:
        x, w = whole_numbers(*image), whole_numbers(*filters)
        arrays = mx.array(x, mx.float16), mx.array(w, mx.float16)
        for pad_first in (True, False):
            out = example.Convolution("hopper.h")(*arrays, stride, padding, pad_first)
            np.testing.assert_array_equal(out, convolved(x, w, stride, padding))


def producer_on_cpu(folder, header, body):
    """A function of int16 arrays `a`, `b` and `out`, and integers `n`. See producer_on_cpu.h."""
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    kit = flatten(["hopper/msl.h", "hopper/producer.h", "core/product.h", *INCLUDE.findall(header)])
    for instruction, call in (
        (r"st\.shared\.v2\.b16", "st_shared(at, first, second);"),
        (r"cp\.async\.ca", "cp_async(at, from, 2 * N, bytes);"),
        (r"cp\.async\.cg", "cp_async(at, from, 16, bytes);"),
    ):
        kit, count = re.subn(rf'asm volatile\("{instruction}.*?"memory"\);', call, kit, flags=re.S)
        assert count == 1
    kit = re.sub(r"\basm( volatile)?\(", "PTX(", kit)
    harness = f'#include "{FILES / "producer_on_cpu.h"}"\n'
    (folder / "producer.cpp").write_text(
        f"#define BEFORE_THE_KIT\n{harness}#undef BEFORE_THE_KIT\n{kit}{INCLUDE.sub('', header)}"
        f'{harness}extern "C" int run(const short* a, const short* b, short* out, const int* n) '
        f"{{ using namespace steelkit; {body} }}"
    )
    flags = ["-std=c++17", "-w", "-shared", "-fPIC", "-o", "producer.so"]
    subprocess.run(["c++", *flags, "producer.cpp"], cwd=folder, check=True)
    run = ctypes.CDLL(str(folder / "producer.so")).run

    def product(a, b, shape, numbers):
        out = np.full(shape, -999, np.int16)
        assert run(*(each.ctypes for each in (a, b, out, np.array(numbers, np.int32)))) == 0
        return out

    return product


def test_hoppers_producer_stages_the_convolution(tmp_path):
    cases = "".join(
        f"if (n[8] == {stride} && n[9] == {padding}) return multiply<Shape, {layouts(LAYOUTS[0])}>("
        f"convolution::Wiring<short, Shape, {stride}, {padding}>"
        "{a, b, out, {n[0], n[1], n[2], n[3]}, {n[4], n[5], n[6], n[7]}});"
        for stride, padding in {case[2:] for case in CONVOLUTIONS}
    )
    body = f"using Shape = TileShape<64, 64, 64, 4, 1>; {cases} return -1;"
    product = producer_on_cpu(tmp_path, (EXAMPLES / "convolution.h").read_text(), body)
    for image, filters, stride, padding in CONVOLUTIONS:
        x, w = whole_numbers(*image), whole_numbers(*filters)
        expected = convolved(x, w, stride, padding)
        out = product(x, w, expected.shape, [*image, *filters, stride, padding])
        np.testing.assert_array_equal(out, expected)


@pytest.mark.sweep(keep=["Any"])
@pytest.mark.parametrize(
    ("expected", "tile"),
    list(zip(LAYOUTS, ["64, 32, 64, 4", "128, 16, 64, 8", "32, 128, 128, 4"], strict=True)),
)
def test_hoppers_producer_stages_implicit_operands(expected, tile, tmp_path):
    body = f"""
        using Shape = TileShape<{tile}, 1>;
        return multiply<Shape, {layouts(expected)}>(holes::Wiring<short, Shape, false>::of(
            {{a, n[0], n[1], 67, 270}}, {{b, n[2], n[3], 270, 69}}, out, n[4]));
    """
    run = producer_on_cpu(tmp_path, (FILES / "holes.h").read_text(), body)
    a, b, product = holed_product(np.int16(99))
    for a_order, b_order, cuts_rows in itertools.product("CF", "CF", (0, 1)):
        a, b = np.array(a, order=a_order), np.array(b, order=b_order)
        strides = [stride // 2 for stride in a.strides + b.strides]
        np.testing.assert_array_equal(run(a, b, product.shape, [*strides, cuts_rows]), product)


@pytest.mark.sweep(keep=["224"])
@pytest.mark.parametrize(
    ("expected", "width"), [(LAYOUTS[0], 112), (LAYOUTS[0], 224), (LAYOUTS[1], 192)]
)
def test_hoppers_producer_stages_widths_between_powers_of_two(expected, width, tmp_path):
    """Each padding aligns the lines differently, and so takes another way of copying."""
    m, n, k = 67, width + 21, 150
    body = f"""
        using Shape = TileShape<64, {width}, 64, 4, 1>;
        const Product<short, 0> product = {{
            {{{{1}}, 1}}, {{{{a, n[0], n[1], {m}, {k}}}}}, {{{{{{b, n[2], n[3], {k}, {n}}}}}}}}};
        return multiply<Shape, {layouts(expected)}>(
            Fused<Product<short, 0>, short, Shape, 4>{{product, out}});
    """
    run = producer_on_cpu(tmp_path, "#include <steelkit/kernels/fused.h>", body)
    a, lines = whole_numbers(m, k), whole_numbers(256, 272)
    for padding, transposed in itertools.product((0, 8, 4, 2, 1), (False, True)):
        stored = np.pad(lines, ((0, 0), (0, padding)))
        b = (stored.T if transposed else stored)[:k, :n]
        strides = [stride // 2 for stride in a.strides + b.strides]
        np.testing.assert_array_equal(run(a, b, (m, n), strides), a @ b)
