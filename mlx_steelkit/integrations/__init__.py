"""The kit inside mlx.nn and mlx-lm models."""
