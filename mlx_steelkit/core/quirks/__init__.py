"""Ways round MLX's own behaviour. Each module names what MLX does, and what that would cost."""
