"""Quantized products beside stock MLX's.

python -m bench.quantized [--only TEXT] [--json FILE]
"""

import functools
import itertools
import sys
from collections.abc import Callable
from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn

import mlx_steelkit as sk
from bench.support import race
from bench.support.limits import Aim
from bench.support.race import random
from mlx_steelkit.core.quantized import Format, dequantized
from mlx_steelkit.families.gemm.compare import count_wrong
from mlx_steelkit.families.gemm.examples import problem
from mlx_steelkit.families.gemm.problem import Norm

N, K = 14336, 4096
FEW_ROWS = 64
FOUR_BITS = Format("affine", 4, 64)
OTHERS = (
    *(Format("affine", bits, 64) for bits in (1, 2, 3, 5, 6, 8)),
    Format("affine", 4, 32),
    Format("affine", 4, 128),
    Format("mxfp4", 4, 32),
    Format("mxfp8", 8, 32),
    Format("nvfp4", 4, 16),
)


def own_dense(m: int, n: int, k: int, copies: int) -> Callable[[], None]:
    """The peer of a long quantized product. Its weights are four times the size, so two serve."""
    pairs = [(random(m, k), random(n, k)) for _ in range(min(copies, 2))]
    mx.eval(pairs)
    feed = itertools.cycle(pairs)

    def call() -> None:
        with sk.policy("kit"):
            mx.eval(sk.linear(*next(feed)))

    return call


def product(
    m: int,
    format: Format,
    target: float | None,
    transpose: bool = True,
    unpack: bool = False,
    n: int = N,
    k: int = K,
) -> race.Case:
    """With `unpack`, stock writes the weights out first: faster for many rows, at 117 MB more."""
    mode, bits, group = format
    options: dict = {"transpose": transpose, "group_size": group, "bits": bits, "mode": mode}
    shape = (n, k) if transpose else (k, n)
    stock = {"quantized_matmul": lambda *arrays: mx.quantized_matmul(*arrays, **options)}
    if unpack:
        layout: dict = {"group_size": group, "bits": bits, "mode": mode}
        stock = {"dequantize, matmul": lambda x, *w: x @ mx.dequantize(*w, **layout).T}
    if bits == 1 and mx.cuda.is_available():  # where MLX has no kernel for it
        unpacked = mx.compile(lambda *w: dequantized(format, *w).astype(mx.bfloat16))
        stock = {"compiled unpacking, matmul": lambda x, *w: x @ unpacked(*w).T}
    return race.Case(
        f"{format}{'' if transpose else ' untransposed'} {m}x{n}x{k}{', unpacked' * unpack}",
        target,
        lambda: (random(m, k), *mx.quantize(random(*shape), group, bits, mode)),
        lambda *arrays: sk.quantized_matmul(*arrays, **options),
        stock,
        lambda plan, result, *arrays: count_wrong(plan.problem, result, arrays),
        None if m <= FEW_ROWS else functools.partial(own_dense, m, n, k),
        aim=Aim(0.75, "bandwidth") if m <= FEW_ROWS else Aim(0.85, "peer"),
    )


def swiglu(m: int, n: int, k: int) -> race.Case:
    tail = mx.compile(lambda gate, up: nn.silu(gate) * up)

    def ours(x: mx.array, *parts: mx.array) -> mx.array:
        gate, up = (sk.Quantized(parts[i], parts[i + 1], parts[i + 2], 64, 4) for i in (0, 3))
        return sk.gated_linear(x, gate, up)

    def stock(x: mx.array, *parts: mx.array) -> mx.array:
        return tail(*(mx.quantized_matmul(x, parts[i], parts[i + 1], parts[i + 2]) for i in (0, 3)))

    def wrong(plan: sk.Plan, result: mx.array, x: mx.array, *parts: mx.array) -> int:
        return count_wrong(plan.problem, result, (x, parts[0], parts[3], *parts[1:3], *parts[4:]))

    return race.Case(
        f"{FOUR_BITS} {m}x{n}x{k}, swiglu",
        None,
        lambda: (random(m, k), *mx.quantize(random(n, k)), *mx.quantize(random(n, k))),
        ours,
        {"two products, compiled tail": stock},
        wrong,
        functools.partial(own_dense, m, 2 * n, k),
        aim=Aim(0.85, "peer"),
    )


def norm_and_qkv(
    widths: tuple[int, int, int], k: int, target: float | None, m: int = 1
) -> race.Case:
    """Against stock's four launches."""
    eps = 1e-5

    def operands() -> tuple[mx.array, ...]:
        parts = (part for n in widths for part in mx.quantize(random(n, k)))
        return random(m, k), 1 + random(k), *parts

    def weights(parts: tuple[mx.array, ...]) -> list[sk.Quantized]:
        return [sk.Quantized(parts[i], parts[i + 1], parts[i + 2], 64, 4) for i in (0, 3, 6)]

    def stock(x: mx.array, scale: mx.array, *parts: mx.array) -> list[mx.array]:
        x = mx.fast.rms_norm(x, scale, eps)
        return [mx.quantized_matmul(x, *w[:3]) for w in weights(parts)]

    def wrong(plan: sk.Plan, results: list[mx.array], x: mx.array, *others: mx.array) -> int:
        if len(plan.problem.results()) != 3 or "norm" not in plan.problem.extras:
            raise AssertionError(f"the norm and the weights must share a launch, unlike {plan}")
        scale, *parts = others
        return sum(
            count_wrong(
                replace(problem("linear", (m, n, k), "bfloat16", format=FOUR_BITS), norm=Norm(eps)),
                result,
                (x, *parts[3 * i : 3 * i + 3], scale),
            )
            for i, (n, result) in enumerate(zip(widths, results, strict=True))
        )

    return race.Case(
        f"norm, then q, k and v of {m}x{k}, {FOUR_BITS}",
        target,
        operands,
        lambda x, scale, *parts: sk.linears(x, weights(parts), norm=(scale, eps)),
        {"rms_norm, three quantized_matmul": stock},
        wrong,
    )


def sorted_gather(rows: int, experts: int, n: int, k: int, target: float) -> race.Case:
    def operands() -> tuple[mx.array, ...]:
        indices = mx.sort(mx.random.randint(0, experts, (rows,), mx.uint32))
        return random(rows, 1, k), *mx.quantize(random(experts, n, k)), indices

    return race.Case(
        f"{FOUR_BITS} sorted gather, {rows} rows, {experts} experts of {n}x{k}",
        target,
        operands,
        lambda x, w, s, b, i: sk.gather_qmm(x, w, s, b, None, i, sorted_indices=True),
        {
            "gather_qmm": lambda x, w, s, b, i: mx.gather_qmm(
                x, w, s, b, None, i, sorted_indices=True
            )
        },
        lambda plan, result, x, w, s, b, i: count_wrong(plan.problem, result, (x, w, i, s, b)),
        aim=Aim(0.7, "floor"),
    )


CASES = (
    *(
        product(m, FOUR_BITS, target)
        for m, target in {1: 1.5, 4: 5, 16: 1.5, 64: 2, 2048: 2}.items()
    ),
    swiglu(2048, N, K),
    norm_and_qkv((4096, 1024, 1024), K, 2.5),  # Llama-3-8B
    *(norm_and_qkv((4096, 1024, 1024), K, None, m) for m in (8, 32)),
    sorted_gather(16384, 128, 768, 2048, 25),
    *(product(1, format, 1.0) for format in OTHERS),
    *(product(m, FOUR_BITS, 1.0, transpose=False) for m in (1, 2048)),
    *(product(2048, format, None, unpack=True) for format in (FOUR_BITS, *OTHERS[5::3])),
)

if __name__ == "__main__":
    sys.exit(race.main(__doc__, CASES))
