"""Whole models, patched under `auto` beside unpatched: mlx-lm's classes, with random weights.

    python -m bench.models [--only TEXT] [--json FILE]

Layers have their real sizes. The rows that generate have all of them, and go through mlx-lm's own
loop. The others have fewer, and a vocabulary cut in the same proportion, so that the head keeps its
share of the work.
"""

import copy
import functools
import importlib
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers
from mlx.utils import tree_flatten

import mlx_steelkit as sk
from bench.support import race
from mlx_steelkit.runtime.timing import in_turns
from mlx_steelkit.tracer.size import drawn

LAYERS, ROUNDS, TOKENS = 4, 12, 16
CONTEXT, GENERATED = 140, 64
TOLERANCE = 0.05  # of the norm: both models round to bfloat16 at every layer
HEADER = (
    "| Workload | Patched, ms | Stock, ms | Speed-up | Target | Peak MB: patched | stock "
    "| Kit launches | Distance | Misses |\n" + "|---" * 10 + "|"
)

_SIZES = ("num_hidden_layers", "vocab_size", "hidden_size", "intermediate_size", "head_dim")
_HEADS = ("num_attention_heads", "num_key_value_heads")


def _config(model_type: str, sizes: tuple[int, ...], **rest: Any) -> dict[str, Any]:
    shared = {"rms_norm_eps": 1e-6, "rope_theta": 5e5, "tie_word_embeddings": False}
    named = dict(zip(_SIZES + _HEADS, sizes, strict=True))
    return {"model_type": model_type, "max_position_embeddings": 2**17} | shared | named | rest


CONFIGS = {
    "Llama-3-8B": _config("llama", (32, 128256, 4096, 14336, 128, 32, 8)),
    "Gemma-2-9B": _config("gemma2", (42, 256000, 3584, 14336, 256, 16, 8)),
    "Qwen3-30B-A3B": _config(
        "qwen3_moe",
        (48, 151936, 2048, 6144, 128, 32, 4),
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        decoder_sparse_step=1,
        mlp_only_layers=[],
        norm_topk_prob=True,
    ),
    "Qwen3-4B": _config("qwen3", (36, 151936, 2560, 9728, 128, 32, 8), tie_word_embeddings=True),
}


class Job(NamedTuple):
    run: Callable[[], mx.array]
    once: Callable[[], mx.array]  # its model calls, uncompiled, for comparing and explaining


@dataclass(frozen=True)
class Case:
    model: str
    bits: int | None
    work: str
    job: Callable[[Any], Job]
    target: float
    rival: Callable[[Any], Job] | None = None  # whose peak, unpatched, ours must stay below
    is_whole: bool = False  # the model has all of its layers

    @property
    def name(self) -> str:
        return f"{self.model}, {f'{self.bits}-bit' if self.bits else 'bfloat16'}, {self.work}"


@dataclass
class Result:
    name: str
    target: float
    seconds: dict[str, float]
    peak_bytes: dict[str, int]  # beyond the weights
    launches: int  # of kit kernels, in one call of the model
    distance: float

    def misses(self) -> list[str]:
        peaks = self.peak_bytes
        missed = {
            "speed": race.speedup(self.seconds) < self.target,
            "memory": "rival" in peaks and peaks["kit"] >= peaks["rival"],
            "result": not self.distance < TOLERANCE,
            "no kit kernel": not self.launches,
        }
        return [name for name, is_missed in missed.items() if is_missed]


def build(name: str, bits: int | None, is_whole: bool = False) -> Any:
    config = CONFIGS[name]
    layers = config["num_hidden_layers"] if is_whole else LAYERS
    vocabulary = config["vocab_size"] * layers // config["num_hidden_layers"] // 128 * 128
    module = importlib.import_module(f"mlx_lm.models.{config['model_type']}")
    cut = {"num_hidden_layers": layers, "vocab_size": vocabulary}
    mx.random.seed(0)
    model = module.Model(module.ModelArgs.from_dict(config | cut))
    model.set_dtype(mx.bfloat16)
    # At this size a token's own embedding outweighs rounding in the choice of its experts.
    model.model.embed_tokens.weight = race.random(vocabulary, config["hidden_size"])
    if bits:
        nn.quantize(model, 64, bits)
    for weight in _leaves(model.parameters()):
        mx.eval(weight)
    return model.eval()


def _leaves(tree: Any) -> list[mx.array]:
    return list(dict(tree_flatten(tree)).values())


def _tokens(model: Any, length: int) -> mx.array:
    return mx.random.randint(0, model.args.vocab_size, (1, length), key=mx.random.key(0))


def prefill(length: int, model: Any) -> Job:
    """As in mlx-lm, it fills a cache and computes no logits."""
    from mlx_lm.models.cache import make_prompt_cache

    text = _tokens(model, length)

    def run() -> mx.array:
        return model.model(text, cache=make_prompt_cache(model))

    return Job(run, run)


def filled(model: Any, length: int, bits: int | None = None) -> list[Any]:
    from mlx_lm.models.cache import KVCache, QuantizedKVCache

    cache = [QuantizedKVCache(64, bits) if bits else KVCache() for _ in model.layers]
    shape = (2, 1, model.args.num_key_value_heads, length, model.args.head_dim)
    for each in cache:
        each.update_and_fetch(*mx.random.normal(shape, key=mx.random.key(0)).astype(mx.bfloat16))
        mx.eval(each.state)
    return cache


def generating(model: Any) -> Job:
    """Greedy, from a cache of random keys and values."""
    from mlx_lm.generate import generate_step
    from mlx_lm.models.cache import trim_prompt_cache

    cache, first = filled(model, CONTEXT), _tokens(model, 1)

    def once() -> mx.array:
        logits = model(first, cache=cache)
        trim_prompt_cache(cache, 1)
        return logits

    def run() -> mx.array:
        # The loop runs one step ahead of the tokens that it gives.
        *_, (_, last) = generate_step(first[0], model, max_tokens=GENERATED - 1, prompt_cache=cache)
        mx.eval([each.state for each in cache])
        trim_prompt_cache(cache, GENERATED)
        return last

    return Job(run, once)


def decoding(context: int, cache_bits: int | None, model: Any) -> Job:
    """As in mlx-lm, the next token's graph is built while this one's runs.

    Each token takes the cache's last place: on CUDA, stock refuses a partly filled quantized cache.
    """
    cache, first = filled(model, context - 1, cache_bits), _tokens(model, 1)

    def logits(token: mx.array) -> mx.array:
        result = model(token, cache=cache)
        for each in cache:
            each.trim(1)
        return result

    def run() -> mx.array:
        token = first
        for _ in range(TOKENS):
            last, token = token, logits(token).argmax(-1)
            mx.async_eval(token)
            last.item()
        return token

    return Job(run, lambda: logits(first))


def lora_step(length: int, model: Any, loss: Any = None) -> Job:
    """mlx-lm's defaults: rank 8 on every linear layer of a block, Adam, and a compiled step."""
    from mlx_lm.tuner.trainer import default_loss
    from mlx_lm.tuner.utils import linear_to_lora_layers

    is_patched = bool(sk.explain(model, _tokens(model, 1)))
    mx.random.seed(0)
    linear_to_lora_layers(model.freeze(), LAYERS, {"rank": 8, "scale": 20.0, "dropout": 0.0})
    if is_patched:
        sk.patch(model)
    batch, optimizer = (_tokens(model, length + 1), mx.array([[0, length]])), optimizers.Adam(1e-5)
    optimizer.init(model.train().trainable_parameters())
    gradients, state = (
        nn.value_and_grad(model, loss or default_loss),
        [model.state, optimizer.state],
    )

    @functools.partial(mx.compile, inputs=state, outputs=state)
    def step(*batch: mx.array) -> mx.array:
        (loss, _), found = gradients(model, *batch)
        optimizer.update(model, found)
        return loss

    def run() -> mx.array:
        mx.eval(loss := step(*batch), state)
        return loss

    def once() -> mx.array:
        return mx.concatenate([x.flatten() for x in _leaves(gradients(model, *batch)[1])])

    return Job(run, once)


def _models(case: Case) -> dict[str, Any]:
    """They share their weights."""
    stock = build(case.model, case.bits, case.is_whole)
    if skipped := sk.patch(patched := copy.deepcopy(stock)).skipped:
        raise AssertionError(f"{case.name}: {skipped}")
    return {"kit": patched, "stock": stock}


def warm(case: Case) -> None:
    for model in _models(case).values():
        job = case.job(model)
        mx.eval(job.once())
        mx.eval(job.run())


def _started(make: Callable[[Any], Job], model: Any) -> tuple[Job, mx.array, int]:
    """The job, its first result, and the peak of a warm run, with whatever the job holds."""
    mx.synchronize()
    before = mx.get_active_memory()
    job = make(model)
    mx.eval(result := job.once().astype(mx.float32))
    mx.eval(job.run())
    mx.synchronize()
    mx.reset_peak_memory()
    mx.eval(job.run())
    return job, result, mx.get_peak_memory() - before - result.nbytes


def measure(case: Case) -> Result:
    models, jobs, results, peaks = _models(case), {}, {}, {}
    if case.rival:
        peaks["rival"] = _started(case.rival, models["stock"])[2]
    for name, model in models.items():
        jobs[name], results[name], peaks[name] = _started(case.job, model)
    is_chaotic = case.is_whole and "num_experts" in CONFIGS[case.model]
    distance = by_layer(**models) if is_chaotic else _distance(results["kit"], results["stock"])
    seconds = in_turns({name: job.run for name, job in jobs.items()}, [()], ROUNDS, room=0)
    return Result(case.name, case.target, seconds, peaks, _launches(jobs["kit"]), distance)


def _distance(found: mx.array, expected: mx.array) -> float:
    found, expected = found.astype(mx.float32), expected.astype(mx.float32)
    return float(mx.linalg.norm(found - expected) / mx.linalg.norm(expected))


def by_layer(kit: Any, stock: Any) -> float:
    """For a step through many random routers, where one near tie sends all later layers astray.

    So both models' layers get the unpatched model's input, and what they add to it is compared. A
    near tie still spoils its own layer, so this is the upper quartile, or else the head's distance.
    """
    x, distances = stock.model.embed_tokens(_tokens(stock, 1)), []
    caches = filled(kit, CONTEXT), filled(stock, CONTEXT)
    for ours, theirs, our_cache, their_cache in zip(kit.layers, stock.layers, *caches, strict=True):
        found, expected = ours(x, None, our_cache), theirs(x, None, their_cache)
        before, x = x.astype(mx.float32), expected
        distances.append(_distance(found - before, expected - before))
    x = stock.model.norm(x)
    head = _distance(kit.lm_head(x), stock.lm_head(x))
    if math.isnan(sum(distances) + head):
        return math.nan
    return max(head, sorted(distances)[3 * len(distances) // 4])


def _launches(job: Job) -> int:
    """From the graph itself, since a module may decline what `auto` would give the kit."""
    return drawn([job.once()]).count("CustomKernel")


def line(result: Result) -> str:
    seconds, peaks = result.seconds, {name: x // 2**20 for name, x in result.peak_bytes.items()}
    cells = [result.name, *(f"{1e3 * seconds[name]:.2f}" for name in ("kit", "stock"))]
    cells += [f"{race.speedup(seconds):.2f}", str(result.target), str(peaks["kit"])]
    cells.append(f"{peaks['stock']}" + (f" ({peaks['rival']})" if "rival" in peaks else ""))
    cells.append(str(result.launches))
    return "| " + " | ".join([*cells, f"{result.distance:.3f}", ", ".join(result.misses())]) + " |"


_LLAMA, _GEMMA, _QWEN, _SMALL_QWEN = CONFIGS
# On CUDA, stock prefetches past the last quantized key, so the cache must not end on a page.
_LONG = 32768 + 256
_PREFILL = "prefill of 2048", functools.partial(prefill, 2048)
_GENERATING = f"all layers, generating {GENERATED} tokens", generating

CASES = (
    Case(_LLAMA, None, *_PREFILL, 1.05),
    Case(_LLAMA, 4, *_PREFILL, 1.7),
    Case(_QWEN, 4, *_PREFILL, 5),
    Case(_GEMMA, None, "prefill of 4096", functools.partial(prefill, 4096), 1.4),
    Case(_GEMMA, None, "a LoRA step on 4096", functools.partial(lora_step, 4096), 1.3),
    Case(
        *(_LLAMA, None, f"{TOKENS} tokens at {_LONG}, 4-bit cache"),
        functools.partial(decoding, _LONG, 4),
        1.5,
        rival=functools.partial(decoding, _LONG, None),
    ),
    Case(_LLAMA, 4, *_GENERATING, 1.7, is_whole=True),
    Case(_LLAMA, None, *_GENERATING, 1.1, is_whole=True),
    Case(_SMALL_QWEN, 4, *_GENERATING, 1.4, is_whole=True),
    Case(_QWEN, 4, *_GENERATING, 1.4, is_whole=True),
    Case(_GEMMA, None, *_GENERATING, 0.99, is_whole=True),
)

if __name__ == "__main__":
    sys.exit(race.main(__doc__, CASES, sys.modules[__name__]))
