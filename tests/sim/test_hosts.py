"""Other hosts: arm64 Linux runs under qemu-user, and macOS is cross-built.

For arm64, tests from the other files run again with each launch sent through arm64_driver.cpp.
That needs Debian's qemu-user and libc6-arm64-cross.
"""

import ctypes
import inspect
import io
import os
import platform
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import pytest
from sim import test_calibration, test_faults, test_language, test_simdgroups, test_survival

from mlx_steelkit import sim
from mlx_steelkit.sim import abi, launcher, stock_kernels, workers
from mlx_steelkit.sim.compiler import build, toolchain
from mlx_steelkit.sim.run import MacOS
from mlx_steelkit.sim.signature import Definition, Signature

ARM64 = toolchain.Target("aarch64", "linux")
SYSROOT = Path("/usr/aarch64-linux-gnu")

both_modes = pytest.mark.parametrize("checked", [True, False], ids=["checked", "unchecked"])


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("arm64 is emulated only on x86-64 Linux")
    if not (shutil.which("qemu-aarch64") and (SYSROOT / "lib/libc.so.6").exists()):
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("needs: apt-get install qemu-user libc6-arm64-cross")
    program = tmp_path_factory.mktemp("arm64") / "driver"
    source, compiled = Path(__file__).with_name("arm64_driver.cpp"), program.with_suffix(".o")
    flags = [*ARM64.flags, *ARM64.libc_flags, f"-I{sim.__path__[0]}/include", "-std=c++20"]
    toolchain.run(["clang", *flags, "-c", source, "-o", compiled])
    libraries = [build.runtime_library(ARM64), SYSROOT / "lib/libm.so.6", SYSROOT / "lib/libc.so.6"]
    loader = "--dynamic-linker=/lib/ld-linux-aarch64.so.1"
    toolchain.run(["ld.lld", "-pie", loader, compiled, *libraries, "-o", program])
    return program


def emulate(driver, kernel, job, timeout):
    """What `workers.execute` does, in an arm64 process."""
    buffers = job.buffers[: job.buffer_count]
    spans = [(each.address + each.begin, each.end - each.begin) for each in buffers]
    result = subprocess.run(
        ["qemu-aarch64", "-L", SYSROOT, driver],
        input=bytes(job) + b"".join(ctypes.string_at(*span) for span in spans),
        env={**os.environ, "KERNEL": str(kernel), "MICROSECONDS": str(int(timeout * 1e6))},
        capture_output=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
    reply = io.BytesIO(result.stdout)
    report = abi.Report.from_buffer_copy(reply.read(ctypes.sizeof(abi.Report)))
    for buffer, (address, size) in zip(buffers, spans, strict=True):
        ctypes.memmove(address, reply.read(size), size)
        if buffer.cells:
            elements = size // buffer.item_size
            size = 8 * elements + elements // abi.CELLS_PER_PAGE + 1
            ctypes.memmove(buffer.cells, reply.read(size), size)
    report.fault.text = reply.read()
    return [report]


@pytest.fixture
def on_arm64(driver, monkeypatch):
    launches = []

    class Emulated(launcher.Variant):
        def __init__(self, signature, macos, checked, places):
            super().__init__(signature, macos, checked, places)
            self.module = build.kernel(signature.program, macos, checked, ARM64)

        def launch(self, *arguments):
            launches.append(self.name)
            library = self.module.library
            monkeypatch.setattr(workers, "execute", lambda *job: emulate(driver, library, *job))
            return super().launch(*arguments)

    monkeypatch.setattr(launcher, "Variant", Emulated)
    monkeypatch.setattr(stock_kernels, "kernel", inspect.unwrap(stock_kernels.kernel))
    yield
    assert launches


@both_modes
def test_arm64_computes(on_arm64, checked):
    test_language.test_scalars(checked)
    test_language.test_vectors(checked)
    test_language.test_atomics_across_threadgroups(checked)
    test_simdgroups.test_all_lanes(sim.Run(checked=checked))
    test_simdgroups.test_lanes_meet_again_after_diverging(sim.Run(checked=checked))
    test_simdgroups.test_products_share_operands_and_results(sim.Run(checked=checked))
    test_calibration.test_steel_gemm(mx.bfloat16, "nt", checked)


@pytest.mark.parametrize(
    "name",
    ["read past the end", "local index", "local pointer", "misaligned vector", "write after read",
     "one output twice", "different barriers", "division by zero", "wild read"],
)  # fmt: skip
def test_arm64_finds_faults(on_arm64, name):
    test_faults.test_fault(*test_faults.FAULTS[name])


@pytest.mark.parametrize("name", ["endless loop", "recursion", "huge local", "trap"])
def test_arm64_turns_signals_into_faults(on_arm64, name):
    test_survival.test_disaster_is_an_exception(*test_survival.DISASTERS[name], checked=True)


def mach_o_symbols(library, cpu):
    """The names that a dylib for `cpu` defines, and those that it needs."""
    data = library.read_bytes()
    magic, cpu_type, _, file_type, commands = struct.unpack_from("<5I", data)
    assert (magic, file_type) == (0xFEEDFACF, 6)
    assert cpu_type == {"x86_64": 0x1000007, "aarch64": 0x100000C}[cpu]
    offsets, offset = {}, 32
    for _ in range(commands):
        command, size = struct.unpack_from("<2I", data, offset)
        offsets[command], offset = offset, offset + size
    assert cpu == "x86_64" or 0x1D in offsets, "macOS on arm64 loads only signed code"

    table, count, strings = struct.unpack_from("<3I", data, offsets[0x2] + 8)
    defined, needed = set(), set()
    for entry in range(table, table + 16 * count, 16):
        start, kind = struct.unpack_from("<IB", data, entry)
        name = data[strings + start : data.index(b"\0", strings + start)].decode()
        if kind & 1:
            (defined if kind & 0xE else needed).add(name)
    return defined, needed


@pytest.mark.parametrize("cpu", ["aarch64", "x86_64"])
def test_macos_libraries_build_and_lack_no_symbol(cpu):
    target = toolchain.Target(cpu, "macos")
    source = """
        threadgroup bfloat t[32];
        uint i = thread_position_in_grid.x;
        t[i] = bfloat(exp(half(i)));
        threadgroup_barrier(mem_flags::mem_threadgroup);
        out[i] = simd_sum(sin(float(t[31 - i])));
    """
    signature = Signature(Definition("k", (), ("out",), source, "", False), [], [mx.float32], [])
    runtime, needed = mach_o_symbols(build.runtime_library(target), cpu)
    assert "___sim_work" in runtime
    for checked in (True, False):
        module = build.kernel(signature.program, MacOS.parse("26"), checked, target)
        defined, wanted = mach_o_symbols(module.library, cpu)
        assert "___sim_entry" in defined and "___sim_barrier" in wanted
        needed |= wanted - runtime
    system = (toolchain.zig().parent / "lib/libc/darwin/libSystem.tbd").read_text()
    assert needed <= set(system.replace(",", " ").replace("'", " ").split())
