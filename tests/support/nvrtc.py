"""Compiles Hopper listings with NVRTC, which needs no GPU."""

import importlib.util
from pathlib import Path


def compile_for_hopper(source):
    """Returns the cubin and the compiler's log, with ptxas's register report."""
    from cuda.bindings import nvrtc

    roots = importlib.util.find_spec("nvidia").submodule_search_locations
    includes = [path for root in roots for path in Path(root).glob("cu13/include")]
    options = [
        "--gpu-architecture=sm_90a",
        "--device-as-default-execution-space",
        "--ptxas-options=-v",
        "--no-cache",
        *(f"--include-path={path}" for path in includes),
    ]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"listing.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
        nvrtc.nvrtcGetProgramLog(program, log)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise RuntimeError(log.decode())
        cubin = b" " * nvrtc.nvrtcGetCUBINSize(program)[1]
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return cubin, log.decode()
    finally:
        nvrtc.nvrtcDestroyProgram(program)
