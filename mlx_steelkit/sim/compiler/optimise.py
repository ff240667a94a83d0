"""A kernel as a GPU's compiler would leave it: one function of optimised, scalar LLVM IR.

The function is `entry`. Its arguments are the kernel's buffers, which alias nothing, as in Apple's
compiler. Threadgroup variables are globals, and thread positions and collectives remain calls of
the hooks in msl/hooks.h. Sizes are not known to it, since they arrive in buffers.
"""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from ..places import Places
from ..run import MacOS
from ..signature import Signature
from . import build, layout, toolchain
from .diagnostics import Refusal
from .tokens import Listing

# Everything is inlined, and a loop of constant length is unrolled whole or not at all.
_OPTIONS = (
    *("-inline-threshold=1000000", "-unroll-threshold=4000"),
    *("-unroll-runtime=false", "-unroll-allow-partial=false"),
)
# What the optimiser may assume of the hooks: a position never changes, and only a barrier or a
# tensor operation touches the kernel's memory.
_POSITION = "nounwind willreturn speculatable memory(none)"
_COLLECTIVE = "convergent nounwind willreturn memory(inaccessiblemem: readwrite)"
_HOOKS = {
    **dict.fromkeys(("query", "lane"), _POSITION),
    **dict.fromkeys(("shuffle", "ballot", "combine", "mma", "enter", "leave"), _COLLECTIVE),
}
_HOOK = re.compile(r"^(.*@__sim_(\w+)\(.*\))(?: #\d+)?$", re.MULTILINE)
_THREADGROUP = re.compile(r"= call .*@__sim_threadgroup\(i32 [a-z ]*(\d+).*")
_DEFINITION = re.compile(
    r"^define (?:(?:dso_local|internal|linkonce_odr|weak_odr) )*", re.MULTILINE
)


class Optimised(NamedTuple):
    code: str
    variables: list[layout.Variable]
    listing: Listing

    @property
    def threadgroup_bytes(self) -> int:
        return max((each.offset + each.size for each in self.variables), default=0)


def kernel(signature: Signature, macos: MacOS, places: Places) -> Optimised:
    """Raises CompileError for what Metal would not compile."""
    program = signature.program_of_buffers
    path = build.entry(".json", program, macos, toolchain.GPU)
    if not build.is_intact(path):
        try:
            code, variables, listing = build.lower(program, macos, False, toolchain.GPU)
        except Refusal as refusal:
            raise refusal.as_error(signature.definition.name, places) from None
        code = optimise(_as_one_kernel(code, variables))
        build.publish(path, json.dumps([code, variables, listing.lines]).encode())
    code, variables, lines = json.loads(path.read_bytes())
    return Optimised(code, [layout.Variable(*fields) for fields in variables], Listing(lines))


def optimise(code: str, flags: Sequence[str] = ()) -> str:
    command = ["clang", *toolchain.GPU.flags, "-O3", "-w", "-emit-llvm", *flags]
    command += ["-fno-vectorize", "-fno-slp-vectorize"]
    command += [word for option in _OPTIONS for word in ("-mllvm", option)]
    return toolchain.run([*command, "-x", "ir", "-", "-o", "-"], code)


def _as_one_kernel(code: str, variables: list[layout.Variable]) -> str:
    code = _THREADGROUP.sub(r"= ptrtoint ptr addrspace(3) @threadgroup\1 to i64", code)
    for index, variable in enumerate(variables):
        array = f"[{variable.size} x i8] undef, align 16"
        code += f"@threadgroup{index} = internal addrspace(3) global {array}\n"
    code = _DEFINITION.sub("define internal ", code)
    code = code.replace("define internal void @entry(", "define void @entry(")
    code = re.sub(r",? comdat(\(\S+\))?(?!\s+any)", "", code)
    code = re.sub(r"^(attributes .*) noinline\b", r"\1", code, flags=re.MULTILINE)
    code = re.sub(r"^  call void @__sim_reached_end.*\n", "", code, flags=re.MULTILINE)
    # Even Metal's safe math joins a product and a sum in one FMA.
    code = re.sub(r"= (fadd|fsub|fmul) ", r"= \1 contract ", code)
    return _HOOK.sub(_promised, code)


def _promised(hook: re.Match[str]) -> str:
    line, name = hook.groups()
    if name not in _HOOKS:
        return hook[0]
    if not line.startswith("declare"):
        return line
    if name == "lane":
        line = re.sub(r"i32 @", "range(i32 0, 32) i32 @", line)
    return f"{line} {_HOOKS[name]}"
