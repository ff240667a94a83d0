"""One rank of test_two_ranks: a sharded and patched model agrees with the whole, unpatched one."""

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import make_prompt_cache

import mlx_steelkit as sk
from tests.support.language_models import build, distance, in_steps, tokens

group, text = mx.distributed.init(strict=True), tokens(1, 36)
assert group.size() == 2
SIZES = {"num_key_value_heads": 2, "hidden_size": 128, "attention_bias": True}


def check(name, bits=None):
    whole, model = build(name, **SIZES), build(name, **SIZES)
    for each in (whole, model) if bits else ():
        nn.quantize(each, 64, bits)
    model.shard(group)
    report = sk.patch(model)
    assert not report.skipped and any("ShardedToAll" in text for text in report.patched.values())
    with sk.simulate() as run:
        found = in_steps(model, text, (35, 1), make_prompt_cache(model))
        assert distance(found, whole(text)) < 1e-4
        assert sum(launch.plan.op == "gated_linear" for launch in run.launches) >= 4

        # The input's gradient is summed over the ranks.
        x = whole.model.embed_tokens(text)
        gradients = (
            mx.grad(lambda x, each=each: each.model(text, None, x).square().sum())(x)
            for each in (model, whole)
        )
        assert distance(*gradients) < 1e-4


check("llama")
check("llama", 4)
check("gpt_oss")
print(f"agrees{group.rank()}")
