"""From a Metal kernel to PTX: the profiler's optimised code, with NVIDIA's hooks linked in.

The kernel is named `kernel`, and takes the `device` buffers. The `constant` ones are read from the
module's variable `constants`, so no size is known when it is compiled.
"""

import functools
import math
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

from mlx_steelkit.sim.compiler import build, ir, optimise, toolchain
from mlx_steelkit.sim.launcher import Dispatch
from mlx_steelkit.sim.profiler import dataflow, pricing
from mlx_steelkit.sim.run import MacOS
from mlx_steelkit.sim.signature import Parameter

_HOOKS = Path(__file__).with_name("hooks.h")
_MACOS = MacOS.parse("15")
_POINTER = r"(ptr(?: addrspace\(\d\))?)[^,]*? align (\d+)[^,%]* (%[^,]+), "
_COPY = re.compile(rf"(?:tail )?call void @llvm\.memcpy\S*?\({_POINTER}{_POINTER}i64 (\d+), .*")
_SLOT = 32  # bytes; a constant buffer takes a whole number of these


class Compiled(NamedTuple):
    ptx: str
    constants: bytes


def compile_for_nvidia(dispatch: Dispatch) -> Compiled:
    if any(n % size for n, size in zip(dispatch.grid, dispatch.threadgroup, strict=True)):
        raise ValueError(f"the grid {dispatch.grid} has partial threadgroups")
    constants, arguments, alignments = b"", [], []
    for index, parameter in enumerate(dispatch.signature.parameters):
        if parameter.space == "device":
            arguments.append(f"ptr addrspace(1) %buffer{index}")
            alignments.append((f"%buffer{index}", _row_alignment(dispatch, parameter)))
        else:
            offset = f"(i8, ptr addrspace(4) @constants, i64 {len(constants)})"
            arguments.append(f"ptr addrspace(4) getelementptr {offset}")
            constants += dispatch.contents(parameter)
            constants += bytes(-len(constants) % _SLOT)
    code = optimise.kernel(dispatch.signature, _MACOS, dispatch.places).code
    settings = (code, arguments, len(constants), alignments, dispatch.threadgroup)
    path = build.entry(".ptx", settings, _HOOKS.read_bytes(), Path(__file__).read_bytes())
    if not build.is_intact(path):
        code = _linked(_with_kernel(code, arguments, len(constants)), dispatch.threadgroup)
        command = ["clang", *toolchain.GPU.flags, "-O3", "-w", "-Xclang", "-disable-llvm-passes"]
        code = _aligned(code, dict(alignments))
        build.publish(path, toolchain.run([*command, "-x", "ir", "-", "-o", "-"], code).encode())
    return Compiled(path.read_text(), constants)


def _with_kernel(code: str, arguments: list[str], constant_bytes: int) -> str:
    buffers = (each.replace(" %", " noalias %") for each in arguments if "%buffer" in each)
    code = code.replace("define void @entry(", "define internal void @entry(")
    code = re.sub(r"(call .*)@llvm\.(exp2?|log2?|tanh)\.f32", r"\1@lowered_\2", code)
    lowered = sorted(set(re.findall(r"@lowered_\w+", code)))
    return code + "\n".join([
        *(f"declare float {name}(float)" for name in lowered),
        f"@constants = addrspace(4) externally_initialized global [{constant_bytes + _SLOT} x i8] "
        "zeroinitializer, align 16",
        f"define ptx_kernel void @kernel({', '.join(buffers)}) convergent {{",
        "start:",
        f"  call void @entry({', '.join(arguments)}) alwaysinline",
        "  ret void",
        "}\n",
    ])  # fmt: skip


def _linked(code: str, threadgroup: tuple[int, int, int]) -> str:
    with tempfile.NamedTemporaryFile(suffix=".bc") as hooks:
        Path(hooks.name).write_bytes(_hooks(threadgroup, "@__sim_mma(" in code))
        link = ["-Xclang", "-mlink-builtin-bitcode", "-Xclang", hooks.name]
        return optimise.optimise(code, ["-fno-discard-value-names", *link])


@functools.cache
def _hooks(threadgroup: tuple[int, int, int], uses_mma: bool) -> bytes:
    macros = dict(zip(("SIZE_X", "SIZE_Y", "SIZE_Z"), threadgroup, strict=True), USES_MMA=uses_mma)
    command = ["clang", *(flag for flag in toolchain.GPU.flags if flag != "-S"), "-std=c++20"]
    command += [f"-D{name}={int(value)}" for name, value in macros.items()]
    # Left unoptimised, so that __builtin_constant_p is answered after they are inlined.
    command += ["-O3", "-Xclang", "-disable-llvm-passes", "-c", "-emit-llvm", f"-I{build.INCLUDE}"]
    with tempfile.TemporaryDirectory() as folder:
        toolchain.run([*command, "-x", "c++", _HOOKS, "-o", Path(folder, "hooks.bc")])
        return Path(folder, "hooks.bc").read_bytes()


def _row_alignment(dispatch: Dispatch, parameter: Parameter) -> int:
    """In bytes, of the start of every row."""
    views = dispatch.outputs if parameter.role == "output" else dispatch.inputs
    view = views[parameter.operand]
    steps = (step for step, size in zip(view.strides, view.array.shape, strict=True) if size > 1)
    pitches = (step * view.array.itemsize for step in steps if step != 1)
    return math.gcd(dataflow.WIDEST_ACCESS, *pitches)


def _aligned(code: str, alignments: dict[str, int]) -> str:
    """An Apple GPU loads adjacent elements at once from anywhere, and NVIDIA's only if aligned.

    Threads share a row out in equal runs, so a run is taken to be aligned as its length and its
    buffer's rows allow. Its constant offset counts too, since it may be some fields of a struct.
    """
    module, types = ir.Module(code), dataflow.named_types(code)
    for function in module.functions:
        graph = dataflow.Graph(function, types)
        for run in graph.runs():
            if run[0].space not in (dataflow.DEVICE, dataflow.THREADGROUP):
                continue
            origins = graph.origins(run[0].pointer.rpartition(" ")[2])
            rows = (alignments[each] for each in origins if each in alignments)
            offset = run[0].address.constant
            start = math.gcd(dataflow.WIDEST_ACCESS, pricing.extent(run), offset, *rows)
            for access in run:
                alignment = math.gcd(start, access.address.constant - offset)
                line = access.instruction.line
                function.body[line] = _promised(function.body[line], access, alignment)
    return _COPY.sub(_as_vectors, module.render(metadata=True, host=False))


def _as_vectors(copy: re.Match[str]) -> str:
    """The back end would move at most 8 bytes at a time."""
    target, target_alignment, to, source, source_alignment, origin, size = copy.groups()
    if int(size) % 16:
        return copy[0]
    name, type = f"%copied.{copy.start()}", f"<{int(size) // 4} x i32>"
    load = f"{name} = load {type}, {source} {origin}, align {source_alignment}"
    return f"{load}\n  store {type} {name}, {target} {to}, align {target_alignment}"


def _promised(text: str, access: dataflow.Access, alignment: int) -> str:
    """A memcpy states an alignment for each of its two pointers."""
    stated = list(re.finditer(r"(?<=align )\d+", text))
    found = stated[access.field if access.instruction.opcode.startswith("llvm.") else -1]
    return f"{text[: found.start()]}{max(alignment, int(found[0]))}{text[found.end() :]}"
