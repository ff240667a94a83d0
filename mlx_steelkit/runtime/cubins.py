"""Compiles Hopper kernels side by side, and keeps their machine code on disk.

MLX compiles a custom CUDA kernel anew in every process, one at a time, behind a preamble that takes
longer than the kernel. It does look in its own disk cache first, so the kit puts the code there. If
that fails, or MLX looks under another name, MLX compiles the kernel as usual and reports any error.
"""

import contextlib
import ctypes
import functools
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlx_steelkit.codegen.listing import CUDA_PREAMBLE
from mlx_steelkit.codegen.source import KernelSource
from mlx_steelkit.core import cache
from mlx_steelkit.core.chips import MLX_VERSION
from mlx_steelkit.core.dtypes import dtype_named

# What the signature that MLX writes needs of its preamble.
_MLX_NAMES = """\
namespace cooperative_groups {}
namespace mlx::core::cu {
using Shape = PerDimension<int>;
using Strides = PerDimension<int64_t>;
}
"""
_HASH_SEED = 0xC70F6907  # of std::hash<std::string> in libstdc++

_compilers = ThreadPoolExecutor(thread_name_prefix="steelkit-nvrtc")


def ahead(kernel: Callable[..., Any], source: KernelSource, header: str) -> Future[None]:
    """Starts on `kernel`, which `mx.fast.cuda_kernel` made of `source` with this `header`."""
    job = functools.partial(store, *_as_launched(kernel, source), header)
    try:
        return _compilers.submit(job)
    except RuntimeError:  # an executor refuses work once the main thread has finished
        done: Future[None] = Future()
        done.set_result(job())
        return done


def _as_launched(kernel: Callable[..., Any], source: KernelSource) -> tuple[str, str]:
    """The name and the whole text that MLX gives it, which depend on no size."""
    events: list[dict[str, Any]] = []
    launch = functools.partial(
        kernel,
        output_shapes=[(1,)] * len(source.outputs),
        output_dtypes=[dtype_named(dtype) for dtype in source.outputs.values()],
        grid=(1, 1, 1),
        threadgroup=(1, 1, 1),
    )
    inputs = [mx.zeros(1, dtype_named(dtype)) for dtype in source.inputs.values()]
    mx.export_function(events.append, lambda *arrays: launch(inputs=list(arrays)), *inputs)
    (arguments,) = (each["arguments"] for each in events if each.get("name") == "CustomKernel")
    return arguments[0], arguments[1]


def store(name: str, text: str, header: str) -> None:
    with contextlib.suppress(OSError, AttributeError, RuntimeError):
        path = entry(name, text)
        if path.exists():
            return
        own = text[text.index(header) :].replace(
            f"__global__ void {name}(", f'extern "C" __global__ void {name}('
        )
        code = machine_code(CUDA_PREAMBLE + _MLX_NAMES + own)
        path.parent.mkdir(parents=True, exist_ok=True)
        # MLX takes the code's presence to mean that the table of symbols is there too.
        with cache.publishing(path) as cubin, cache.publishing(path.with_suffix(".txt")) as symbols:
            cubin.write_bytes(code)
            symbols.write_text(f"mlx::core::cu::{name}\t{name}\n")


def entry(name: str, text: str) -> Path:
    """Where MLX looks for a custom kernel's code."""
    hashed = _libraries()._ZSt11_Hash_bytesPKvmm
    hashed.argtypes = [ctypes.c_char_p, ctypes.c_size_t, ctypes.c_size_t]
    hashed.restype = ctypes.c_size_t
    key = hashed(text.encode(), len(text.encode()), _HASH_SEED)
    return folder() / f"{name}_{key:x}.ptx"


def folder() -> Path:
    default = Path(tempfile.gettempdir(), "mlx", MLX_VERSION, "ptx")
    return Path(os.environ.get("MLX_PTX_CACHE_DIR", default))


@functools.cache
def _libraries() -> ctypes.CDLL:
    """MLX's extension, whose handle also finds the symbols of the NVRTC and libstdc++ it links."""
    return ctypes.CDLL(mx.__file__)


def machine_code(text: str) -> bytes:
    nvrtc, program, size = _libraries(), ctypes.c_void_p(), ctypes.c_size_t()
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    includes = [*Path(mx.__file__).parents[1].glob("nvidia/*/include"), Path(toolkit, "include")]
    options = [b"--gpu-architecture=sm_90a", b"--device-as-default-execution-space"]
    options += [b"--include-path=" + bytes(path) for path in includes]
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), text.encode(), b"steelkit.cu", 0, None, None)
    try:
        listed = (ctypes.c_char_p * len(options))(*options)
        if status := nvrtc.nvrtcCompileProgram(program, len(options), listed):
            raise RuntimeError(f"NVRTC stopped with status {status}")
        nvrtc.nvrtcGetCUBINSize(program, ctypes.byref(size))
        code = ctypes.create_string_buffer(size.value)
        nvrtc.nvrtcGetCUBIN(program, code)
        return code.raw
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
