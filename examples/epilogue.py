"""Step 2: gelu(x @ w.T + bias) + residual in one launch, with the epilogue in epilogue.h."""

import mlx.core as mx
import mlx.nn as nn
from common import ceil_div, check, in_device_memory, launch_settings, read

import mlx_steelkit as sk


class FusedLayer:
    """`loop` is the header that names the main loop."""

    def __init__(self, loop: str, tile: sk.Tile) -> None:
        self.tile = tile
        self.kernel = sk.kernel(
            "gelu_residual",
            ["x", "w", "bias", "residual"],
            ["out"],
            source=read("epilogue.metal"),
            header=read(loop, "epilogue.h"),
            ensure_row_contiguous=False,
        )

    def __call__(self, x: mx.array, w: mx.array, bias: mx.array, residual: mx.array) -> mx.array:
        m, n, tile = x.shape[0], w.shape[0], self.tile
        (out,) = self.kernel(
            inputs=[in_device_memory(each) for each in (x, w, bias, residual)],
            output_shapes=[(m, n)],
            output_dtypes=[x.dtype],
            **launch_settings(tile, x.dtype, ceil_div(n, tile.bn), ceil_div(m, tile.bm)),
        )
        return out


def check_layer(layer: FusedLayer) -> None:
    for m, n, k in [(64, 128, 64), (67, 77, 53), (1, 3, 2)]:
        arrays = [mx.random.normal(shape, mx.bfloat16) for shape in [(m, k), (n, k), (n,), (m, n)]]
        x, w, bias, residual = (each.astype(mx.float32) for each in arrays)
        check(f"{m}x{n}x{k}", layer(*arrays), nn.gelu(x @ w.T + bias) + residual)


def main() -> None:
    check_layer(FusedLayer("steel.h", sk.Tile(bm=32, bn=32, bk=16, wm=2, wn=2)))


if __name__ == "__main__":
    main()
