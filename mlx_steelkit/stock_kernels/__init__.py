"""MLX's own kernels, read from the installed wheel and run in the simulator: a module a family."""
