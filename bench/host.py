"""The host's time to add a warm call to a graph, beside a bare custom kernel's. Nothing is run.

    python -m bench.host

With no GPU this times the Metal route inside an export, the one place where MLX builds a Metal
kernel's node without Metal.
"""

import functools
import sys
import time
from collections.abc import Callable
from unittest import mock

import mlx.core as mx
import mlx.nn as nn

import mlx_steelkit as sk
from bench.simulator import processor
from mlx_steelkit.core.chips import MLX_VERSION, local_chip, parse_chip
from mlx_steelkit.core.quirks.tracers import final_graph
from mlx_steelkit.runtime import warm
from mlx_steelkit.runtime.context import Route, Session, routed

ROUNDS, CALLS = 100, 100
AIM = 2.5  # for a dense `linear`, over the bare call
BARE, GRADIENT = "a bare custom kernel", "attention and its gradient, in four launches"


def calls() -> dict[str, Callable[[], object]]:
    """Those of a decoding step, and one of a training step."""
    x, w, q, cache = (
        mx.zeros(shape, mx.bfloat16)
        for shape in ((1, 1, 4096), (4096, 4096), (1, 32, 1, 128), (1, 8, 200, 128))
    )
    codes, scales, biases = mx.quantize(w)
    packed = sk.Quantized(codes, scales, biases, 64, 4)
    norm = mx.ones(4096, mx.bfloat16), 1e-5
    make: Callable = mx.fast.cuda_kernel if mx.cuda.is_available() else mx.fast.metal_kernel
    bare = make("bare", ["x", "w"], ["out"], "out[0] = x[0] * w[0];", ensure_row_contiguous=False)
    prompt = mx.zeros((1, 32, 200, 128), mx.bfloat16)
    causal = functools.partial(sk.scaled_dot_product_attention, scale=1.0, mask="causal")
    return {
        BARE: lambda: bare(
            inputs=[x, w],
            output_shapes=[(1, 1, 4096)],
            output_dtypes=[mx.bfloat16],
            grid=(32, 1, 1),
            threadgroup=(32, 1, 1),
        ),
        "`linear`": lambda: sk.linear(x, w),
        "`linear` with `nn.gelu`": lambda: sk.linear(x, w, epilogue=nn.gelu),
        "`linear` with a lambda": lambda: sk.linear(x, w, epilogue=lambda y: 2 * y),
        "`linear`, 4-bit": lambda: sk.linear(x, packed),
        "`gated_linear`, 4-bit": lambda: sk.gated_linear(x, packed, packed),
        "`linears` of three, 4-bit, with a norm": lambda: sk.linears(x, [packed] * 3, norm=norm),
        "decoding attention": lambda: sk.scaled_dot_product_attention(q, cache, cache, scale=1.0),
        GRADIENT: lambda: mx.vjp(causal, [prompt, cache, cache], [prompt]),
    }


def microseconds(functions: dict[str, Callable[[], object]]) -> dict[str, float]:
    """The best round of each, in the thread's CPU time. They take turns."""
    best = dict.fromkeys(functions, float("inf"))
    for _ in range(ROUNDS):
        for name, function in functions.items():
            start = time.thread_time()
            for _ in range(CALLS):
                function()
            best[name] = min(best[name], 1e6 * (time.thread_time() - start) / CALLS)
    return best


def measure() -> dict[str, float]:
    functions = calls()
    if local_chip():
        with sk.policy("kit"):
            return microseconds(functions)
    gradient, found = {GRADIENT: functions.pop(GRADIENT)}, {}

    def inside(x: mx.array) -> mx.array:
        # An export is a transform, but these stand for calls outside one.
        with mock.patch.object(warm, "stray_tracer", lambda: mx.array(0)), final_graph():
            found.update(microseconds(functions))
        warm.forget_plans()
        found.update(microseconds(gradient))
        return x

    with routed(Route("kit", Session(parse_chip("m3-max")))):
        mx.export_function(lambda _: None, inside, mx.zeros(1))
    return found


def main() -> int:
    chip, times = local_chip(), measure()
    print(f"{processor()}, MLX {MLX_VERSION}, kernels for {chip.name if chip else 'm3-max'}\n")
    print("| Call | Host time, µs | Over the bare call |\n|---|---|---|")
    for name, value in times.items():
        print(f"| {name} | {value:.1f} | {value / times[BARE]:.1f} |")
    print(f"\nThe aim for `linear` is {AIM}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
