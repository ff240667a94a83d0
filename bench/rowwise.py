"""The row-wise kernels beside the MLX launches that they replace, at Qwen3-30B-A3B's sizes.

    python -m bench.rowwise            # timed on this machine's GPU
    python -m bench.rowwise --slots    # profiled for an M3 Max, on any machine

A timing is of a chain of calls in one compiled graph, each of which waits for the last one,
as a model's layers do. The profile leaves out MLX's rope and norm, which the wheel has no header
for, and its element-wise kernels, so it flatters MLX.
"""

import argparse
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

import mlx_steelkit as sk
from mlx_steelkit.core.chips import local_chip
from mlx_steelkit.families.rowwise.problem import Form
from mlx_steelkit.families.rowwise.rope import Rope
from mlx_steelkit.families.rowwise.top_k import TopK
from mlx_steelkit.families.rowwise.weighted_sum import WeightedSum
from mlx_steelkit.runtime.context import current_route
from mlx_steelkit.runtime.timing import in_turns
from mlx_steelkit.sim.stock_kernels import (
    GRID,
    GROUP,
    IDS,
    POSITIONS,
    Argument,
    Constant,
    Output,
    headers,
    ints,
    launch,
    longs,
)

TOKENS, CHAIN = (1, 8, 32), 64
EXPERTS, CHOSEN, WIDTH = 128, 8, 2048
T = mx.bfloat16


def rows(tokens: int) -> dict[str, tuple[Form, list[mx.array]]]:
    def normal(*shape: int) -> mx.array:
        return mx.random.normal(shape, T)

    q, k = (normal(1, tokens, heads, 128).swapaxes(1, 2) for heads in (32, 4))
    norms, offset = [mx.ones(128, T)] * 2, mx.array(100)
    sums = [normal(1, tokens, CHOSEN, WIDTH), normal(1, tokens, CHOSEN), normal(1, tokens, WIDTH)]
    return {
        "rope": (Rope(128, 128, False, 1e6, 1.0), [q, k, offset]),
        "norms and rope": (Rope(128, 128, False, 1e6, 1.0, 1e-6), [q, k, *norms, offset]),
        "top_k": (TopK(EXPERTS, CHOSEN, True, False, "Normalized"), [normal(1, tokens, EXPERTS)]),
        "weighted_sum": (WeightedSum(CHOSEN, True), sums),
    }


def chained(form: Form, policy: str) -> Callable[..., Sequence[mx.array]]:
    def chain(*arrays: mx.array) -> Sequence[mx.array]:
        results: list[mx.array] = []
        with sk.policy(policy):
            for _ in range(CHAIN):
                if form.op == "rope":
                    results = form(*(results or arrays[:2]), *arrays[2:])
                else:
                    first = mx.depends(arrays[0], results) if results else arrays[0]
                    results = form(first, *arrays[1:])
        return results

    return mx.compile(chain)


def timed(form: Form, arrays: list[mx.array]) -> str:
    ways = {policy: chained(form, policy) for policy in ("kit", "stock")}
    kit, stock = (1e6 * each / CHAIN for each in in_turns(ways, [arrays], calls=1).values())
    return f"{kit:.1f} us | {stock:.1f} us | {stock / kit:.2f}"


def stock_launch(
    text: str, kernel: str, groups: tuple[int, int], simdgroups: int, *arguments: Argument
) -> None:
    session = current_route().session
    assert session and session.run
    launch(session.run, text, kernel, arguments, (*groups, 1), (32, simdgroups, 1), T)


def stock_router(scores: mx.array) -> None:
    """Its softmax and its sort."""
    tokens, ids = scores.shape[1], f"{GROUP}.x, thread_position_in_threadgroup.x, {IDS}"
    text = headers("softmax.h").replace("constant int&", "const constant int&")
    kernel, result = "softmax_single_row<T, float>", Output(scores.shape, T)
    stock_launch(text, kernel, (tokens, 1), 1, scores, result, EXPERTS, ids)
    kernel, result = "block_sort<T, uint, true, 32, 4>", Output(scores.shape, mx.uint32)
    sizes = EXPERTS, 1, 1, EXPERTS, EXPERTS
    stock_launch(headers("sort.h"), kernel, (1, tokens), 1, scores, result, *sizes, POSITIONS)


def stock_sum(y: mx.array, *_: mx.array) -> None:
    """Its reduction."""
    text, kernel = headers("reduce_utils.h", "reduce.h"), "col_reduce_small<T, T, Sum<T>, int, 1>"
    tokens = y.shape[1]
    arguments: list[Argument] = [
        *(y, Output((tokens, WIDTH), T)),
        *(Constant("size_t", "q", [CHOSEN], True), Constant("int64_t", "q", [WIDTH], True)),
        *(ints(tokens), longs(CHOSEN * WIDTH), 1),
        *(ints(CHOSEN), longs(WIDTH), 1, Constant("size_t", "q", [1], True)),
        f"{GRID}, thread_position_in_threadgroup, threads_per_threadgroup",
    ]
    stock_launch(text, kernel, (WIDTH // 128, tokens), CHOSEN, *arguments)


def profiled(form: Form, arrays: list[mx.array]) -> str:
    def slots(function: Any) -> int:
        return sum(each.slots for each in sk.profile(function, *arrays))

    kit, stock = slots(form), {"top_k": stock_router, "weighted_sum": stock_sum}.get(form.op)
    return f"{kit} | {(theirs := slots(stock))} | {theirs / kit:.2f}" if stock else f"{kit} | |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slots", action="store_true")
    measure = profiled if parser.parse_args().slots else timed
    if measure is timed and local_chip() is None:
        parser.error("timing needs an Apple or Hopper GPU")
    print("| Kernel | Tokens | Kit | MLX | Ratio |\n" + "|---" * 5 + "|")
    for tokens in TOKENS:
        for name, (form, arrays) in rows(tokens).items():
            mx.eval(arrays)
            print(f"| {name} | {tokens} | {measure(form, arrays)} |", flush=True)


if __name__ == "__main__":
    main()
