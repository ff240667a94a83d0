"""PyTorch on CUDA, as the peer to beat and as the profiler that times anyone's kernels."""

import functools
import importlib.util
import itertools
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

CALLS = 21


@functools.cache
def available() -> bool:
    if importlib.util.find_spec("torch") is None:
        return False
    import torch

    return bool(torch.cuda.is_available())


def product(m: int, n: int, k: int, layout: str, copies: int) -> Callable[[], None]:
    """Each call multiplies the next of `copies` pairs of operands, and waits."""
    import torch

    def matrix(rows: int, cols: int, letter: str) -> "torch.Tensor":
        if letter == "t":
            return matrix(cols, rows, "n").T
        return (0.3 * torch.randn(rows, cols, device="cuda")).bfloat16()

    left, right = tuple("nt" if layout == "linear" else layout)
    feed = itertools.cycle([(matrix(m, k, left), matrix(k, n, right)) for _ in range(copies)])

    def call() -> None:
        torch.mm(*next(feed))
        torch.cuda.synchronize()

    return call


def gelu_linear(m: int, n: int, k: int, copies: int) -> Callable[[], None]:
    """cuBLASLt's fused epilogue, which is the tanh form of GELU and so less work than the kit's."""
    import torch

    def random(*shape: int) -> "torch.Tensor":
        return (0.3 * torch.randn(*shape, device="cuda")).bfloat16()

    feed = itertools.cycle([(random(n), random(m, k), random(n, k).T) for _ in range(copies)])

    def call() -> None:
        torch._addmm_activation(*next(feed), use_gelu=True)
        torch.cuda.synchronize()

    return call


def attention(
    shapes: Sequence[tuple[int, ...]], function: Callable[..., Any], backward: bool, copies: int
) -> Callable[[], None]:
    """Calls `function` on a q, k and v of these shapes, and with `backward` takes its gradients."""
    import torch

    def random(shape: tuple[int, ...]) -> "torch.Tensor":
        return torch.randn(*shape, device="cuda").bfloat16().requires_grad_(backward)

    feed = itertools.cycle([[random(shape) for shape in shapes] for _ in range(copies)])
    cotangent = random(shapes[0]).detach()

    def call() -> None:
        arrays = next(feed)
        result = function(*arrays)
        if backward:
            torch.autograd.grad(result, arrays, cotangent)
        torch.cuda.synchronize()

    return call


def causal_attention(q: Any, k: Any, v: Any) -> Any:
    """PyTorch's own choice of kernel. A lone query sees every key."""
    import torch.nn.functional as functional

    is_causal = q.shape[2] > 1
    return functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=True)


def flex_attention(variant: Callable[[Any], tuple[Any, Any]], length: int) -> Callable[..., Any]:
    """Compiled. `variant` takes an array library, and gives a score_mod and a mask_mod."""
    import torch
    from torch.nn.attention import flex_attention as flex

    with torch.device("cuda"):
        score_mod, mask_mod = variant(torch)
    blocks = flex.create_block_mask(mask_mod, None, None, length, length)
    compiled = torch.compile(flex.flex_attention, dynamic=False)
    return functools.partial(compiled, score_mod=score_mod, block_mask=blocks, enable_gqa=True)


def warm(call: Callable[[], None] | None) -> None:
    """Starts the profiler, and has PyTorch compile whatever `call` needs."""
    import torch
    from torch.profiler import ProfilerActivity, profile

    if call:
        call()
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True):
        torch.zeros(1, device="cuda").neg_()
    torch.cuda.empty_cache()


def kernel_times(calls: Mapping[str, Callable[[], None]]) -> dict[str, float]:
    """Median microseconds that each call's kernels ran. Calls take turns, and each one waits."""
    import torch
    from torch.profiler import ProfilerActivity, profile

    separator = torch.zeros(1, device="cuda")
    for call in calls.values():
        call()
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        for _ in range(CALLS):
            for call in calls.values():
                call()
                separator.neg_()
                torch.cuda.synchronize()

    kernels = [event for event in profiler.events() if event.device_type.name == "CUDA"]
    totals = [0.0]
    for event in sorted(kernels, key=lambda event: event.time_range.start):
        if "neg_kernel" in event.name:
            totals.append(0.0)
        else:
            totals[-1] += event.time_range.elapsed_us()
    totals.pop()
    assert len(totals) == CALLS * len(calls) and all(totals), "the profiler lost kernels"
    return {name: statistics.median(totals[i :: len(calls)]) for i, name in enumerate(calls)}
