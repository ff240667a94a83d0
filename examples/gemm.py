"""Step 1: a matrix product, wired by hand from BlockLoader and BlockMMA in gemm.metal."""

import mlx.core as mx
from common import ceil_div, check, in_device_memory, launch_settings, read

import mlx_steelkit as sk

TILE = sk.Tile(bm=32, bn=32, bk=16, wm=2, wn=2)

# The kernel reads strides, so MLX need not copy a transposed or sliced operand.
kernel = sk.kernel("gemm", ["a", "b"], ["out"], read("gemm.metal"), ensure_row_contiguous=False)


def gemm(a: mx.array, b: mx.array, tile: sk.Tile = TILE) -> mx.array:
    m, n = a.shape[0], b.shape[1]
    (out,) = kernel(
        inputs=[in_device_memory(a), in_device_memory(b)],
        output_shapes=[(m, n)],
        output_dtypes=[a.dtype],
        **launch_settings(tile, a.dtype, ceil_div(n, tile.bn), ceil_div(m, tile.bm)),
    )
    return out


def main() -> None:
    for m, n, k in [(64, 64, 32), (67, 45, 53), (1, 1, 1)]:
        a = mx.random.normal((m, k), mx.float16)
        b = mx.random.normal((k, n), mx.float16)
        expected = a.astype(mx.float32) @ b.astype(mx.float32)
        check(f"{m}x{n}x{k}", gemm(a, b), expected)
        check(f"{m}x{n}x{k}, b transposed", gemm(a, mx.contiguous(b.T).T), expected)


if __name__ == "__main__":
    main()
