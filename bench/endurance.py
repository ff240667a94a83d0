"""A patched model that two threads share, over prompts of many lengths, must not grow.

    python -m bench.endurance [--bits 16] [--policy auto]      # on this machine's GPU
    python -m bench.endurance --simulate m3-max --tokens 144 --lengths 4 --longest 48

In each round both threads take half of the lengths, in their own order, through mlx-lm's loop. The
halves alternate, and together they outnumber the traces that a class keeps, so the kit goes on
tracing. After two rounds every length has come up, and memory must stay level. The unpatched
model checks every token's log-probabilities.
"""

import argparse
import contextlib
import copy
import functools
import gc
import itertools
import math
import random
import resource
import sys
import time
import warnings
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

import mlx_steelkit as sk
from bench.support.small_models import randomized
from mlx_steelkit.core.chips import local_chip
from mlx_steelkit.core.quirks.lifetimes import release
from mlx_steelkit.integrations import cost_rule
from mlx_steelkit.runtime.launchers import compile_ahead
from mlx_steelkit.runtime.warm import forget_plans
from mlx_steelkit.tracer.size import drawn

THREADS, ROUNDS = 2, 6
TOLERANCE = 0.05  # of a token's norm: both models round to bfloat16 at every layer
CONFIG = {
    "model_type": "llama",
    "vocab_size": 256,
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}
# What two rounds may add. The warm tables fill and empty by turns, so a small leak shows only once
# the plans have been dropped.
SLACK = {"mlx_bytes": 2**20, "heap_blocks": 40_000, "process_bytes": 2**26}
SLACK_WITHOUT_PLANS = {"mlx_bytes": 2**16, "heap_blocks": 5000}
HEADER = (
    "| Round | Tokens | Kit launches: prefill | decoding | Worst distance "
    "| MLX, bytes | Python, blocks | Process peak, MiB | Cache entries |\n" + "|---" * 9 + "|"
)


class Answer(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    logprobs: mx.array
    launches: list[int]  # of the kit's kernels, in the model's first calls


class Round(NamedTuple):
    tokens: int
    prefill: int  # the fewest launches that any answer had
    decoding: int
    distance: float


class Held(NamedTuple):
    mlx_bytes: int
    heap_blocks: int
    process_bytes: int  # its peak, which alone shows the graphs that MLX keeps
    limited: int  # the entries of all caches that have a limit
    unlimited: Counter[str]  # those of each other one


def build(bits: int) -> Any:
    from mlx_lm.models import llama

    with mx.stream(mx.cpu):
        model = randomized(llama.Model(llama.ModelArgs.from_dict(CONFIG)))
        model.set_dtype(mx.bfloat16)
        if bits < 16:
            nn.quantize(model, 64, bits)
        mx.eval(model.eval().state)
    return model


def answer(model: Any, prompt: list[int], count: int, run: sk.sim.Run | None) -> Answer:
    """Launches are counted in the graph, since a watcher would take calls off their warm path."""
    from mlx_lm.generate import generate_step, generation_stream
    from mlx_lm.models.cache import make_prompt_cache

    launches: list[int] = []

    def counted(tokens: mx.array, cache: Any) -> mx.array:
        logits = model(tokens, cache=cache)
        if run:
            launches.append(len(run.launches))
            run.launches.clear()
        elif len(launches) < 3:
            launches.append(drawn([logits]).count("CustomKernel"))
        return logits

    function: Any = counted
    cache = make_prompt_cache(model)
    steps = list(generate_step(mx.array(prompt), function, max_tokens=count, prompt_cache=cache))
    mx.eval(logprobs := mx.stack([row for _, row in steps]))
    mx.synchronize(generation_stream)  # the loop runs a step ahead
    return Answer(prompt, [int(token) for token, _ in steps], logprobs, launches[:3])


def distance(stock: Any, found: Answer) -> float:
    """The worst token's, from one pass of the unpatched model over the same text, with no cache."""
    logits = stock(mx.array([found.prompt + found.tokens[:-1]]))[0, len(found.prompt) - 1 :]
    ours, theirs = (x.astype(mx.float32) for x in (found.logprobs, logits))
    ours, theirs = (x - x.mean(-1, keepdims=True) for x in (ours, theirs))
    return float((mx.linalg.norm(ours - theirs, axis=-1) / mx.linalg.norm(theirs, axis=-1)).max())


def held() -> Held:
    """Any memoized function of the kit's counts as a cache, and so does any global container."""
    mx.synchronize()
    release()
    gc.collect()
    release()
    limited, unlimited = 0, Counter[str]()
    for module in [x for name, x in [*sys.modules.items()] if name.startswith("mlx_steelkit")]:
        for name, x in vars(module).items():
            if isinstance(x, functools._lru_cache_wrapper) and x.__module__ == module.__name__:
                if (info := x.cache_info()).maxsize:
                    limited += info.currsize
                else:
                    unlimited[f"{module.__name__}.{name}"] = info.currsize
            elif isinstance(x, dict | set | list | deque) and not name.startswith("__"):
                if module is cost_rule and len(x) <= cost_rule._MAX_KNOWN + 1:
                    limited += len(x)
                else:
                    unlimited[f"{module.__name__}.{name}"] = len(x)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    return Held(mx.get_active_memory(), sys.getallocatedblocks(), peak, limited, unlimited)


def growth(history: Sequence[Held], without_plans: Sequence[Held], lengths: int) -> Iterator[str]:
    """The second round brought so many new `lengths`, and only a limited cache may note each."""
    for series, slacks in ((history[1::2], SLACK), (without_plans, SLACK_WITHOUT_PLANS)):
        for (before, after), name in itertools.product(itertools.pairwise(series), slacks):
            if (more := getattr(after, name) - getattr(before, name)) > slacks[name]:
                yield f"{name} grew by {more} in two rounds, where {slacks[name]} may pass"
    first, second, *_, last = (each.unlimited for each in history)
    for name, size in last.items():
        # Among few lengths, each has its own size class, and so its own verdicts.
        if lengths >= 32 and second[name] - first[name] >= lengths // 2:
            yield f"{name} has no limit, and grows with each new length"
        if size > max(each.unlimited[name] for each in history[:-2]) + 8:
            yield f"{name} has no limit, and grew to {size} entries in the last two rounds"


def start_compiling(model: Any, lengths: Sequence[int]) -> None:
    """Hopper's kernels, side by side. The policy "kit" would compile one at a time."""
    from mlx_lm.models.cache import make_prompt_cache

    for length in lengths:
        cache = make_prompt_cache(model)
        for rows in (length - 1, 1):
            plans = sk.explain(model, mx.zeros((1, rows), mx.int32), cache=cache)
            compile_ahead(source for plan in plans if plan.schedule for source in plan.kernels)


class Worker:
    """A thread that keeps its policy, and any simulation, from round to round."""

    def __init__(self, policy: str, chip: str | None) -> None:
        self.pool, self._contexts = ThreadPoolExecutor(1), contextlib.ExitStack()
        self.run = self._enter(sk.simulate(chip, checked=False)) if chip else None
        self._enter(sk.policy(policy))
        # "auto" rations traces by the clock, and would take long to fill its caches.
        self._enter(cost_rule.eagerly())

    def _enter(self, context: Any) -> Any:
        return self.pool.submit(self._contexts.enter_context, context).result()

    def close(self) -> None:
        self.pool.submit(self._contexts.close)
        self.pool.submit(mx.clear_streams)
        self.pool.shutdown()


def play(
    stock: Any, model: Any, workers: Sequence[Worker], lengths: Sequence[int], count: int, seed: int
) -> Round:
    dice, pending = random.Random(seed), []
    for worker in workers:
        for length in dice.sample(lengths, len(lengths)):
            prompt = dice.choices(range(stock.args.vocab_size), k=length)
            pending.append(worker.pool.submit(answer, model, prompt, count, worker.run))
    answers = [each.result() for each in pending]
    prefill, decoding = (min(each.launches[call] for each in answers) for call in (0, -1))
    worst = mx.array([distance(stock, each) for each in answers]).max()  # it keeps a NaN
    return Round(sum(len(each.tokens) for each in answers), prefill, decoding, float(worst))


def endure(
    tokens: int, lengths: Sequence[int], bits: int, policy: str, chip: str | None
) -> list[str]:
    """Prints a row for each round, and returns the faults. `chip` is one to simulate."""
    stock = build(bits)
    sk.patch(model := copy.deepcopy(stock))
    if not chip and (local := local_chip()) and local.is_hopper:
        with sk.policy(policy):
            start_compiling(model, [*lengths[:8], *lengths[9::2]])  # the others are to be new
    count = math.ceil(tokens / (ROUNDS * THREADS * len(lengths) / 2))
    faults, history, without_plans = [], [], []
    print(HEADER, flush=True)
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(contextlib.closing(Worker(policy, chip))) for _ in range(THREADS)
        ]
        for number in range(1, ROUNDS + 1):
            start = time.perf_counter()
            found = play(stock, model, workers, lengths[number % 2 :: 2], count, number)
            if not found.distance < TOLERANCE:
                faults.append(f"round {number} differs from the unpatched model")
            if policy != "stock" and not found.decoding:
                faults.append(f"round {number} decoded with no kit kernel")
            if policy == "kit" and not found.prefill:
                faults.append(f"round {number} read a prompt with no kit kernel")
            history.append(now := held())
            print(line(f"{number}, in {time.perf_counter() - start:.1f} s", found, now), flush=True)
            if number in (ROUNDS - 2, ROUNDS):
                forget_plans()
                without_plans.append(now := held())
                print(line("without plans", None, now), flush=True)
    return [*faults, *growth(history, without_plans, len(lengths) // 2)]


def line(label: str, found: Round | None, now: Held) -> str:
    work = (*found[:3], f"{found.distance:.4f}") if found else [""] * 4
    memory = *now[:2], now.process_bytes >> 20, now.limited + now.unlimited.total()
    return f"| {' | '.join(map(str, (label, *work, *memory)))} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tokens", type=int, default=10_000, help="to generate, at least")
    parser.add_argument("--lengths", type=int, default=80, help="how many the prompts have")
    parser.add_argument("--longest", type=int, default=1000, help="prompt")
    parser.add_argument("--bits", type=int, default=4, choices=(4, 16), help="of a weight")
    parser.add_argument("--policy", default="kit", choices=("kit", "auto", "stock"))
    parser.add_argument("--simulate", metavar="CHIP", help="in place of this machine's GPU")
    given = parser.parse_args()
    if not 2 <= given.lengths < given.longest <= 2048 or given.lengths % 2:
        parser.error("--lengths must be even and below --longest, which can be at most 2048")
    if not (given.simulate or local_chip()):
        parser.error("this machine has no GPU that the kit knows, so it needs --simulate")
    warnings.simplefilter("error", sk.FallbackWarning)
    step = (given.longest - 2) / (given.lengths - 1)
    lengths = [2 + round(i * step) for i in range(given.lengths)]
    faults = endure(given.tokens, lengths, given.bits, given.policy, given.simulate)
    print("\n".join(faults) or "The results agree, and nothing keeps growing.")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
