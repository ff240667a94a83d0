"""`sk.kernel`: where it runs, what Metal would be given, and where its errors point."""

import inspect
import threading
from pathlib import Path

import mlx.core as mx
import pytest

import mlx_steelkit as sk
from tests.support.probes import marked_line

HEADER = "#include <steelkit/core/math.h>\n"
SOURCE = "uint i = thread_position_in_grid.x; out[i] = steelkit::math::erf(x[i]);"
X = mx.linspace(-2, 2, 8)


def call(kernel, x=X, **overrides):
    launch = {"inputs": [x], "output_shapes": [(8,)], "output_dtypes": [mx.float32]}
    return kernel(**launch | {"grid": (8, 1, 1), "threadgroup": (8, 1, 1)} | overrides)[0]


def erf_kernel(source=SOURCE, header=HEADER, **options):
    return sk.kernel("erf", ["x"], ["out"], source, header, **options)


def is_erf(out):
    return mx.allclose(out, mx.erf(X), atol=1e-5)


def line_here(mark):
    return marked_line(Path(__file__).read_text(), f"// {mark}")


@pytest.fixture
def metal(monkeypatch):
    """Stands in for a Mac. Holds the arguments of each kernel that is made, and of each call."""
    events = []

    def metal_kernel(**definition):
        events.append(definition)
        return lambda **launch: events.append(launch) or ["from Metal"]

    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    monkeypatch.setattr(mx.fast, "metal_kernel", metal_kernel)
    return events


def test_it_takes_the_arguments_of_metal_kernel():
    def defaults(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    assert defaults(sk.kernel) == defaults(sk.sim.metal_kernel)
    assert defaults(erf_kernel()) == defaults(sk.sim.metal_kernel("k", [], ["o"], "").launch)[2:]


def test_simulate_records_its_launches_among_the_kits():
    kernel = erf_kernel()
    with sk.simulate() as run:
        assert is_erf(call(kernel))
        sk.matmul(mx.ones((8, 8)), mx.ones((8, 8)))
    own, kits = run.launches
    assert (own.kernel, own.plan, kits.plan.layer) == ("erf", None, "steel")
    assert own.counters.buffers == {"x": (32, 0), "out": (0, 32)}


def test_it_follows_the_simulations_settings():
    kernel = erf_kernel("out[thread_position_in_grid.x] = __METAL_VERSION__;", "")
    with sk.simulate(macos="15", checked=False) as run:
        assert call(kernel)[0] == 320
    assert run.launches[0].counters is None


def test_with_no_metal_it_is_simulated(monkeypatch):
    monkeypatch.setattr(mx.metal, "is_available", lambda: False)
    assert is_erf(call(erf_kernel()))


def test_each_call_chooses_where_to_run(metal):
    kernel = erf_kernel(compile_options={"math_mode": "fast"}, ensure_row_contiguous=False)
    elsewhere = []
    with sk.simulate() as run:
        assert is_erf(call(kernel)) and not metal
        thread = threading.Thread(target=lambda: elsewhere.append(call(kernel)))
        thread.start()
        thread.join()
    assert elsewhere == [call(kernel, init_value=2.0, stream=mx.cpu)] == ["from Metal"]

    definition, _, launch = metal
    assert len(run.launches) == 1
    assert definition["compile_options"] == {"math_mode": "fast"}
    assert definition["ensure_row_contiguous"] is False
    assert (launch["init_value"], launch["stream"]) == (2.0, mx.cpu)


def test_an_installed_simulator_serves_only_while_it_is_installed(metal):
    kernel = erf_kernel()
    sk.sim.install()
    try:
        assert is_erf(call(kernel))
    finally:
        sk.sim.uninstall()
    assert call(kernel) == "from Metal"


def test_mlx_generates_the_text_that_is_simulated(monkeypatch, capsys):
    kernel = erf_kernel()
    with sk.simulate():
        call(kernel, verbose=True)
    simulated = capsys.readouterr().out

    # With no Metal, MLX's own generator still runs under export.
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    records = []
    mx.export_function(records.append, lambda x: call(kernel, x), X)
    (primitive,) = [each for each in records if each.get("name") == "CustomKernel"]
    text = primitive["arguments"][1]
    assert "float erf(float x)" in text and "#include <steelkit" not in text
    assert text in simulated


@pytest.mark.parametrize(
    ("header", "source"),
    [
        ("", f"{HEADER}{SOURCE}"),
        (f"\ufeff{HEADER}".replace("\n", "\r\n"), f"\ufeff{SOURCE}"),
        (f"{HEADER}// no last newline, in C:\\", SOURCE),
    ],
    ids=["included by the source", "from a Windows editor", "ends in a comment"],
)
def test_text_from_files(header, source):
    with sk.simulate():
        assert is_erf(call(erf_kernel(source, header)))


def test_mentions_in_the_kits_headers_bind_nothing(metal):
    call(sk.kernel("k", ["batch"], ["out"], "#include <steelkit/core/tensor.h>\n"))
    assert "batch_strides" in metal[0]["header"] and "batch_strides" not in metal[0]["source"]


def test_an_error_after_an_include_points_into_the_python_file():
    header = """
        #include <steelkit/core/math.h>
        double wide; // too wide
    """
    kernel = sk.kernel("erf", ["x"], ["out"], SOURCE, header)
    with sk.simulate(), pytest.raises(sk.sim.CompileError) as caught:
        call(kernel)
    assert (caught.value.file, caught.value.line) == (__file__, line_here("too wide"))


def test_so_does_a_fault():
    source = """
        #include <steelkit/core/math.h>
        out[8] = 0; // too far
    """
    kernel = sk.kernel("erf", ["x"], ["out"], source)
    with sk.simulate(), pytest.raises(sk.sim.KernelFault, match="out") as caught:
        call(kernel)
    assert (caught.value.file, caught.value.line) == (__file__, line_here("too far"))


def test_a_source_cannot_include_under_a_condition():
    with sk.simulate():
        assert is_erf(call(erf_kernel(f"#if 0\n{HEADER}#endif\n{SOURCE}")))
        with pytest.raises(sk.sim.CompileError, match="belongs in header"):
            call(erf_kernel(f"#if 1\n{HEADER}#endif\n{SOURCE}"))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"source": Path("gemm.metal")}, TypeError, "source must be a string"),
        ({"header": None}, TypeError, "header must be a string"),
        ({"header": "#include <steelkit/mma.h>"}, ValueError, "line 1 of header"),
        ({"compile_options": {"math_mode": "quick"}}, ValueError, "math_mode"),
    ],
)
def test_bad_arguments_raise_at_the_definition(arguments, error, message):
    with pytest.raises(error, match=message):
        erf_kernel(**arguments)


def test_a_gradient_is_refused_until_it_is_given():
    kernel = erf_kernel()
    erf = mx.custom_function(lambda x: call(kernel, x))
    erf.vjp(lambda x, cotangent, _: cotangent * 1.1283792 * mx.exp(-x * x))
    with sk.simulate():
        with pytest.raises(ValueError, match="no derivative"):
            mx.grad(lambda x: call(kernel, x).sum())(X)
        slope = mx.grad(lambda x: erf(x).sum())(X)
    assert mx.allclose(slope, mx.grad(lambda x: mx.erf(x).sum())(X))
