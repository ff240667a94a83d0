"""Fixtures that send each launch through arm64_driver.cpp, under qemu-user.

They need Debian's qemu-user and libc6-arm64-cross.
"""

import ctypes
import inspect
import io
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from mlx_steelkit import sim
from mlx_steelkit.sim import abi, launcher, stock_kernels, workers
from mlx_steelkit.sim.compiler import build, toolchain

ARM64 = toolchain.Target("aarch64", "linux")


SYSROOT = Path("/usr/aarch64-linux-gnu")


@pytest.fixture(scope="session")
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
