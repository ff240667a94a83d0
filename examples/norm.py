"""Step 4: an RMS norm and a 4-bit product in one launch, wired by hand in norm.metal."""

import mlx.core as mx
from common import ceil_div, check, in_device_memory, launch_settings, read

import mlx_steelkit as sk

TILE = sk.Tile(bm=16, bn=32, bk=32, wm=2, wn=2)

kernel = sk.kernel(
    "norm_qmm", ["x", "scale", "w", "scales", "biases", "eps"], ["out"], read("norm.metal")
)


def norm_qmm(x: mx.array, scale: mx.array, eps: float, *w: mx.array) -> mx.array:
    """`w` is the three arrays that `mx.quantize` gives."""
    m, n = len(x), len(w[0])
    (out,) = kernel(
        inputs=[x, scale, *map(in_device_memory, w), eps],
        output_shapes=[(m, n)],
        output_dtypes=[x.dtype],
        **launch_settings(TILE, x.dtype, ceil_div(n, TILE.bn), ceil_div(m, TILE.bm)),
    )
    return out


def main() -> None:
    for m, n, k in [(16, 64, 128), (19, 45, 192), (1, 1, 64)]:
        x, scale = mx.random.normal((m, k)), mx.random.normal((k,))
        w = mx.quantize(mx.random.normal((n, k)), group_size=64, bits=4)
        normalized = mx.fast.rms_norm(x, scale, 1e-5)
        expected = mx.matmul(normalized, mx.dequantize(*w).T, stream=mx.cpu)
        check(f"{m}x{n}x{k}", norm_qmm(x, scale, 1e-5, *w), expected)


if __name__ == "__main__":
    main()
