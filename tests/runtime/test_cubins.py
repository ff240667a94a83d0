"""Hopper's machine code is compiled by the kit, and found by MLX."""

import os
import subprocess
import sys

import mlx.core as mx
import pytest

import mlx_steelkit as sk
from mlx_steelkit.core.chips import local_chip
from mlx_steelkit.runtime import cubins, routing
from tests.support.processes import printed

PRODUCT = """
import mlx.core as mx, mlx_steelkit as sk
x = mx.ones((64, 64), mx.bfloat16)
with sk.policy("kit"):
    print(sk.linear(x, x).min().item())
"""


@pytest.mark.gpu
def test_mlx_runs_the_stored_code(tmp_path):
    if not ((chip := local_chip()) and chip.is_hopper):
        pytest.skip("needs a Hopper GPU")

    def run():
        environment = os.environ | {"MLX_PTX_CACHE_DIR": str(tmp_path)}
        command = [sys.executable, "-c", PRODUCT]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    assert run().stdout == "64.0\n"
    (stored,) = tmp_path.glob("custom_kernel_steelkit*.ptx")
    written = stored.stat().st_mtime_ns
    assert run().stdout == "64.0\n" and stored.stat().st_mtime_ns == written
    stored.write_bytes(b"no machine code")
    assert "Failed to load compiled" in run().stderr


@pytest.mark.skipif(sys.platform != "linux", reason="MLX's CUDA back end is for Linux")
def test_an_entry_appears_whole_or_not_at_all(tmp_path, monkeypatch):
    def machine_code(text):
        if "broken" in text:
            raise RuntimeError("NVRTC stopped")
        return text.encode()

    monkeypatch.setenv("MLX_PTX_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cubins, "machine_code", machine_code)
    cubins.store("k", "slow preamble; header; __global__ void k() { broken; }", "header;")
    assert not list(tmp_path.iterdir())

    cubins.store("k", "slow preamble; header; __global__ void k() {}", "header;")
    code, symbols = (path.read_text() for path in sorted(tmp_path.iterdir()))
    assert code.endswith('header; extern "C" __global__ void k() {}') and "slow" not in code
    assert symbols == "mlx::core::cu::k\tk\n"


def test_a_thread_can_compile_once_the_main_one_has_finished():
    script = """
import threading
from mlx_steelkit.runtime import cubins
cubins._as_launched, cubins.store = lambda *_: ("name", "text"), print
def work():
    threading.main_thread().join()
    cubins.ahead(None, None, "header").result()
threading.Thread(target=work).start()
"""
    assert printed(script) == "name text header"


@pytest.mark.parametrize("norm", [None, (None, 1e-5)])
def test_a_layers_kernels_for_other_prompts_compile_ahead(monkeypatch, norm):
    def plan(rows, chip):
        x, w = mx.zeros((rows, 4096), mx.bfloat16), mx.zeros((4096, 4096), mx.bfloat16)
        return sk.explain(lambda x, w: sk.linear(x, w, norm=norm), x, w, chip=chip)[0]

    started = []
    monkeypatch.setattr(routing, "compile_ahead", started.extend)
    routing._compile_related(plan(1, "m3-max"))
    assert not started
    routing._compile_related(plan(1, "h100"))
    assert started[0] is plan(1, "h100").kernels[0]
    assert plan(1999, "h100").kernels[0] in started


def test_attentions_other_kernels_compile_ahead(monkeypatch):
    def plan(queries, keys):
        q, k = (mx.zeros((1, 8, length, 128), mx.bfloat16) for length in (queries, keys))
        options = {"scale": 0.1, "mask": "causal" if queries > 1 else None}
        return sk.explain(
            lambda q, k: sk.scaled_dot_product_attention(q, k, k, **options), q, k, chip="h100"
        )[0]

    started = []
    monkeypatch.setattr(routing, "compile_ahead", started.extend)
    routing._compile_related(plan(1, 23))
    assert {*plan(1, 3000).kernels, *plan(900, 900).kernels} <= set(started)
