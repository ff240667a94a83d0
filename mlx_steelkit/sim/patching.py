"""Puts the simulator in the place of `mx.fast.metal_kernel`."""

from typing import Any

import mlx.core as mx

from .kernel import metal_kernel

_originals: dict[tuple[Any, str], object] = {}


def install(*, metal_available: bool = False) -> None:
    """Makes `mx.fast.metal_kernel` the simulator's, for kernels created from now on.

    Much code builds or calls its kernels only if `mx.metal.is_available()`, or if the default
    device is `mx.gpu`. With `metal_available`, on a machine with no GPU, the first answers True
    and `mx.gpu` is another name for the CPU. Install before importing such code.
    """
    uninstall()
    _replace(mx.fast, "metal_kernel", metal_kernel)
    if metal_available and not mx.is_available(mx.Device(mx.gpu)):
        _replace(mx.metal, "is_available", lambda: True)
        _replace(mx, "gpu", mx.cpu)


def uninstall() -> None:
    """Undoes `install`. Kernels that were created meanwhile stay simulated."""
    while _originals:
        (module, name), original = _originals.popitem()
        setattr(module, name, original)


def _replace(module: Any, name: str, value: object) -> None:
    _originals[module, name] = getattr(module, name)
    setattr(module, name, value)
