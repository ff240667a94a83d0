"""What a new prompt length costs a 4-bit model in tracing. Nothing is run, so it needs no GPU.

    python -m bench.tracing

The cost is the first dry run at a length, less the second. On a CPU, MLX spells out its norms,
rotary embeddings and attention, so the graphs are larger than they would be on a GPU.
"""

import functools
import statistics
import sys
import timeit
from collections.abc import Callable
from time import thread_time
from typing import Any

import mlx.core as mx

import mlx_steelkit as sk
from bench.models import CONFIGS
from bench.simulator import processor
from mlx_steelkit.core.chips import MLX_VERSION
from mlx_steelkit.integrations import models

MODELS = ("Llama-3-8B", "Qwen3-30B-A3B")
LENGTHS = range(100, 2100, 200)
TARGET_MS = 50

Way = Callable[[Any], Any]  # from a model to what is called in its place


def _patched(model: Any) -> Any:
    sk.patch(model)
    return model


WAYS: dict[str, Way] = {"`sk.patch`": _patched, "`sk.compile` of the whole model": sk.compile}


def milliseconds(config: dict[str, Any], way: Way) -> float:
    """The median over the lengths, in the thread's CPU time."""
    model = models.from_config(config | {"quantization": {"bits": 4, "group_size": 64}})
    models.blank_weights(model)
    function, costs = way(model), []

    def run(length: int) -> None:
        plans = sk.explain(function, mx.zeros((1, length), mx.int32), chip="m3-max")
        if sum(plan.op == "gated_linear" for plan in plans) != len(model.layers):
            raise AssertionError("a layer was not fused")

    for length in LENGTHS:
        call = functools.partial(run, length)
        first, second = timeit.repeat(call, "gc.enable()", thread_time, repeat=2, number=1)
        costs.append(1e3 * (first - second))
    return statistics.median(costs)


def main() -> int:
    print(f"{processor()}, MLX {MLX_VERSION}\n")
    print("| Model | Way | Tracing, ms | At most | Met |\n" + "|---" * 5 + "|")
    is_met = []
    for name in MODELS:
        for label, way in WAYS.items():
            cost = milliseconds(CONFIGS[name], way)
            is_met.append(cost <= TARGET_MS)
            verdict = "Yes" if is_met[-1] else "No"
            print(f"| {name} | {label} | {cost:.0f} | {TARGET_MS} | {verdict} |")
    return int(not all(is_met))


if __name__ == "__main__":
    sys.exit(main())
