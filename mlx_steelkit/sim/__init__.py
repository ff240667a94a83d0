"""Runs, checks and profiles Metal kernels on a CPU."""

from .errors import CompileError, KernelFault
from .kernel import metal_kernel
from .patching import install, uninstall
from .profiler.profile import Profile
from .run import Counters, Launch, Run

__all__ = [
    "CompileError",
    "Counters",
    "KernelFault",
    "Launch",
    "Profile",
    "Run",
    "install",
    "metal_kernel",
    "uninstall",
]
