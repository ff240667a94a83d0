"""What the tests of Metal 4's tensors share."""

import itertools

import pytest

from mlx_steelkit import sim
from tests.support.probes import launch

HEADER = """
#include <MetalPerformancePrimitives/MetalPerformancePrimitives.h>
using namespace mpp::tensor_ops;
using Sizes = dextents<int, 2>;
template <typename T> using Matrix = tensor<T, Sizes, tensor_inline>;
constant constexpr auto kAdd = matmul2d_descriptor::mode::multiply_accumulate;
"""


LAYOUTS = ("m5", "m1-m4")


def runs(**settings):
    for layout, checked in itertools.product(LAYOUTS, (True, False)):
        yield sim.Run(fragment_layout=layout, checked=checked, **settings)


PRELUDE = f"""{HEADER}
#define OP(...) matmul2d<matmul2d_descriptor(__VA_ARGS__), execution_simdgroup>()
#define WIDE(...) matmul2d<matmul2d_descriptor(__VA_ARGS__), execution_simdgroups<2>>()
#define LONE(...) matmul2d<matmul2d_descriptor(__VA_ARGS__), execution_thread>()
#define LEFT get_left_input_cooperative_tensor<half, half, float>
#define RIGHT get_right_input_cooperative_tensor<half, half, float>
#define SUMS get_destination_cooperative_tensor<H, H, float>
#define ROWS get_row_reduction_destination_cooperative_tensor<H, H, float>
using H = Matrix<device half>;
using F = Matrix<device float>;
"""


def compile_all(bodies, macos="26.4"):
    """Each body is one line of the header, from line 1. Returns the errors by line."""
    lines = [f"void case{n}(H h, F f) {{ {body} }}" for n, body in enumerate(bodies)]
    header = PRELUDE + '#line 1 "cases"\n' + "\n".join(lines) + "\n"
    errors = {}
    try:
        launch("out[0] = 1;", header, run=sim.Run(macos=macos))
    except sim.CompileError as error:
        for line in str(error).splitlines():
            if line.startswith("cases:"):
                _, number, message = line.split(":", 2)
                errors[int(number) - 1] = errors.get(int(number) - 1, "") + message
        assert errors, error
    return errors


@pytest.fixture(autouse=True)
def every_error(monkeypatch):
    monkeypatch.setattr("mlx_steelkit.sim.compiler.diagnostics._SHOWN", 10_000)
