"""A decoding step of mlx-lm's blocks, cut at the cache, takes few launches."""

import importlib
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import pytest

import mlx_steelkit as sk
from mlx_steelkit.fuser.primitives import REPLAYS
from mlx_steelkit.integrations.launch_count import Ledger
from mlx_steelkit.runtime.context import Route, Session, routed
from tests.support.fusing import arrays, check, name_of
from tests.support.harness import Target
from tests.support.language_models import build, needs_known_release

pytestmark = needs_known_release

CACHE_AND_ATTENTION = 3  # two writes, and one launch
LAUNCHES = {"llama": 8, "qwen3": 8, "qwen3_moe": 12}
_EXPERTS = {"num_experts": 64, "num_experts_per_tok": 8}


class Cache:
    def __init__(self, offset):
        self.offset = offset

    def update_and_fetch(self, keys, values):
        return keys, values


def block_of(name, dtype, bits=None):
    block = build(name, num_attention_heads=4, num_key_value_heads=2, **_EXPERTS).layers[1]
    block.set_dtype(dtype)
    if bits:
        nn.quantize(block, bits=bits)
    mx.eval(block)
    return block


def halves(block, x, offset, attended):
    """What the block gives its attention, and what it makes of `attended`."""
    given = []

    def attention(*qkv, **_):
        given.extend(qkv)
        return attended

    module = importlib.import_module(type(block.self_attn).__module__)
    with mock.patch.object(module, "scaled_dot_product_attention", attention):
        return given, block(x, None, Cache(offset))


def operands(block, batch, length, dtype):
    x, attended = arrays((batch, length, 64), (batch, length, 4, 64), dtype=dtype)
    offset = mx.arange(batch) + 5 if batch > 1 else mx.array(5)
    mx.eval(found := (x, offset, attended.transpose(0, 2, 1, 3)))
    return block, *found


def launches(chip, *args):
    """The kit's kernels, and MLX's primitives that are left between them."""
    ledger = Ledger()

    def around(plan, function):
        def noted(*given):
            ledger.note((name_of(plan), len(plan.kernels)), given, results := function(*given))
            return results

        return noted

    session = Session(Target(chip).chip, dry=True, around=around)
    norm = {"RMSNorm": lambda node, *given: mx.fast.rms_norm(*given, *node.arguments)}
    with routed(Route("kit", session)), ledger.noting_fused_ops(), mock.patch.dict(REPLAYS, norm):
        ledger.evaluate(sk.compile(halves)(*args))
    found = ledger.launches()[0]
    return [name for x in found for name in ([x[0]] * x[1] if type(x) is tuple else [x])]


@pytest.mark.sweep(keep=["llama-None-h100", "qwen3-4-m5", "moe-4-m3"])
@pytest.mark.parametrize("chip", ["m3-max", "m5-max", "h100"])
@pytest.mark.parametrize("bits", [4, None])
@pytest.mark.parametrize("name", LAUNCHES)
def test_a_step_takes_few_launches(name, bits, chip):
    block = block_of(name, mx.bfloat16, bits)
    for batch, length in ((1, 1), (1, 4), (1, 8), (8, 1), (2, 4)):
        found = launches(chip, *operands(block, batch, length, mx.bfloat16))
        assert len(found) + CACHE_AND_ATTENTION == LAUNCHES[name], (batch, length, found)


@pytest.mark.parametrize(("batch", "length"), [(1, 1), (2, 4)])
@pytest.mark.parametrize("name", LAUNCHES)
def test_a_step_gives_the_plain_results(name, batch, length):
    mlp = (
        "linear top_k gated_linear linear weighted_sum" if "moe" in name else "gated_linear linear+"
    )
    block = block_of(name, mx.float32)
    check(halves, *operands(block, batch, length, mx.float32), ops=f"linears rope linear+ {mlp}")
