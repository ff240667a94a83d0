"""Step 5: a new wiring. convolution.h is an implicit-GEMM conv2d, and runs on every layer."""

import re
from typing import Any

import mlx.core as mx
from common import accelerators, ceil_div, check, in_device_memory, launch_settings, read

import mlx_steelkit as sk
from mlx_steelkit.codegen.includes import flatten

TILE = sk.Tile(bm=32, bn=32, bk=32, wm=2, wn=1)
HOPPER_TILE = sk.Tile(bm=64, bn=64, bk=64, wm=4, wn=1)


class Convolution:
    """`mx.conv2d`, with one stride and one padding for both axes. `loop` names the main loop."""

    def __init__(self, loop: str) -> None:
        if loop == "hopper.h":
            build, source = hopper_kernel, "convolution.cu"
            self.tile, self.settings = HOPPER_TILE, hopper_settings
        else:
            build, source = sk.kernel, "convolution.metal"
            self.tile, self.settings = TILE, launch_settings
        self.kernel = build(
            "conv2d", ["x", "w"], ["out"], read(source), read(loop, "convolution.h")
        )

    def __call__(
        self, x: mx.array, w: mx.array, stride: int = 1, padding: int = 0, pad_first: bool = True
    ) -> mx.array:
        """Without `pad_first` x is not copied, but tiles at an image's edge are read slowly."""
        if padding and pad_first:
            x, padding = mx.pad(x, [(0, 0), (padding, padding), (padding, padding), (0, 0)]), 0
        images, filters = x.shape[0], w.shape[0]
        height, width = ((x.shape[i] + 2 * padding - w.shape[i]) // stride + 1 for i in (1, 2))
        tiles_down = images * height * ceil_div(width, self.tile.bm)
        settings = self.settings(self.tile, x.dtype, ceil_div(filters, self.tile.bn), tiles_down)
        settings["template"] += [("Stride", stride), ("Padding", padding)]
        (out,) = self.kernel(
            inputs=[in_device_memory(x), in_device_memory(w)],
            output_shapes=[(images, height, width, filters)],
            output_dtypes=[x.dtype],
            **settings,
        )
        return out


def has_hopper() -> bool:
    return mx.is_available(mx.gpu) and mx.device_info(mx.gpu).get("architecture") == "sm_90"


def hopper_kernel(
    name: str, inputs: list[str], outputs: list[str], source: str, header: str
) -> Any:
    """`sk.kernel` is for Metal. Here the kit's headers are pasted in for CUDA instead."""
    include = re.compile(r"#include <steelkit/(.*)>")
    header = flatten(include.findall(header)) + include.sub("", header)
    return mx.fast.cuda_kernel(name, inputs, outputs, source, header, shared_memory=227 * 1024)


def hopper_settings(tile: sk.Tile, dtype: mx.Dtype, across: int, down: int) -> dict[str, Any]:
    """Each of an H100's 132 multiprocessors takes tiles in turn. 128 more threads do the loads."""
    threads = 32 * tile.wm + 128
    grid = (min(across * down, 132) * threads, 1, 1)
    return launch_settings(tile, dtype, across, down) | {
        "grid": grid,
        "threadgroup": (threads, 1, 1),
    }


def check_convolution(loop: str) -> None:
    convolve = Convolution(loop)
    for image, filters, stride, padding, pad_first in [
        ((1, 2, 32, 32), (32, 3, 3, 32), 1, 1, True),
        ((2, 5, 37, 3), (35, 2, 5, 3), 1, 0, True),
        ((1, 2, 3, 1), (1, 2, 3, 1), 1, 0, True),
        ((2, 4, 259, 13), (5, 3, 3, 13), 2, 1, False),
    ]:
        x, w = mx.random.normal(image, mx.float16), mx.random.normal(filters, mx.float16)
        expected = mx.conv2d(
            x.astype(mx.float32), w.astype(mx.float32), stride, padding, stream=mx.cpu
        )
        what = f"{loop} {image} * {filters}, stride {stride}, padding {padding}"
        check(what, convolve(x, w, stride, padding, pad_first), expected)


def main() -> None:
    check_convolution("steel.h")
    with accelerators():
        check_convolution("nax.h")
    if has_hopper():
        check_convolution("hopper.h")


if __name__ == "__main__":
    main()
