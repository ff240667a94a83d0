"""The simulator is cross-built for macOS. The tests named `test_arm64_*` run it on arm64 Linux."""

import struct

import mlx.core as mx
import pytest

from mlx_steelkit.sim.compiler import build, toolchain
from mlx_steelkit.sim.run import MacOS
from mlx_steelkit.sim.signature import Definition, Signature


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


@pytest.mark.sweep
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
