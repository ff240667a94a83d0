"""`sim.install` and `pytest --simulate-metal` serve code that was written for a Mac."""

import os

import mlx.core as mx
import pytest

from mlx_steelkit import sim
from tests.support.processes import printed, python

needs_no_gpu = pytest.mark.skipif(mx.is_available(mx.gpu), reason="a real GPU is left as it is")

CONFTEST = """
import mlx.core as mx, pytest

KERNEL = None
if mx.metal.is_available() and mx.default_device() == mx.gpu:
    KERNEL = mx.fast.metal_kernel("at", ["x", "i"], ["out"], "out[0] = x[i];")

@pytest.fixture
def at():
    if KERNEL is None:
        pytest.skip()
    return mx.compile(lambda x, i: KERNEL(
        inputs=[x, i], output_shapes=[()], output_dtypes=[x.dtype],
        grid=(1, 1, 1), threadgroup=(1, 1, 1))[0])
"""
SUITE = """
import mlx.core as mx

def test_last(at):
    assert at(mx.arange(8), 7).item() == 7

def test_past_the_end(at):
    at(mx.arange(8), 8)
"""
NO_BACK_END = "raise ImportError('libmlx.so: cannot open shared object file')"


def pytest_in(folder, *options, **environment):
    # Named with -p, so that the test does not depend on how the package was installed.
    arguments = ["-m", "pytest", "-q", "-p", "pytest_steelkit", "--rootdir", folder, folder]
    return python(*arguments, *options, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", **environment)


@needs_no_gpu
def test_install_and_uninstall():
    before = mx.fast.metal_kernel, mx.metal.is_available, mx.gpu
    try:
        sim.install(metal_available=True)
        assert mx.metal.is_available() and mx.default_device() == mx.gpu
        assert mx.add(1, 2, stream=mx.gpu).item() == 3
        sim.install()
        assert mx.fast.metal_kernel is sim.metal_kernel and not mx.metal.is_available()
    finally:
        sim.uninstall()
    assert (mx.fast.metal_kernel, mx.metal.is_available, mx.gpu) == before


@needs_no_gpu
def test_option_simulates_a_whole_suite(tmp_path):
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "test_suite.py").write_text(SUITE)
    assert "2 skipped" in pytest_in(tmp_path).stdout
    report = pytest_in(tmp_path, "--simulate-metal").stdout
    assert "1 failed, 1 passed" in report and "thread 0 reads x[8]" in report


def test_plugin_imports_nothing_until_asked():
    assert printed("import sys, pytest_steelkit; print('mlx.core' in sys.modules)") == "False"


def test_option_without_a_back_end_names_the_extra(tmp_path):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken" / "mlx.py").write_text(NO_BACK_END)
    checkout = os.path.dirname(os.path.dirname(sim.__path__[0]))
    path = os.pathsep.join([str(tmp_path / "broken"), checkout])
    result = pytest_in(tmp_path, "--simulate-metal", PYTHONPATH=path)
    assert result.returncode == pytest.ExitCode.USAGE_ERROR and "[cpu]" in result.stderr
