"""The public products."""
