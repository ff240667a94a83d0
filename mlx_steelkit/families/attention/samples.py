"""Made-up operands for attention's checks and timings. They leave MLX's random stream alone."""

from dataclasses import replace

import mlx.core as mx
import numpy as np

from mlx_steelkit.core.dtypes import dtype_named
from mlx_steelkit.families.attention import gradients, stock
from mlx_steelkit.families.attention.flex.block_mask import sort_blocks
from mlx_steelkit.families.attention.problem import Attention
from mlx_steelkit.families.attention.unfused import Unfused
from mlx_steelkit.runtime import routing, timing
from mlx_steelkit.runtime.context import Route, Session
from mlx_steelkit.runtime.family import Trial
from mlx_steelkit.runtime.plan import Plan
from mlx_steelkit.runtime.samples import quantized_part

_PATTERN = 1021  # a table repeats after so many entries
_STOCK_BYTES_PER_SCORE = 12
_KEPT_BYTES_PER_SCORE = 128  # a backward pass is timed in a gradient rule, where MLX frees nothing


def operands(problem: Attention, mask_matrices: tuple[int, int] = (1, 1)) -> dict[str, mx.array]:
    """Floats are bfloat16 values, so that TF32 products of them are exact. "row_stats" is zeros."""
    wanted, random = problem.operands(), np.random.default_rng(0)
    keys = dict(zip(wanted, mx.random.split(mx.random.key(0), len(wanted)), strict=True))
    found = {}
    for role, (shape, dtype) in wanted.items():
        owner, _, part = role.partition("_")
        format = {"k": problem.key_format, "v": problem.value_format}.get(owner)
        function = problem.functions.get(owner)
        if format and part != "extra":
            x = mx.array(quantized_part(format, part, shape, random))
        elif function and part == "offset":
            x = mx.arange(shape[0]) % 3 + (problem.keys - problem.queries)
        elif function and int(part) in function.numbers:
            x = function.numbers[int(part)]
        elif function:
            entries = random.integers(0 if dtype == "bool" else 1, 4, _PATTERN)
            x = mx.array(np.resize(entries.astype(np.int8), shape))
            x = x / 2 if "float" in dtype else x
        elif role in ("blocks", "row_stats"):
            x = mx.zeros(shape)
        else:
            shape = (*mask_matrices, *shape[2:]) if role == "mask" else shape
            x = mx.random.uniform(-2, 2, shape, mx.bfloat16, key=keys[role])
            x = x > -1 if dtype == "bool" else x
        found[role] = x.astype(dtype_named(dtype))
    if problem.blocks:
        whole = Unfused(problem, found)
        found["blocks"] = sort_blocks(whole.sees, problem.blocks, problem.queries, problem.keys)
    return found


def trial(plan: Plan[Attention]) -> Trial:
    """The kernel for dK and dV is timed with the one for dQ, as stock finds all three at once."""
    problem = bounded(plan.problem)
    plans = [replace(plan, problem=problem)]
    if problem.goal == "keys":
        route = Route("auto", Session(plan.chip))
        first = routing.choose(replace(plan.problem, goal="queries"), route, timed=False)
        plans.insert(0, replace(first, problem=replace(problem, goal="queries")))
    arguments = [list(operands(problem).values())]
    mx.eval(arguments)
    return Trial(plans, arguments, scratch(problem))


def bounded(problem: Attention) -> Attention:
    """The problem, shrunk until it fits the budget: first its count of matrices, and then those."""
    while footprint(problem) > timing.MEMORY_BUDGET and problem.keys > 1:
        if problem.batch > 1:
            problem = resized(problem, batch=problem.batch // 2)
        elif problem.kv_heads > 1:
            count = problem.kv_heads // 2
            problem = resized(problem, heads=count * problem.group, kv_heads=count)
        else:
            queries = problem.queries // (1 + (problem.queries > 256))
            problem = resized(problem, queries=queries, keys=problem.keys // 2)
    return problem


def resized(problem: Attention, **sizes: int) -> Attention:
    """With offsets and a block mask to suit."""
    problem = replace(problem, **sizes)  # type: ignore[arg-type]
    score, test = (
        each and replace(each, offsets=problem.batch if each.offsets > 1 else 1)
        for each in (problem.score_mod, problem.mask_mod)
    )
    blocks = problem.blocks and problem.blocks._replace(
        batch=problem.batch if problem.blocks.batch > 1 else 1,
        heads=problem.heads if problem.blocks.heads > 1 else 1,
    )
    return replace(problem, score_mod=score, mask_mod=test, blocks=blocks)


def footprint(problem: Attention) -> int:
    """Of what grows with the sizes, on the kit's route or on stock."""
    arrays = problem.operands() | problem.results()
    if mask := arrays.get("mask"):
        arrays["mask"] = mask._replace(shape=mask.shape[2:])  # a trial's is one matrix
    total = sum(each.nbytes for role, each in arrays.items() if role not in problem.flex_operands())
    return total + scratch(problem)


def scratch(problem: Attention) -> int:
    """The bytes that one call on the stock route takes for its scores."""
    scores = problem.batch * problem.heads * problem.queries * problem.keys
    if problem.goal != "result" and (gradients.takes_chunks(problem) or not mx.cuda.is_available()):
        return _KEPT_BYTES_PER_SCORE * scores
    return stock.stores_scores(problem) * _STOCK_BYTES_PER_SCORE * scores
