"""Step 4: a new wiring. convolution.h is an implicit-GEMM conv2d, and runs on both main loops."""

import mlx.core as mx
from common import accelerators, ceil_div, check, in_device_memory, launch_settings, read

import mlx_steelkit as sk

TILE = sk.Tile(bm=32, bn=32, bk=32, wm=2, wn=1)


class Convolution:
    """`mx.conv2d`, with one stride and one padding for both axes."""

    def __init__(self, loop: str) -> None:
        header = read(loop, "convolution.h")
        self.kernel = sk.kernel("conv2d", ["x", "w"], ["out"], read("convolution.metal"), header)

    def __call__(self, x: mx.array, w: mx.array, stride: int = 1, padding: int = 0) -> mx.array:
        x = mx.pad(x, [(0, 0), (padding, padding), (padding, padding), (0, 0)]) if padding else x
        images, filters = x.shape[0], w.shape[0]
        height, width = ((x.shape[axis] - w.shape[axis]) // stride + 1 for axis in (1, 2))
        tiles_down = images * height * ceil_div(width, TILE.bm)
        settings = launch_settings(TILE, x.dtype, ceil_div(filters, TILE.bn), tiles_down)
        settings["template"].append(("Stride", stride))
        (out,) = self.kernel(
            inputs=[in_device_memory(x), in_device_memory(w)],
            output_shapes=[(images, height, width, filters)],
            output_dtypes=[x.dtype],
            **settings,
        )
        return out


def check_convolution(loop: str) -> None:
    convolve = Convolution(loop)
    for image, filters, stride, padding in [
        ((1, 2, 32, 32), (32, 3, 3, 32), 1, 1),
        ((2, 5, 37, 3), (35, 2, 5, 3), 1, 0),
        ((2, 6, 9, 13), (5, 3, 3, 13), 2, 1),
        ((1, 2, 3, 1), (1, 2, 3, 1), 1, 0),
    ]:
        x, w = mx.random.normal(image, mx.float16), mx.random.normal(filters, mx.float16)
        expected = mx.conv2d(
            x.astype(mx.float32), w.astype(mx.float32), stride, padding, stream=mx.cpu
        )
        what = f"{loop} {image} * {filters}, stride {stride}, padding {padding}"
        check(what, convolve(x, w, stride, padding), expected)


def main() -> None:
    check_convolution("steel.h")
    with accelerators():
        check_convolution("nax.h")


if __name__ == "__main__":
    main()
