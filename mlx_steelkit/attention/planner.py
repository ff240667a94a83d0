"""Plans for attention: a pure function of the problem and the chip."""

from mlx_steelkit.attention import hopper, nax, steel
from mlx_steelkit.attention.problem import Attention
from mlx_steelkit.dispatch.chips import Chip
from mlx_steelkit.dispatch.plan import Plan


def plans(problem: Attention, chip: Chip) -> list[Plan]:
    """The plans to try, best first."""
    layers = [hopper] if chip.is_hopper else [steel]
    if chip.why_no_nax is None and (problem.half or chip.tf32):
        layers.insert(0, nax)
    choices = (layer.choose(problem, chip) for layer in layers)
    return [Plan(problem, chip, *choice) for choice in choices if choice]
