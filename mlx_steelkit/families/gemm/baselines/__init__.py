"""MLX's own product kernels, launched in the simulator to compare the kit's with."""
