"""This machine, as a bug report or a benchmark's result names it."""

import os
import platform

import mlx.core as mx

import mlx_steelkit
from mlx_steelkit.core.chips import MLX_VERSION, Chip, local_chip

_VARIABLES = ("STEELKIT_POLICY", "STEELKIT_CACHE_DIR", "MLX_ENABLE_TF32", "MLX_METAL_GPU_ARCH")


def measurable_chip() -> Chip:
    if (chip := local_chip()) is None:
        raise RuntimeError(
            "timing needs an Apple or Hopper GPU, and this machine has neither. Without one, "
            "`steelkit profile` estimates a kernel's time, and `steelkit explain --model NAME "
            "--chip CHIP` shows what a model would run."
        )
    return chip


def hardware(chip: Chip) -> str:
    return f"{mx.device_info().get('device_name', chip.name)}, MLX {MLX_VERSION}"


def describe(chip: Chip | None) -> dict[str, str]:
    device = mx.device_info() if mx.is_available(mx.gpu) else {}
    gpu = ", ".join(str(device[key]) for key in ("device_name", "architecture") if key in device)
    memory = _bytes("memory_size", "total_memory") if device else None
    return {
        "mlx_steelkit": mlx_steelkit.__version__,
        "mlx": MLX_VERSION,
        "python": platform.python_version(),
        "os": f"{platform.system()} {platform.release()} {platform.machine()}",
        "gpu": gpu or "none",
        **({"memory": f"{memory / 2**30:.0f} GiB"} if memory else {}),
        "chip": chip.name if chip else "none that the kit knows",
        **({"macos": "{}.{}".format(*chip.macos)} if chip and not chip.is_hopper else {}),
    } | {name: os.environ[name] for name in _VARIABLES if name in os.environ}


def usable_memory() -> int | None:
    """The bytes that the GPU can hold. Past Metal's recommendation, a Mac starts to swap."""
    return _bytes("max_recommended_working_set_size", "total_memory")


def _bytes(on_metal: str, on_cuda: str) -> int | None:
    device = mx.device_info()
    return int(device.get(on_metal, device.get(on_cuda, 0))) or None
