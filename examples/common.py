"""What the kernel examples share: reading their files, laying out a launch, and checking."""

import contextlib
from pathlib import Path
from typing import Any

import mlx.core as mx

import mlx_steelkit as sk


def read(*names: str) -> str:
    """Files from this folder, joined. `#line` makes errors and faults name the file."""
    folder = Path(__file__).parent
    return "".join(f'#line 1 "{name}"\n{(folder / name).read_text()}' for name in names)


def in_device_memory(x: mx.array) -> mx.array:
    """MLX binds an input of under 8 elements in `constant` space, which no View can point into.

    A broadcast copies nothing, and the kernels count axes from the last, so they ignore it.
    """
    return x if x.size >= 8 else mx.broadcast_to(x, (8, *x.shape))


def launch_settings(tile: sk.Tile, dtype: mx.Dtype, across: int, down: int) -> dict[str, Any]:
    """For a threadgroup on each of `across` x `down` tiles. MLX's grid counts threads."""
    threads = 32 * tile.wm * tile.wn
    return {
        "template": [("T", dtype), *zip(("BM", "BN", "BK", "WM", "WN"), tile, strict=True)],
        "grid": (across * threads, down, 1),
        "threadgroup": (threads, 1, 1),
    }


def ceil_div(n: int, d: int) -> int:
    return -(-n // d)


def accelerators() -> contextlib.AbstractContextManager[object]:
    """This Mac's neural accelerators, or else a simulated M5's."""
    here = mx.metal.is_available() and mx.metal.is_nax_available()
    return contextlib.nullcontext() if here else sk.simulate("m5-max")


def check(what: str, result: mx.array, expected: mx.array) -> None:
    """Every element must be MLX's float32 result, give or take one rounding and the sums' order."""
    assert result.shape == expected.shape, f"{what}: {result.shape} is not {expected.shape}"
    error = mx.abs(result.astype(mx.float32) - expected)
    allowed = mx.finfo(result.dtype).eps * mx.abs(expected) + 1e-4
    assert mx.all(error <= allowed), f"{what}: off by up to {error.max().item()}"
    print(f"{what}: matches MLX")
