"""NVIDIA's assembler, which allocates the registers. It needs no GPU."""

import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import NamedTuple

APPLE_REGISTERS = 128  # the most that a thread can have
# The assembler's choice can move a time by half, so each kernel gets the best of several caps.
_LOWER_CAPS = (96, 64, 48)
_REGISTER_FILE = 65536


class Assembled(NamedTuple):
    cubin: bytes
    registers: int
    stack_bytes: int  # spills, and local arrays that are not in registers


def within_apples_limit(ptx: str, threads: int) -> list[Assembled]:
    """The build that spills least comes first.

    Given a cap, the assembler schedules up to it, and often spills a little where it would have
    needed fewer registers if left alone. So its own choice counts too, if that is within the limit.
    """
    limit = min(APPLE_REGISTERS, _REGISTER_FILE // threads)
    builds = (_assemble(ptx, None), _assemble(ptx, limit))
    return sorted((x for x in builds if x.registers <= limit), key=lambda x: x.stack_bytes)


def at_each_cap(ptx: str, threads: int) -> list[Assembled]:
    """Leaves out the caps that bind nothing, and those below one that already spills much."""
    found = within_apples_limit(ptx, threads)
    for cap in _LOWER_CAPS:
        if cap < found[-1].registers and found[-1].stack_bytes <= 256:
            found.append(_assemble(ptx, cap))
    return found


def _assemble(ptx: str, cap: int | None) -> Assembled:
    if cap:
        ptx = re.sub(r"(\.entry kernel\([^)]*\))", rf"\1\n.maxnreg {cap}", ptx)
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        command: list[str | Path] = [_program(), "-v", "-arch=sm_90", source, "-o", cubin]
        report = subprocess.run(command, capture_output=True, text=True).stderr
        found = re.search(r"(\d+) bytes stack frame.*Used (\d+) registers", report, re.DOTALL)
        if found is None:
            raise RuntimeError(f"ptxas failed:\n{report}")
        return Assembled(cubin.read_bytes(), int(found[2]), int(found[1]))


def _program() -> str:
    from_wheel = Path(sysconfig.get_path("purelib"), "nvidia", "cu13", "bin")
    path = shutil.which("ptxas", path=os.pathsep.join([str(from_wheel), *os.get_exec_path()]))
    if path is None:
        raise RuntimeError("ptxas is not installed: pip install 'mlx-steelkit[dev]'")
    return path
