"""Dense products on this machine's GPU: kit, stock MLX and `auto`, beside PyTorch if it has CUDA.

python -m bench.gemm [--only TEXT] [--json FILE]
"""

import functools
import sys

import mlx.core as mx

import mlx_steelkit as sk
from bench.support import cuda_peer, race
from bench.support.limits import Aim
from mlx_steelkit.families.gemm.compare import count_wrong


def dense(m: int, n: int, k: int, layout: str, target: float | None) -> race.Case:
    """The layout "linear" is sk.linear(x, w). The others are sk.matmul, t for a transposed view."""
    is_linear = layout == "linear"

    def matrix(rows: int, cols: int, letter: str) -> mx.array:
        return race.random(cols, rows).T if letter == "t" else race.random(rows, cols)

    def operands() -> tuple[mx.array, mx.array]:
        if is_linear:
            return race.random(m, k), race.random(n, k)
        return matrix(m, k, layout[0]), matrix(k, n, layout[1])

    return race.Case(
        f"{m}x{n}x{k} {layout}",
        target,
        operands,
        sk.linear if is_linear else sk.matmul,
        {"matmul": (lambda x, w: x @ w.T) if is_linear else mx.matmul},
        lambda plan, result, *arrays: count_wrong(plan.problem, result, arrays),
        functools.partial(cuda_peer.product, m, n, k, layout),
        aim=Aim(1, "peer"),
    )


CASES = (
    dense(4096, 4096, 4096, "linear", 1.0),
    dense(8192, 8192, 8192, "linear", 1.0),
    dense(2048, 14336, 4096, "linear", 1.0),
    dense(16384, 3072, 768, "linear", 1.0),
    dense(16, 4096, 4096, "linear", 1.0),
    dense(64, 64, 262144, "linear", 1.0),
    dense(4096, 4096, 4096, "nt", 1.0),
    *(dense(4096, 4096, 4096, layout, 0.95) for layout in ("nn", "tn", "tt")),
    dense(4000, 4040, 4072, "linear", 0.95),
    dense(4000, 4040, 4072, "nn", 0.95),
    dense(4100, 4100, 4100, "linear", 0.95),
    dense(4094, 4094, 4094, "linear", 0.95),
    dense(4095, 4097, 4093, "linear", 0.95),
    dense(4095, 4097, 4093, "nn", 0.95),
    dense(1000, 50257, 768, "linear", 0.95),
    dense(1, 14336, 4096, "linear", None),
    dense(512, 4096, 4096, "linear", None),
)

if __name__ == "__main__":
    sys.exit(race.main(__doc__, CASES))
