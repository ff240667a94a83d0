"""Made-up operands for attention's checks and timings. They leave MLX's random stream alone."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import mlx.core as mx
import numpy as np

from mlx_steelkit.core.dtypes import dtype_named
from mlx_steelkit.core.operands import Shape
from mlx_steelkit.families.attention import gradients, stock
from mlx_steelkit.families.attention.flex.block_mask import sort_blocks
from mlx_steelkit.families.attention.paged import gathered
from mlx_steelkit.families.attention.problem import Attention, Function
from mlx_steelkit.families.attention.unfused import Unfused
from mlx_steelkit.runtime import budget, routing
from mlx_steelkit.runtime.context import Route, Session
from mlx_steelkit.runtime.family import Trial
from mlx_steelkit.runtime.plan import Plan, footprint
from mlx_steelkit.runtime.samples import quantized_part, repeating, uniform

_MAX_TABLE = 2**20  # entries
_LEAST_KEYS, _LEAST_QUERIES = 512, 256
_STOCK_BYTES_PER_SCORE = 12
_KEPT_BYTES_PER_SCORE = 128  # a backward pass is timed in a gradient rule, where MLX frees nothing


def operands(problem: Attention, mask_matrices: tuple[int, int] = (1, 1)) -> dict[str, mx.array]:
    """A mask has only so many matrices, and "row_stats" is zeros."""
    random, found, given = np.random.default_rng(0), {}, tables(problem)

    def entries(dtype: str, shape: Shape) -> np.ndarray:
        return random.integers(0 if dtype == "bool" else 1, 4, shape) / (1 + ("float" in dtype))

    for role, (shape, dtype) in problem.operands().items():
        owner, _, part = role.partition("_")
        format = {"k": problem.key_format, "v": problem.value_format}.get(owner)
        function = problem.functions.get(owner)
        shape = (*mask_matrices, *shape[2:]) if role == "mask" else shape
        if role in given:
            x = given[role]
        elif format and part != "extra":
            x = repeating(partial(quantized_part, format, part, random=random), shape, dtype)
        elif function and part == "offset":
            x = mx.arange(shape[0]) % 3 + (problem.keys - problem.queries)
        elif function and int(part) in function.numbers:
            x = function.numbers[int(part)]
        elif function:
            x = repeating(partial(entries, dtype), shape, dtype)
        elif role in ("blocks", "row_stats"):
            x = mx.zeros(shape)
        elif dtype == "bool":
            x = repeating(lambda shape: random.random(shape) < 0.75, shape, dtype)
        else:
            x = repeating(partial(uniform, random, 2), shape, dtype)
        found[role] = x.astype(dtype_named(dtype))
    if problem.blocks:
        whole = Unfused(problem, found)
        found["blocks"] = sort_blocks(whole.sees, problem.blocks, problem.queries, problem.keys)
    return found


def tables(problem: Attention, even: bool = False) -> dict[str, mx.array]:
    """Pages are shuffled. Unless `even`, sequences grow shorter, down to none from four on."""
    if not problem.is_ragged:
        return {}
    batch, keys, index = problem.batch, problem.keys, np.arange(problem.batch + 1)
    lengths = np.full(batch, keys) if even else keys - 3 - index[:-1] * keys // max(batch - 1, 3)
    lengths = lengths.clip(0)
    found = {"key_ranges": np.stack([(keys - lengths) // 2, (keys + lengths) // 2], 1)}
    if problem.paging:
        shape = problem.tables()["block_tables"].shape
        order = np.random.default_rng(0).permutation(math.prod(shape)) % problem.paging.pages
        starts = index * problem.tokens // batch
        starts[1:-1:2] += problem.queries // 2 * (not even)
        found = {"block_tables": order.reshape(shape), "lengths": lengths, "query_starts": starts}
    return {role: mx.array(found[role].astype(np.int32)) for role in problem.tables()}


def trial(plan: Plan[Attention], limit: float = math.inf, memory: int | None = None) -> Trial:
    """The kernel for dK and dV is timed with the one for dQ, as stock finds all three at once."""
    problem = bounded(plan, limit, memory)
    plans = [replace(plan, problem=problem)]
    if problem.goal == "keys":
        route = Route("auto", Session(plan.chip))
        first = routing.choose(replace(plan.problem, goal="queries"), route, timed=False)
        plans.insert(0, replace(first, problem=replace(problem, goal="queries")))
    arguments = [list(operands(problem).values())]
    mx.eval(arguments)
    return Trial(plans, arguments, scratch(problem))


def bounded(plan: Plan[Attention], limit: float = math.inf, memory: int | None = None) -> Attention:
    tile, grouped = plan.tile, plan.loop == "decode"
    assert tile is not None
    plan = replace(plan, problem=resized(plan.problem))

    def smaller(problem: Attention) -> list[Attention]:
        return [each for each in _smaller(problem) if each != problem]  # a page has no half

    return budget.shrunk(plan, limit, smaller, lambda x: x.tiles(tile.bm, grouped), scratch, memory)


def _smaller(problem: Attention) -> Iterator[Attention]:
    """Each halves the work. Shorter matrices come before fewer, which would leave cores idle."""
    queries, keys, count = problem.queries, problem.keys // 2, problem.kv_heads // 2
    if problem.batch > 1:
        yield resized(problem, batch=problem.batch // 2)
    if keys >= max(queries, _LEAST_KEYS):
        yield resized(problem, keys=keys)
    elif queries >= 2 * _LEAST_QUERIES:
        yield resized(
            problem, queries=queries // 2, keys=max(keys, min(problem.keys, _LEAST_QUERIES))
        )
    if count:
        yield resized(problem, heads=count * problem.group, kv_heads=count)
    elif problem.heads > 8:
        yield resized(problem, heads=problem.heads // 2)
    elif keys:
        # Queries that outnumbered the keys would see none, and would change stock's route.
        yield resized(problem, queries=queries if queries <= keys else queries // 2 or 1, keys=keys)


def resized(problem: Attention, **sizes: int) -> Attention:
    """With tables, offsets, a block mask and a pool of pages to suit."""
    problem = replace(problem, **sizes)  # type: ignore[arg-type]
    if paging := problem.paging:
        problem = problem if paging.has_starts else replace(problem, queries=1)
        return problem.in_pages(paging.size, paging.has_starts)
    score, test = (
        each and replace(_with_short_tables(each), offsets=problem.batch if each.offsets > 1 else 1)
        for each in (problem.score_mod, problem.mask_mod)
    )
    blocks = problem.blocks and problem.blocks._replace(
        batch=problem.batch if problem.blocks.batch > 1 else 1,
        heads=problem.heads if problem.blocks.heads > 1 else 1,
    )
    return replace(problem, score_mod=score, mask_mod=test, blocks=blocks)


def _with_short_tables(function: Function) -> Function:
    """A table's extents are among the function's own numbers, which are then invented too."""
    if max(function.sizes, default=0) <= _MAX_TABLE:
        return function
    inputs = zip(function.sizes, function.program.inputs, strict=True)
    sizes = tuple(_MAX_TABLE if each.is_table else size for size, each in inputs)
    return replace(function, sizes=sizes, numbers={})


def scratch(problem: Attention) -> int:
    """Stock's scores, and its copies of the operands: padded, joined, widened or dequantized."""
    problem = gathered.padded(problem) if problem.paging else problem
    dense = replace(problem, key_format=None, value_format=None)
    copies = 0 if stock.is_one_call(problem) else 6 if problem.is_quantized else 3
    return _score_bytes(problem) + copies * footprint(dense)


def _score_bytes(problem: Attention) -> int:
    scores = problem.batch * problem.heads * problem.queries * problem.keys
    if problem.goal != "result" and (gradients.takes_chunks(problem) or not mx.cuda.is_available()):
        return _KEPT_BYTES_PER_SCORE * scores
    return stock.stores_scores(problem) * _STOCK_BYTES_PER_SCORE * scores
