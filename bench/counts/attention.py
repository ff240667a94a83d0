"""Attention's rows, in bfloat16. They are small and run whole, since masks make tiles differ."""

import functools
from dataclasses import replace

import mlx.core as mx

from bench.counts.measure import Row, Work
from bench.stock_kernels import attention
from mlx_steelkit import sim
from mlx_steelkit.attention import nax, planner, steel
from mlx_steelkit.attention.execute import executor
from mlx_steelkit.attention.problem import Attention
from mlx_steelkit.dispatch.chips import Chip, parse_chip
from mlx_steelkit.dispatch.plan import Plan, Schedule


def problem(
    heads: int, kv_heads: int, queries: int, keys: int, dim: int, causal: bool, window: int = 0
) -> Attention:
    sizes = (1, heads, kv_heads, queries, keys, dim, dim)
    return Attention("attention", *sizes, "bfloat16", dim**-0.5, causal=causal, window=window)


@functools.lru_cache(maxsize=1)
def operands(posed: Attention) -> list[mx.array]:
    """Q, K and V."""
    return [
        mx.random.normal(shape, key=mx.random.key(seed)).astype(getattr(mx, dtype))
        for seed, (shape, dtype) in enumerate(posed.operands().values())
    ]


def row(chip_name: str, posed: Attention) -> Row:
    chip = parse_chip(chip_name)
    choice = attention.choose(chip, posed)

    def kit(plan: Plan) -> Work:
        return lambda run: executor(plan, run=run)(*operands(posed))[0].swapaxes(1, 2)

    def stock(run: sim.Run) -> mx.array:
        q, k, v = operands(posed)
        return attention.attention(run, posed, q, k, v, choice)

    mask = " causal" * posed.causal + f" window {posed.window}" * bool(posed.window)
    how: str = choice.algorithm
    how += " {}x{}/{}x{}".format(*choice.tile) if choice.tile else ""
    return Row(
        f"{posed.heads}:{posed.kv_heads} heads {posed.queries}x{posed.keys}x{posed.dim}{mask} "
        f"{chip_name}",
        how + (f" in {choice.parts}" if choice.parts > 1 else ""),
        stock,
        kit(Plan(posed, chip, _same_schedule(choice, posed, chip), "MLX's choice")),
        kit(planner.plans(posed, chip)[0]),
        regular=False,
    )


def _same_schedule(choice: attention.Choice, posed: Attention, chip: Chip) -> Schedule:
    """MLX's vector kernels take one query of one head at a time, and use no matrices."""
    if not choice.tile:
        posed = replace(posed, heads=posed.kv_heads, queries=1)
    chosen = (nax if choice.algorithm.startswith("nax") else steel).choose(posed, chip)
    assert chosen is not None
    tile = chosen[0].tile._replace(**dict(zip(("bm", "bn", "wm", "wn"), choice.tile, strict=False)))
    return chosen[0]._replace(tile=tile, parts=choice.parts)


_PREFILL = [
    problem(2, 1, 256, 256, 64, causal=False),
    problem(2, 1, 512, 512, 64, causal=True),
    problem(2, 1, 512, 512, 128, causal=True),
    problem(1, 1, 1024, 1024, 128, causal=True, window=128),
    problem(2, 1, 203, 715, 96, causal=True),
]
ROWS = [
    *(row(chip, each) for chip in ("m3-max", "m5-max") for each in _PREFILL),
    row("m5-max", problem(1, 1, 1024, 1024, 256, causal=True)),
    row("m3-max", problem(4, 4, 1, 1000, 128, causal=False)),
    row("m3-max", problem(8, 2, 1, 1000, 128, causal=False)),
    row("m3-max", problem(8, 2, 1, 8192, 128, causal=False)),
    row("m3-max", problem(8, 2, 1, 8192, 128, causal=True, window=2048)),
    row("m3-max", problem(4, 1, 4, 8192, 64, causal=True)),
]
