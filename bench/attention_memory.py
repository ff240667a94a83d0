"""Attention's peak memory beyond its inputs and outputs, at two lengths. It must grow linearly.

python -m bench.attention_memory
"""

import argparse
import functools
import sys
from collections.abc import Callable

import mlx.core as mx

import mlx_steelkit as sk
from bench.attention import CAUSAL, DIM, kit
from bench.support import attention_variants as variants
from bench.support import race
from bench.support.attention_variants import normal, shapes

SHORT, LONG = 4096, 40960
ROUNDING = 2**20  # what an allocator may add

# Given q, k and v, evaluates whatever else is an input, and returns the call.
Setup = Callable[[mx.array, mx.array, mx.array], Callable[[], list[mx.array]]]


def forward(**options: object) -> Setup:
    return lambda *qkv: lambda: [kit(**CAUSAL, **options)(*qkv)]


def quantized(queries: slice) -> Setup:
    def setup(q: mx.array, *kv: mx.array) -> Callable[[], list[mx.array]]:
        k, v = (
            sk.Quantized(w, scales, biases, 64, 4) for w, scales, biases in map(mx.quantize, kv)
        )
        mx.eval(k[:3], v[:3])
        return lambda: [kit(**CAUSAL)(q[:, :, queries], k, v)]

    return setup


def _with_gradients(function: Callable[..., mx.array], *arrays: mx.array) -> list[mx.array]:
    """q, the first array, serves as the cotangent."""
    results, gradients = mx.vjp(function, list(arrays), [arrays[0]])
    return [*results, *gradients]


def backward(*qkv: mx.array) -> Callable[[], list[mx.array]]:
    return functools.partial(_with_gradients, kit(**CAUSAL, softcap=variants.CAP), *qkv)


def documents(*qkv: mx.array) -> Callable[[], list[mx.array]]:
    """Making the block mask counts too."""
    length = qkv[0].shape[2]

    def call() -> list[mx.array]:
        blocks = sk.create_block_mask(variants.documents(mx, length)[1], None, None, length, length)
        return _with_gradients(functools.partial(sk.flex_attention, block_mask=blocks), *qkv)

    return call


def learned_bias(q: mx.array, k: mx.array, v: mx.array) -> Callable[[], list[mx.array]]:
    """On one group of heads, as an operand's gradient visits every score."""

    def attend(q: mx.array, k: mx.array, v: mx.array, table: mx.array) -> mx.array:
        return sk.flex_attention(
            q, k, v, score_mod=lambda s, b, h, i, j, t: s + t[(i - j) & 1023], operands=(table,)
        )

    return functools.partial(_with_gradients, attend, q[:, :4], k[:, :1], v[:, :1], normal(1024))


CASES: dict[str, Setup] = {
    "causal": forward(),
    "causal softcap": forward(softcap=variants.CAP),
    "4-bit cache, prefill": quantized(slice(None)),
    "4-bit cache, decoding": quantized(slice(1)),
    "forward and backward, softcap": backward,
    "block mask, forward and backward, documents": documents,
    "forward and backward, a learned bias": learned_bias,
}


def measure(setup: Setup, length: int) -> int:
    qkv = [normal(*shape) for shape in shapes(DIM, length, length)]
    mx.eval(qkv)
    with sk.policy("kit"):
        return race.extra_bytes(setup(*qkv))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.parse_args()
    race.require_gpu(parser)
    print(f"{mx.device_info()['device_name']}, megabytes\n")
    print(f"| Case | {SHORT} | {LONG} | Linear |\n|---|---|---|---|")
    failed = False
    for name, setup in CASES.items():
        short, long = measure(setup, SHORT), measure(setup, LONG)
        is_linear = long <= LONG // SHORT * (short + ROUNDING)
        print(f"| {name} | {short / 2**20:.2f} | {long / 2**20:.2f} | {is_linear} |", flush=True)
        failed |= not is_linear
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
