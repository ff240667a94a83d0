"""Plans for attention: a pure function of the problem and the chip."""

import functools
from types import ModuleType

from mlx_steelkit.core.chips import Chip
from mlx_steelkit.core.layers import MAX_EXTENT, METAL_BUFFERS, layers_by_precision, why_not_dtype
from mlx_steelkit.core.schedule import Layer
from mlx_steelkit.families.attention.problem import MAX_LENGTH, Attention
from mlx_steelkit.families.attention.tables import hopper, nax, steel
from mlx_steelkit.runtime.plan import Plan, scheduled

# Each has choose(problem, chip), least_keys(tile, grouped) and examples(chip).
LAYERS: dict[Layer, ModuleType] = {"steel": steel, "nax": nax, "hopper": hopper}
# Of q with its extra dims, and of v.
_MAX_DIMS = {"result": (576, 512), "queries": (320, 256), "keys": (320, 256)}
_PAGE_UNIT = 16  # as in attn/pages.h
_MAX_SEQUENCES = 2**20  # whose work is summed in float32, to within 1%


def why_unsupported(problem: Attention, chip: Chip) -> str | None:
    """None if some layer of `chip` takes the problem."""
    if obstacle := why_not_dtype(problem.dtype, chip):
        return obstacle
    rows = problem.batch * problem.heads * problem.queries
    lines = problem.batch * problem.kv_heads * problem.keys if problem.goal == "keys" else 0
    if max(problem.queries, problem.keys) > MAX_LENGTH or max(rows, lines) > MAX_EXTENT:
        return f"{problem} has too many queries or keys to count in 32 bits"
    if problem.is_ragged and (problem.batch > _MAX_SEQUENCES or problem.tokens > MAX_LENGTH):
        return f"{problem} has too many sequences or queries to share out"
    if problem.paging and not problem.is_empty:
        if problem.paging.size % _PAGE_UNIT:
            return (
                f"the kit's pages hold a multiple of {_PAGE_UNIT} keys, not {problem.paging.size}"
            )
        if problem.padded() != problem:  # padding would copy the pool
            return f"the kit's pages have head dims that are multiples of 8, unlike {problem}"
    if not chip.is_hopper and (buffers := _buffers(problem)) > METAL_BUFFERS:
        return f"its arrays need {buffers} buffers, and Metal binds {METAL_BUFFERS}"
    if not problem.is_empty and not plans(problem, chip):
        kernel = "kernel" if problem.goal == "result" else "backward kernel"
        return f"no kit {kernel} takes the head dims of {problem}"
    return None


def _buffers(problem: Attention) -> int:
    """Besides the arrays and most of their strides: the settings, and three arrays' shapes."""
    roles = problem.operands().keys()
    strided = roles - problem.flex_operands().keys() - {"row_stats"}  # a table makes a work list
    return len(roles) + len(strided) + len(problem.results()) + 3 + bool(problem.blocks)


@functools.lru_cache(maxsize=1)  # a call asks whether there are any, and then for them
def plans(problem: Attention, chip: Chip) -> list[Plan]:
    """The plans to try, best first. Their problem's dims are padded."""
    problem = problem.padded()
    dim, value_dim = _MAX_DIMS[problem.goal]
    if problem.dim + problem.extra_dim > dim or problem.value_dim > value_dim:
        return []
    choices = (LAYERS[x].choose(problem, chip) for x in layers_by_precision(problem.dtype, chip))
    return [scheduled(problem, chip, *choice) for choice in choices if choice]
