"""Epilogues, and the gated, masked, segmented and gather wirings, beside stock's best call.

python -m bench.fusions [--only TEXT] [--json FILE]
"""

import functools
import sys

import mlx.core as mx
import mlx.nn as nn

import mlx_steelkit as sk
from bench.support import cuda_peer, race
from bench.support.limits import Aim
from bench.support.race import random
from mlx_steelkit.families.gemm.compare import count_wrong


def _count_wrong(plan: sk.Plan, result: mx.array, *arrays: mx.array) -> int:
    return count_wrong(plan.problem, result, arrays)


def gelu(m: int, n: int, k: int, target: float) -> race.Case:
    tail = mx.compile(lambda y, b: nn.gelu(y + b))
    return race.Case(
        f"gelu {m}x{n}x{k}",
        target,
        lambda: (random(m, k), random(n, k), random(n)),
        lambda x, w, b: sk.linear(x, w, b, epilogue=nn.gelu),
        {
            "addmm, gelu": lambda x, w, b: nn.gelu(mx.addmm(b, x, w.T)),
            "matmul, compiled tail": lambda x, w, b: tail(x @ w.T, b),
        },
        _count_wrong,
        functools.partial(cuda_peer.gelu_linear, m, n, k),
        aim=Aim(1, "peer"),
    )


def swiglu(m: int, n: int, k: int, target: float | None) -> race.Case:
    tail = mx.compile(lambda gate, up: nn.silu(gate) * up)

    def operands() -> tuple[mx.array, ...]:
        both = random(2 * n, k)
        return random(m, k), both[:n], both[n:], both

    return race.Case(
        f"swiglu {m}x{n}x{k}",
        target,
        operands,
        lambda x, gate, up, _: sk.gated_linear(x, gate, up),
        {
            "two matmuls, compiled tail": lambda x, gate, up, _: tail(x @ gate.T, x @ up.T),
            "one matmul, compiled tail": lambda x, gate, up, both: tail(
                *mx.split(x @ both.T, 2, -1)
            ),
        },
        lambda plan, result, *arrays: _count_wrong(plan, result, *arrays[:3]),
        aim=Aim(1, "stock"),
    )


def lora(m: int, n: int, k: int, rank: int) -> race.Case:
    return race.Case(
        f"lora {m}x{n}x{k}, rank {rank}",
        None,
        lambda: (random(m, k), random(n, k), random(m, rank), random(rank, n)),
        lambda x, w, *factors: sk.linear(x, w, lora=factors),
        {
            "two matmuls, add": lambda x, w, x_a, b: x @ w.T + x_a @ b,
            "matmul, addmm": lambda x, w, x_a, b: mx.addmm(x_a @ b, x, w.T),
        },
        _count_wrong,
        aim=Aim(1, "stock"),
    )


def masked(size: int, density: float, baseline: str, target: float) -> race.Case:
    blocks = size // 64

    def operands() -> tuple[mx.array, ...]:
        live = mx.random.permutation(blocks * blocks) < density * blocks * blocks
        return random(size, size), random(size, size), live.reshape(blocks, blocks)

    def zeroed(a: mx.array, b: mx.array, mask: mx.array) -> mx.array:
        return (a.reshape(blocks, 64, blocks, 64) * mask[:, None, :, None]).reshape(a.shape) @ b

    # MLX's own op is slower on CUDA than zeroing the blocks by hand, so each has a row.
    ways = {
        "block_masked_mm": lambda a, b, mask: mx.block_masked_mm(a, b, mask_lhs=mask),
        "multiply, matmul": zeroed,
    }
    return race.Case(
        f"masked {size}x{size}x{size}, {density:.0%} of left blocks",
        target,
        operands,
        lambda a, b, mask: sk.block_masked_mm(a, b, mask_lhs=mask),
        {baseline: ways[baseline]},
        _count_wrong,
        work=lambda: density,
    )


def segmented(m: int, n: int, k: int, count: int, target: float) -> race.Case:
    def operands() -> tuple[mx.array, ...]:
        inner = mx.sort(mx.random.randint(0, k, (count - 1,), mx.uint32))
        cuts = mx.concatenate([mx.array([0], mx.uint32), inner, mx.array([k], mx.uint32)])
        return random(m, k), random(k, n), mx.stack([cuts[:-1], cuts[1:]], -1)

    return race.Case(
        f"segmented {m}x{n}x{k}, {count} ragged segments",
        target,
        operands,
        sk.segmented_mm,
        {"segmented_mm": mx.segmented_mm},
        _count_wrong,
    )


def sorted_gather(rows: int, experts: int, n: int, k: int, target: float) -> race.Case:
    def operands() -> tuple[mx.array, ...]:
        indices = mx.sort(mx.random.randint(0, experts, (rows,), mx.uint32))
        return random(rows, 1, k), random(experts, n, k).swapaxes(1, 2), indices

    return race.Case(
        f"sorted gather, {rows} rows, {experts} experts of {n}x{k}",
        target,
        operands,
        lambda x, w, indices: sk.gather_mm(x, w, None, indices, sorted_indices=True),
        {"gather_mm": lambda x, w, indices: mx.gather_mm(x, w, None, indices, sorted_indices=True)},
        _count_wrong,
        aim=Aim(0.7, "floor"),
    )


CASES = (
    gelu(16384, 3072, 768, 1.3),
    swiglu(2048, 14336, 4096, 1.1),
    swiglu(8192, 1536, 576, 1.7),
    lora(2048, 14336, 4096, 8),
    masked(4096, 0.25, "block_masked_mm", 3),
    masked(4096, 0.25, "multiply, matmul", 3),
    segmented(1024, 1024, 16384, 32, 3),
    sorted_gather(16384, 128, 768, 2048, 4),
)

if __name__ == "__main__":
    sys.exit(race.main(__doc__, CASES))
