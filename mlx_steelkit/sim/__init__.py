"""Runs, checks and counts Metal kernels on a CPU."""

from .errors import CompileError, KernelFault
from .kernel import metal_kernel
from .patching import install, uninstall
from .run import Counters, Launch, Run

__all__ = [
    "CompileError",
    "Counters",
    "KernelFault",
    "Launch",
    "Run",
    "install",
    "metal_kernel",
    "uninstall",
]
