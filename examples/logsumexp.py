"""Step 6: logsumexp(x @ w.T) for each row, with the reducing epilogue in logsumexp.h."""

import mlx.core as mx
from common import accelerators, ceil_div, check, in_device_memory, launch_settings, read

import mlx_steelkit as sk

TILE = sk.Tile(bm=32, bn=64, bk=32, wm=2, wn=2)


def logsumexp(x: mx.array, w: mx.array, loop: str) -> mx.array:
    """`loop` is the header that names the main loop."""
    source, header = read("logsumexp.metal"), read(loop, "logsumexp.h")
    kernel = sk.kernel(
        "logsumexp", ["x", "w"], ["parts"], source, header, ensure_row_contiguous=False
    )
    m, n = x.shape[0], w.shape[0]
    (parts,) = kernel(
        inputs=[in_device_memory(x), in_device_memory(w)],
        output_shapes=[(m, ceil_div(n, TILE.bn // TILE.wn))],
        output_dtypes=[mx.float32],
        **launch_settings(TILE, x.dtype, ceil_div(n, TILE.bn), ceil_div(m, TILE.bm)),
    )
    return mx.logsumexp(parts, axis=-1)


def check_loop(loop: str) -> None:
    for m, n, k in [(64, 128, 64), (67, 77, 53)]:
        x, w = mx.random.normal((m, k), mx.bfloat16) / 8, mx.random.normal((n, k), mx.bfloat16)
        logits = mx.matmul(x.astype(mx.float32), w.astype(mx.float32).T, stream=mx.cpu)
        check(f"{m}x{n}x{k} with {loop}", logsumexp(x, w, loop), mx.logsumexp(logits, axis=-1))


def main() -> None:
    check_loop("steel.h")
    with accelerators():
        check_loop("nax.h")


if __name__ == "__main__":
    main()
