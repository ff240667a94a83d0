"""The `hopper` layer's schedules for attention."""

from mlx_steelkit.attention.problem import Attention
from mlx_steelkit.dispatch.chips import Chip
from mlx_steelkit.dispatch.plan import Schedule


def choose(problem: Attention, chip: Chip) -> tuple[Schedule, str] | None:
    """A schedule and the reason for it. None if no loop of this layer takes the problem."""
    return None
