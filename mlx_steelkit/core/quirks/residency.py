"""Where the kit's own small arrays live."""

import mlx.core as mx

# On CUDA, MLX keeps an array of up to 8 bytes in host memory, where each multiprocessor's read
# crosses the bus. Other small ones share pages, which move whenever the host writes to one.
PAGE_BYTES = 4096


def resident(x: mx.array) -> mx.array:
    """`x`, in memory that the GPU reads quickly. It is lazy, and so belongs to this thread."""
    if x.nbytes >= PAGE_BYTES or not (mx.cuda.is_available() and mx.default_device() == mx.gpu):
        return x
    padding = (PAGE_BYTES - x.nbytes) // x.itemsize
    return mx.pad(x.reshape(-1), (0, padding))[: x.size].reshape(x.shape)


def lasting(x: mx.array) -> mx.array:
    """The same for any thread, of an array that was made from numbers. It waits for the GPU."""
    if (found := resident(x)) is not x:
        mx.eval(found)
    return found
