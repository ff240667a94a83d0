"""The one path of a call, for any family: planning, first use, binding and launching."""
