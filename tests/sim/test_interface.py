"""`sim.metal_kernel` takes what `mx.fast.metal_kernel` takes, and behaves as it does on a Mac."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_steelkit import sim
from mlx_steelkit.sim.signature import ATTRIBUTES
from tests.support.probes import launch

both_modes = pytest.mark.parametrize("checked", [True, False], ids=["checked", "unchecked"])

COPY = "uint i = thread_position_in_grid.x; out[i] = x[i];"
STRIDED_COPY = COPY.replace("x[i]", "x[elem_to_loc(long(i), x_shape, x_strides, x_ndim)]")


def elementwise(source, x, *, ensure_row_contiguous=True, **arguments):
    kernel = sim.metal_kernel("each", ["x"], ["out"], source, "", ensure_row_contiguous)
    defaults = {
        "inputs": [x],
        "output_shapes": [x.shape],
        "output_dtypes": [x.dtype],
        "grid": (x.size, 1, 1),
        "threadgroup": (32, 1, 1),
    }
    (out,) = kernel(**defaults | arguments)
    return out


@pytest.mark.sweep(keep=["bool", "bfloat16", "complex64"])
@pytest.mark.parametrize(
    "dtype",
    [mx.bool_, mx.uint8, mx.int8, mx.uint16, mx.int16, mx.uint32, mx.int32, mx.uint64, mx.int64,
     mx.float16, mx.bfloat16, mx.float32, mx.complex64],
    ids=str,
)  # fmt: skip
def test_every_dtype(dtype):
    x = (mx.arange(40) % 7).astype(dtype)
    out = elementwise(COPY, x)
    assert out.dtype == dtype and mx.array_equal(out, x)


VIEWS = {
    "transposed": lambda x: x.T,
    "sliced": lambda x: x[1:5, 1::2],
    "reversed": lambda x: x[::-1, ::-1],
    "broadcast": lambda x: mx.broadcast_to(x[2], (3, 2, 7)),
}


@pytest.mark.sweep(keep=["transposed-checked", "reversed-unchecked"])
@both_modes
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_are_copied_or_come_with_their_strides(view, checked):
    x = view(mx.arange(42.0).reshape(6, 7))
    with sim.Run(checked=checked):
        assert mx.array_equal(elementwise(COPY, x), x)
        assert mx.array_equal(elementwise(STRIDED_COPY, x, ensure_row_contiguous=False), x)


def test_a_view_is_not_copied_unless_asked():
    x = mx.arange(12.0).reshape(3, 4)
    assert elementwise(COPY, x.T, ensure_row_contiguous=False).flatten().tolist() == [*range(12)]


def test_template_values_select_variants():
    source = "out[0] = Negate ? -N * sizeof(T) : N * sizeof(T);"
    kernel = sim.metal_kernel("scaled", [], ["out"], source)
    for dtype, n, negate in [(mx.float16, 1, True), (mx.float16, 1, False), (mx.int64, -3, False)]:
        (out,) = kernel(
            inputs=[],
            template=[("T", dtype), ("N", n), ("Negate", negate)],
            output_shapes=[()],
            output_dtypes=[mx.int32],
            grid=(1, 1, 1),
            threadgroup=(1, 1, 1),
        )
        assert out.shape == () and out.item() == dtype.size * (-n if negate else n)


def test_scalars_arrive_by_reference():
    scalars = {
        "a": 2,
        "b": 0.5,
        "c": True,
        "d": mx.array(4, mx.uint8),
        "e": 8j,
        "f": np.float32(16),
    }
    assert launch("out[0] = a + b + c + d + e.imag + f;", **scalars).item() == 31.5


def test_init_value_fills_every_output():
    kernel = sim.metal_kernel("two", [], ["a", "b"], "a[1] += 1; b[0] += 2;")
    a, b = kernel(
        inputs=[],
        output_shapes=[(2,), (2, 2)],
        output_dtypes=[mx.bfloat16, mx.int16],
        grid=(1, 1, 1),
        threadgroup=(1, 1, 1),
        init_value=-3,
    )
    assert (a.tolist(), b.tolist()) == ([-3, -2], [[-1, -3], [-3, -3]])


def test_empty_arrays_and_grids():
    assert elementwise(COPY, mx.zeros((0, 3))).shape == (0, 3)
    with pytest.raises(sim.KernelFault, match="has no elements"):
        launch("out[0] = x[0];", x=mx.zeros(0))


def test_attributes_in_partial_threadgroups():
    """The last thread of a (21, 7, 2) grid, in threadgroups of (16, 4, 3), clamped to the grid."""
    expected = {
        "thread_position_in_grid": [20, 6, 1],
        "thread_position_in_threadgroup": [4, 2, 1],
        "threadgroup_position_in_grid": [1, 1, 0],
        "threadgroups_per_grid": [2, 2, 1],
        "threads_per_threadgroup": [5, 3, 2],
        "dispatch_threads_per_threadgroup": [16, 4, 2],
        "threads_per_grid": [21, 7, 2],
        "grid_size": [21, 7, 2],
        "grid_origin": 0,
        "thread_index_in_threadgroup": 29,
        "thread_index_in_simdgroup": 29,
        "thread_index_in_quadgroup": 1,
        "simdgroup_index_in_threadgroup": 0,
        "quadgroup_index_in_threadgroup": 7,
        "simdgroups_per_threadgroup": 1,
        "quadgroups_per_threadgroup": 8,
        "dispatch_simdgroups_per_threadgroup": 4,
        "dispatch_quadgroups_per_threadgroup": 32,
        "thread_execution_width": 32,
        "threads_per_simdgroup": 32,
    }
    assert expected.keys() == ATTRIBUTES.keys()
    for left_out in ("thread_execution_width", "threads_per_simdgroup"):  # no kernel has both
        names = [name for name in expected if name != left_out]
        source = "if (any(thread_position_in_grid != uint3(20, 6, 1))) return;\n" + "".join(
            f"((device packed_uint3*)out)[{row}] = uint3({name});" for row, name in enumerate(names)
        )
        zeros = mx.zeros((19, 3), mx.uint32)
        out = elementwise(source, zeros, grid=(21, 7, 2), threadgroup=(16, 4, 3))
        for got, name in zip(out.tolist(), names, strict=True):
            assert got == np.broadcast_to(expected[name], 3).tolist(), name


def test_a_gradient_is_refused_or_the_authors():
    x = mx.arange(8.0)
    with pytest.raises(ValueError, match="no derivative"):
        mx.grad(lambda x: elementwise(COPY, x).sum())(x)
    with pytest.raises(ValueError, match="no derivative"):
        mx.jvp(lambda x: elementwise(COPY, x), [x], [x])

    @mx.custom_function
    def square(x):
        return elementwise(COPY + "out[i] *= x[i];", x)

    square.vjp(lambda x, cotangent, _: elementwise(COPY, 2 * x * cotangent))
    assert mx.array_equal(mx.grad(lambda x: square(x).sum())(x), 2 * x)


@pytest.mark.parametrize(
    ("transform", "remedy"),
    [(mx.compile, r"For mx.compile, [^;]*disable_compile"), (mx.vmap, "for mx.vmap, loop")],
)
def test_tracing_is_refused_with_the_remedy(transform, remedy):
    with pytest.raises(RuntimeError, match=remedy):
        transform(lambda x: elementwise(COPY, x))(mx.ones((2, 8)))


@pytest.mark.parametrize(
    ("arguments", "error", "phrase"),
    [
        ({"inputs": []}, ValueError, "inputs has 0 entries"),
        ({"inputs": [[1, 2]]}, ValueError, "input 'x' must be an array"),
        ({"output_shapes": [(8,), (8,)]}, ValueError, "output_shapes has 2"),
        ({"output_shapes": [(-1,)]}, ValueError, "output_shapes holds"),
        ({"output_dtypes": ["float32"]}, TypeError, "MLX dtypes"),
        ({"grid": (8, 1)}, TypeError, "grid must have three"),
        ({"grid": (2**31, 1, 1)}, ValueError, "grid is"),
        ({"threadgroup": (0, 1, 1)}, ValueError, "threadgroup is"),
        ({"template": [("N", 1.0)]}, ValueError, "template argument N"),
        ({"template": [("N", 2**31)]}, ValueError, "template argument N"),
        ({"inputs": 1.0}, TypeError, "inputs must be a list"),
        ({"output_dtypes": mx.float32}, TypeError, "output_dtypes must be a list"),
        ({"output_shapes": (8,)}, TypeError, "each of output_shapes must be a tuple of ints"),
        ({"output_shapes": [(8.0,)]}, TypeError, "each of output_shapes must be a tuple of ints"),
        ({"grid": 8}, TypeError, "grid must be a tuple of ints, not 8"),
        ({"threadgroup": (8 / 2, 1, 1)}, TypeError, "threadgroup must be a tuple of ints"),
        ({"template": {"BM": 8}}, TypeError, r"template must be a list of \(name, value\)"),
        ({"template": ("T", mx.float32)}, TypeError, "template must be a list"),
        ({"template": [(8, "N")]}, sim.CompileError, "8 is not a Metal identifier"),
        ({"shared_memory": 0}, TypeError, "shared_memory"),
    ],
)
def test_bad_call(arguments, error, phrase):
    with pytest.raises(error, match=phrase):
        elementwise(COPY, mx.ones(8), **arguments)


@pytest.mark.parametrize(
    ("arguments", "error", "phrase"),
    [
        ({"output_names": []}, ValueError, "at least one output"),
        ({"input_names": "x"}, TypeError, "lists of strings"),
        ({"source": None}, TypeError, "source must be a string"),
        ({"name": "two words"}, sim.CompileError, "not a Metal identifier"),
        ({"compile_options": {"math_mode": "quick"}}, ValueError, "math_mode"),
        ({"compile_options": "fast"}, ValueError, "must be a dict"),
    ],
)
def test_bad_definition(arguments, error, phrase):
    defaults = {"name": "k", "input_names": [], "output_names": ["out"], "source": ""}
    with pytest.raises(error, match=phrase):
        sim.metal_kernel(**defaults | arguments)


@pytest.mark.parametrize(
    "setting", [{"macos": "13"}, {"timeout": 0}, {"threadgroups": [(0, 0, 0)]}]
)
def test_bad_run(setting):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(setting))} must be"):
        sim.Run(**setting)


def test_counters():
    source = """
        threadgroup half staged[64];
        staged[i % 64] = x[i] * scale[0];
        threadgroup_barrier(mem_flags::mem_threadgroup);
        simdgroup_half8x8 m;
        simdgroup_load(m, staged);
        simdgroup_multiply(m, m, m);
        out[i] = m.thread_elements()[0];
    """
    inputs = {"x": mx.ones(192, mx.float16), "scale": mx.ones(1)}
    whole, sampled = sim.Run(), sim.Run(threadgroups=lambda grid: [(grid[0] - 1, 0, 0)])
    for run, groups in ((whole, 3), (sampled, 1)):
        launch(source, threads=192, group=64, run=run, **inputs)
        threads = 64 * groups
        assert run.launches[0].counters == sim.Counters(
            device_read=2 * threads,
            device_written=4 * threads,
            threadgroup_read=4 * threads,
            threadgroup_written=2 * threads,
            mma_flops=2 * groups * 2 * 8**3,
            barriers=groups,
            buffers={"x": (2 * threads, 0), "scale": (4 * threads, 0), "out": (0, 4 * threads)},
        )
    assert sampled.launches[0].unwritten == {"out": (range(128),)}
    with pytest.raises(ValueError, match="outside the grid"):
        launch("out[i] = 0;", run=sim.Run(threadgroups=lambda grid: [grid]))


def test_only_the_innermost_run_records():
    with sim.Run() as outer, sim.Run(checked=False) as inner:
        elementwise(COPY, mx.ones(8))
    assert outer.launches == []
    assert inner.launches == [sim.Launch("each", None, (8, 1, 1), (32, 1, 1), None, {})]
