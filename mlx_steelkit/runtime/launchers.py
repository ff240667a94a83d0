"""The three places where a kernel can run: Metal, CUDA and the simulator."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import mlx.core as mx

from mlx_steelkit import sim
from mlx_steelkit.codegen.source import KernelSource
from mlx_steelkit.core import cache
from mlx_steelkit.core.chips import Chip
from mlx_steelkit.core.dtypes import dtype_named
from mlx_steelkit.core.operands import Shape
from mlx_steelkit.core.quirks.replay import compiled
from mlx_steelkit.runtime import cubins
from mlx_steelkit.runtime.plan import Plan

# Takes the keywords of a `mx.fast.metal_kernel` call.
Launcher = Callable[..., list[mx.array]]
Result = TypeVar("Result")

# MLX puts smaller inputs in Metal's constant address space.
MIN_DEVICE_SIZE = 8
_TENSOR_MAP_BYTES = 128


def threadgroups(
    chip: Chip, tiles: int, parts: int = 1, is_persistent: bool = False
) -> tuple[int, int]:
    """A persistent kernel gets one for each core."""
    most = chip.cores if is_persistent else chip.max_threadgroups
    return min(tiles, max(1, most // parts)), parts


def has_one_tile(plan: Plan, most: int, launched: int) -> bool:
    """Whether a grid for `launched` tiles has a threadgroup for each of up to `most`."""
    assert plan.chip is not None and plan.tile is not None
    # On Hopper it helps only the shortest launches.
    if plan.layer == "hopper" and not (plan.loop in ("gemv", "fragments") and plan.tile.bm <= 8):
        return False
    return most <= launched <= plan.chip.max_threadgroups // plan.parts


def configured(
    source: KernelSource,
    plan: Plan,
    shapes: Iterable[Shape],
    groups: tuple[int, int],
    run: sim.Run | None,
    poison: bool,
    spare: float | None = None,
) -> Launcher:
    """A launcher that lacks only `inputs=`. `shapes` are the outputs', before any tensor maps."""
    maps = [(math.prod(groups) * source.maps * _TENSOR_MAP_BYTES,)] if source.maps else []
    # The simulator poisons outputs itself, and would take this as a write to all of them.
    fills = poison and run is None and any("float" in x for x in source.outputs.values())
    # It is told of spare room in this way too. A GPU would spend a launch on filling that.
    filler = math.nan if fills else spare if _is_simulated(run) else None
    return functools.partial(
        launcher(source, plan, run),
        output_shapes=[*shapes, *maps],
        output_dtypes=[dtype_named(dtype) for dtype in source.outputs.values()],
        grid=(groups[0] * source.threads, groups[1], 1),
        threadgroup=(source.threads, 1, 1),
        **({} if filler is None else {"init_value": filler}),
    )


def replayed(launches: Callable[..., Result], run: sim.Run | None) -> Callable[..., Result]:
    """MLX writes a kernel's source out on every call, but not when it replays a graph."""
    return launches if _is_simulated(run) else compiled(launches)


def _is_simulated(run: sim.Run | None) -> bool:
    return run is not None or mx.fast.metal_kernel is sim.metal_kernel


def is_small(plan: Plan, shape: Shape) -> bool:
    """Whether Metal would get an input of this shape in its constant address space."""
    return plan.layer != "hopper" and math.prod(shape) < MIN_DEVICE_SIZE


def in_device_space(x: mx.array) -> mx.array:
    """A small input with one more axis, after those that the kernel reads."""
    return mx.broadcast_to(x[..., None], (*x.shape, MIN_DEVICE_SIZE))


def launcher(source: KernelSource, plan: Plan, run: sim.Run | None) -> Launcher:
    if run is not None:
        return functools.partial(_build(sim.metal_kernel, source).launch, run, plan)
    if source.is_cuda:
        return _build_cuda(source)
    return _build(mx.fast.metal_kernel, source)


def compile_ahead(sources: Iterable[KernelSource]) -> None:
    """Starts on the CUDA ones, and waits for none."""
    for source in sources:
        if source.is_cuda:
            _build_cuda(source)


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
def _build_cuda(source: KernelSource) -> Launcher:
    """Compiling starts here, and the first launch waits for it."""
    arguments = _arguments(source)
    # MLX copies and hashes the whole source on every call, so the bulk of it stays in a file.
    path = cache.folder("cuda") / f"{cache.digest(source.header)}.h"
    if str(path).isascii() and str(path).isprintable() and not set(str(path)) & set('"\\'):
        with contextlib.suppress(OSError):  # on a full disk, the header stays in the source
            with cache.publishing(path) as scratch:
                scratch.write_text(source.header)
            arguments["header"] = f'#include "{path}"\n'
    kernel: Any = mx.fast.cuda_kernel(**arguments, shared_memory=source.shared_bytes)
    compiling = cubins.ahead(kernel, source, arguments["header"])

    def launch(**options: Any) -> list[mx.array]:
        compiling.result()
        return kernel(**options)

    return launch
