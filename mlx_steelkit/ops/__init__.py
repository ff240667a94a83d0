"""The public functions: their arguments, gradients and stock compositions."""
