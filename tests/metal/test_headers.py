"""What a kernel author relies on: headers that stand alone, and bad tiles refused in words."""

import re

import mlx.core as mx
import pytest

import mlx_steelkit as sk
from mlx_steelkit.codegen.includes import metal_headers, read_header

SCALAR = {"core/math.h", "core/platform.h"}  # they have no arrays


def build(header, source="", **simulation):
    kernel = sk.kernel("alone", ["x"], ["out"], f"{source} out[0] = x[0];", header)
    with sk.simulate("m5-max", checked=False, **simulation):
        launch = {"grid": (1, 1, 1), "threadgroup": (1, 1, 1), "output_dtypes": [mx.float32]}
        return kernel(inputs=[mx.ones(8)], output_shapes=[(1,)], **launch)[0]


@pytest.mark.sweep(keep=["^gemm/mainloop", "^nax/"])
@pytest.mark.parametrize("name", metal_headers())
def test_a_header_compiles_alone(name):
    """Only the nax layer may need Metal 4."""
    macos = "27.0" if "block_scaled" in name else "26.2" if name.startswith("nax/") else "15.0"
    assert build(f"#include <steelkit/{name}>\n", macos=macos).item() == 1


@pytest.mark.parametrize("name", sorted(set(metal_headers()) - SCALAR))
def test_a_header_states_its_contract(name):
    opening = read_header(name).partition("#pragma once")[0]
    assert set(re.findall(r"^// (Layout|Bounds): \S", opening, re.M)) == {"Layout", "Bounds"}


@pytest.mark.sweep(keep=["24, 32", "nax"])
@pytest.mark.parametrize(
    ("loop", "tile", "message"),
    [
        ("SteelLoop", "24, 32, 16, 2, 2", "does not divide evenly among the threads"),
        ("SteelLoop", "32, 32, 16, 8, 1", r"BM must be a multiple of 8 \* WM"),
        ("SteelLoop", "32, 40, 16, 2, 2", r"BN must be a multiple of 8 \* WN"),
        ("SteelLoop", "32, 32, 4, 2, 2", "BK must be a multiple of 8"),
        ("SteelLoop", "64, 64, 128, 2, 2", "exceed 32 KB: lower BK"),
        ("SteelLoop", "64, 64, 16, 8, 8", "at most 32 simdgroups"),
        ("SteelLoop", "0, 32, 16, 2, 2", "must be positive"),
        ("nax::FragmentLoop", "32, 32, 32, 2, 2", r"BN must be a multiple of 32 \* WN"),
        ("nax::FragmentLoop", "32, 64, 16, 2, 2", "BK must be a multiple of 32"),
    ],
)
def test_a_bad_tile_is_refused_in_words(loop, tile, message):
    names = ("gemm/mainloop.h", "nax/fragment_loop.h", "kernels/fused.h")
    source = f"""
        using namespace steelkit;
        using Shape = TileShape<{tile}>;
        using Rows = Layouts<Layout::RowMajor, Layout::RowMajor>;
        using Loop = {loop}<half, Shape, Rows, Aligned<false, false, false>>;
        threadgroup Loop::Storage storage;
        Loop::run(Fused<Product<half, 0>, float, Shape, 4>{{}}, TransformNone{{}}, storage, {{}});
    """
    with pytest.raises(sk.sim.CompileError, match=message):
        build("".join(f"#include <steelkit/{name}>\n" for name in names), source)


def test_a_lanes_accumulators_can_be_read_and_written():
    source = """
        #include <steelkit/gemm/mma.h>
        using namespace steelkit;
        using MMA = BlockMMA<float, TileShape<32, 48, 8, 2, 2>>;
        MMA mma(simdgroup_index_in_threadgroup, thread_index_in_simdgroup);
        for (int i = 0; i < MMA::kSums; ++i) {
          mma.set(i, 48 * mma.cell(i).row + mma.cell(i).col);
          mma.set(i, mma.get(i) * x[0]);
        }
        mma.store_result(Output<float>{out, 48});
    """
    launch = {"grid": (128, 1, 1), "threadgroup": (128, 1, 1), "output_dtypes": [mx.float32]}
    with sk.simulate(macos="14.0"):
        kernel = sk.kernel("accumulators", ["x"], ["out"], source)
        (out,) = kernel(inputs=[mx.full(8, 2.0)], output_shapes=[(32 * 48,)], **launch)
    assert mx.array_equal(out, 2 * mx.arange(32 * 48))


@pytest.mark.parametrize(
    ("loop", "layout"),
    [("SteelLoop", "m5"), ("nax::FragmentLoop", "m5"), ("nax::FragmentLoop", "m1-m4")],
)
def test_a_rows_lanes_keep_infinities(loop, layout):
    """Each row of the product repeats an element of x, so its four lanes all have that."""
    header = """
        #include <steelkit/gemm/mainloop.h>
        #include <steelkit/kernels/fused.h>
        #include <steelkit/nax/fragment_loop.h>
        struct MaxAndSum {
          device float* out;

          template <typename Row>
          void reduce(Row row) const thread {
            const float max = row.max(row.values[0]), sum = row.sum(row.values[0]);
            if (row.records) {
              out[row.first.row] = max;
              out[16 + row.first.row] = sum;
            }
          }
        };
    """
    source = f"""
        using namespace steelkit;
        using Shape = TileShape<16, 32, 32, 1, 1>;
        using Rows = Layouts<Layout::RowMajor, Layout::RowMajor>;
        using Loop = {loop}<half, Shape, Rows, Aligned<false, false, false>>;
        const Product<half, 0> product = {{
            {{{{1}}, 1}}, {{{{x, 1, 1, 16, 1}}}}, {{{{{{ones, 32, 1, 1, 32}}}}}}}};
        const Fused<Product<half, 0>, float, Shape, 4> wiring = {{product, out}};
        const ReduceRows<TransformNone, MaxAndSum> epilogue = {{{{}}, {{out}}}};
        threadgroup Loop::Storage storage;
        Loop::run(wiring, epilogue, storage, Worker{{0, 1, 0, int(thread_index_in_simdgroup)}});
    """
    x = mx.array([-mx.inf, mx.inf, *range(-6, 7), -mx.inf], mx.float16)
    launch = {"grid": (32, 1, 1), "threadgroup": (32, 1, 1), "output_dtypes": [mx.float32]}
    with sk.simulate("m5-max", fragment_layout=layout):
        kernel = sk.kernel("max_and_sum", ["x", "ones"], ["out"], source, header)
        (out,) = kernel(inputs=[x, mx.ones(32, x.dtype)], output_shapes=[(2, 16)], **launch)
    assert out.tolist() == [x.tolist(), (4 * x).tolist()]
