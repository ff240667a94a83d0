"""What the kit's Metal kernels move and compute, beside MLX's own, counted in the simulator.

    python -m bench.counts [--only TEXT]

Each row runs MLX's kernel, and the kit's under the same tile and algorithm. The exit status is 1
if the kit needs more than 1.05 times the device bytes or MMA work. The last column is for the
plan that the kit's own tables choose, and is not judged. Counts are not timings.

Then come targets that only the kit has, under its own plans. Missing one also gives status 1.

A kernel family adds a module with its ROWS, and its entry in report.FAMILIES.
"""
