"""The three places where a kernel can run: Metal, CUDA and the simulator."""

import functools
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from mlx_steelkit import sim
from mlx_steelkit.codegen.source import KernelSource
from mlx_steelkit.dispatch.plan import Plan
from mlx_steelkit.runtime import cache

# Takes the keywords of a `mx.fast.metal_kernel` call.
Launcher = Callable[..., list[mx.array]]


def launcher(source: KernelSource, plan: Plan, run: sim.Run | None) -> Launcher:
    if run is not None:
        return functools.partial(_build(sim.metal_kernel, source).launch, run, plan)
    if plan.layer == "hopper":
        return _build_cuda(source)
    return _build(mx.fast.metal_kernel, source)


def _arguments(source: KernelSource) -> dict[str, Any]:
    return {
        "name": source.name,
        "input_names": list(source.inputs),
        "output_names": list(source.outputs),
        "source": source.body,
        "header": source.header,
        "ensure_row_contiguous": False,
    }


@functools.lru_cache(maxsize=512)
def _build(factory: Callable[..., Any], source: KernelSource) -> Any:
    return factory(**_arguments(source))


@functools.lru_cache(maxsize=512)
def _build_cuda(source: KernelSource) -> Any:
    arguments = _arguments(source)
    # MLX copies and hashes the whole source on every call, so the bulk of it stays in a file.
    path = cache.folder("cuda") / f"{cache.digest(source.header)}.h"
    if str(path).isascii() and str(path).isprintable() and not set(str(path)) & set('"\\'):
        with cache.publishing(path) as scratch:
            scratch.write_text(source.header)
        arguments["header"] = f'#include "{path.absolute()}"\n'
    return mx.fast.cuda_kernel(**arguments, shared_memory=source.shared_bytes)
