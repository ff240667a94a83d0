"""Whatever a kernel does, the interpreter lives and the next launch works."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from mlx_steelkit import sim
from mlx_steelkit.sim.compiler import toolchain
from tests.support.probes import launch
from tests.support.processes import printed

RECURSION = "int deep(int n) { volatile int a[8]; a[0] = n; return deep(n + 1) + a[0]; }\n"
DISASTERS = {
    "endless loop": ("while (true) {}", "timeout"),
    "endless barriers": ("for (;;) threadgroup_barrier(mem_flags::mem_none);", "timeout"),
    "recursion": ("out[i] = deep(0);", "stack-overflow"),
    "huge local": ("volatile int a[1 << 20]; a[i] = 1; out[i] = a[0];", "stack-overflow"),
    "wild pointer": ("*(volatile device int*)ulong(8 * i + 8) = 1;", "wild-pointer"),
    "trap": ("__builtin_trap();", "trap"),
}


def healthy(run=None):
    source = "int a[64]; for (int k = 0; k < 64; k++) a[k] = k; out[i] = simd_sum(a[i]);"
    return launch(source, threads=64, group=32, run=run).tolist() == [496] * 32 + [1520] * 32


@pytest.mark.sweep(
    keep=["endless loop-checked", "recursion-checked", "wild pointer-unchecked", "trap-checked"]
)
@pytest.mark.parametrize("checked", [True, False], ids=["checked", "unchecked"])
@pytest.mark.parametrize(("source", "kind"), DISASTERS.values(), ids=DISASTERS)
def test_disaster_is_an_exception(source, kind, checked):
    run = sim.Run(checked=checked, timeout=0.2 if kind == "timeout" else 60)
    with pytest.raises(sim.KernelFault) as caught:
        launch(source, RECURSION, threads=64, group=32, run=run)
    assert caught.value.kind == kind
    assert not checked or caught.value.line == 1
    assert healthy(sim.Run(checked=checked))


def test_timeout_is_for_each_threadgroup():
    source = "float v = 0; for (int k = 0; k < 200000; k++) v += 1; out[i] = v;"
    out = launch(source, threads=2000, group=1, run=sim.Run(timeout=0.5))
    assert (out == 200000).all()


def test_ctrl_c_stops_a_launch():
    script = (
        "import os, signal, threading, time\n"
        "from tests.support.probes import launch\n"
        "from tests.sim.test_survival import healthy\n"
        "def interrupt():\n"
        "    while threading.active_count() < 3: time.sleep(0.05)\n"
        "    os.kill(os.getpid(), signal.SIGINT)\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "threading.Thread(target=interrupt).start()\n"
        "try: launch('while (true) {}')\n"
        "except KeyboardInterrupt: print(healthy())\n"
    )
    assert printed(script) == "True"


def test_launches_from_several_threads():
    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(lambda _: healthy(), range(6)))


@pytest.mark.sweep
def test_cache_is_reused_and_survives_damage(tmp_path, monkeypatch):
    script = "from tests.sim.test_survival import healthy; print(healthy())"
    assert printed(script, STEELKIT_CACHE_DIR=str(tmp_path)) == "True"
    for damage in (lambda data: data[: len(data) // 2], lambda data: data[:64].ljust(len(data))):
        entries = [file for file in tmp_path.glob("simulator/*") if file.suffix != ".crc"]
        assert {file.suffix for file in entries} == {".so", ".json", ".h", ".pch"}
        for file in entries:
            file.write_bytes(damage(file.read_bytes()))
        assert printed(script, STEELKIT_CACHE_DIR=str(tmp_path)) == "True"

    monkeypatch.setenv("STEELKIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(toolchain, "attempt", lambda *_: pytest.fail("compiled again"))
    assert healthy()


def test_import_is_light():
    script = (
        "import sys, mlx_steelkit.sim\n"
        "print([m for m in ('numpy', 'ziglang', 'mlx_steelkit.sim.launcher') if m in sys.modules])"
    )
    assert printed(script) == "[]"


def test_missing_compiler_names_the_extra():
    script = (
        "import sys; sys.modules['ziglang'] = None\n"
        "from tests.support.probes import launch\n"
        "try: launch('out[0] = 1;')\n"
        "except ImportError as error: print(error)"
    )
    assert "mlx-steelkit[sim]" in printed(script)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ['-"a" $LIB\\ \n\udcff', "~no such user"], ids=["odd", "tilde"])
def test_any_legal_path_can_hold_the_cache(name, tmp_path, monkeypatch):
    if sys.platform == "darwin":
        name = name.replace("\udcff", "é")  # its file names are UTF-8
    monkeypatch.chdir(tmp_path)
    script = (
        "from tests.support.probes import launch\n"
        "from tests.sim.test_profiler import profile\n"
        "print(launch('out[0] = 3;').item(), profile('out[i] = x[i];').slots)"
    )
    assert printed(script, STEELKIT_CACHE_DIR=name) == "3.0 2"
    assert len(list((tmp_path / name / "simulator").glob("*.so"))) == 3


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["endless loop", "recursion", "huge local", "trap"])
def test_arm64_turns_signals_into_faults(on_arm64, name):
    test_disaster_is_an_exception(*DISASTERS[name], checked=True)
