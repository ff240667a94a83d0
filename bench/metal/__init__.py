"""The kit's Metal kernels beside MLX's own, by two instruments. Neither is a Mac.

    python -m bench.metal [OP SHAPE]    times both Metal texts on an NVIDIA GPU
    python -m bench.metal --slots       compares them in the profiler, on steel and on nax
    python -m bench.metal --registers   gives the kit's registers and spills

Only the first needs a GPU, with PyTorch and CuPy. To compile on one machine and time on another,
use --save and then --load. The exit status is 1 if a result is wrong or a target is missed.
"""
