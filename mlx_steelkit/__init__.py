"""MLX's steel architecture as components."""
