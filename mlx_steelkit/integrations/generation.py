"""Runs of mlx-lm's own generation loop: timed, watched, or only to get first uses done."""

import contextlib
import copy
import sys
from collections.abc import Iterable, Iterator, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlx_steelkit.runtime import calls
from mlx_steelkit.runtime.plan import Plan
from mlx_steelkit.tracer.size import count_primitives

CHUNK = 2048  # the most tokens of a prompt that mlx-lm gives a model at once


class Timing(NamedTuple):
    """Speeds are in tokens a second, as mlx-lm reports them."""

    prefill: float
    decoding: float
    peak_bytes: int


class Transcript(NamedTuple):
    tokens: list[int]
    logits: mx.array  # a row for each token
    plans: dict[str, list[Plan]]  # of the kit's calls that were evaluated, in prefill and decoding


def _generate(model: nn.Module, prompt: Sequence[int], count: int, **options: Any) -> Iterator[int]:
    """What `mlx_lm.stream_generate` runs, but for making text and stopping at its end."""
    from mlx_lm.generate import generate_step, generation_stream, wired_limit

    stream: Any = generation_stream
    # mlx-lm prints its warnings where a command's results go.
    with contextlib.redirect_stdout(sys.stderr), wired_limit(model, [stream]):
        steps = generate_step(
            mx.array([*prompt]), model, max_tokens=count, prefill_step_size=CHUNK, **options
        )
        yield from (int(token) for token, _ in steps)
    mx.synchronize(stream)  # the loop runs a step ahead


def timed(model: nn.Module, prompt: Sequence[int], count: int) -> Timing:
    """Prefill lasts until the first token, and decoding from there to the last."""
    mx.clear_cache()
    mx.reset_peak_memory()
    times = []

    def start(done: int, _: int) -> None:
        if not done:
            times.append(perf_counter())

    for _ in _generate(model, prompt, count, prompt_progress_callback=start):
        times.append(perf_counter())
    prefill, decoding = times[1] - times[0], times[-1] - times[1]
    return Timing(len(prompt) / prefill, (count - 1) / decoding, mx.get_peak_memory())


def transcribed(
    model: nn.Module, prompt: Sequence[int], count: int, forced: Sequence[int] = ()
) -> Transcript:
    """Greedy, unless it is to take the `forced` tokens, so that two models' logits compare."""
    logits: list[mx.array] = []
    census = _Census()

    def keep(_: mx.array, row: mx.array) -> mx.array:
        logits.append(row)
        return row

    def sample(logprobs: mx.array) -> mx.array:
        greedy = logprobs.argmax(-1)
        if len(logits) > len(forced):
            return greedy
        return mx.array([forced[len(logits) - 1]], greedy.dtype)

    def after_chunk(done: int, total: int) -> None:
        if done < total:  # the prompt's last token is a step of decoding
            census.settle("prefill")

    tokens = []
    hooks = {"logits_processors": [keep], "prompt_progress_callback": after_chunk}
    with calls.watching(census.see):
        for token in _generate(model, prompt, count, sampler=sample, **hooks):
            tokens.append(token)
            census.settle("decoding")
    mx.eval(rows := mx.concatenate(logits[:count]))
    return Transcript(tokens, rows, {phase: list(x) for phase, x in census.ran.items()})


class _Census:
    """A call counts once its result is evaluated. Prefill, for one, drops the head's unread."""

    def __init__(self) -> None:
        self.ran: dict[str, dict[Plan, None]] = {"prefill": {}, "decoding": {}}
        self._first: dict[Plan, mx.array] = {}  # holding every result would fill the memory

    def see(self, plan: Plan, results: Any) -> None:
        self._first.setdefault(plan, next(iter(dict(tree_flatten([results])).values())))

    def settle(self, phase: str) -> None:
        self.ran[phase] |= {
            plan: None for plan, x in self._first.items() if not count_primitives([x])
        }
        self._first.clear()


def chat_sizes(longest: int) -> list[tuple[int, int]]:
    """Tokens in the cache and new ones, in order, for a chat of up to `longest` tokens.

    Size classes end at powers of two, and both ends of one may have their own kernels. Tiles and
    splits change within a class too, so first prompts go up in eighths, and totals in halves.
    """
    powers = [2**k for k in range(longest.bit_length() + 1)]
    edges = {min(longest, power + more) for power in powers for more in (0, 1)}
    eighths = {power * i // 8 + more for power in powers for i in range(5, 9) for more in (0, 1)}
    totals = edges | {power * 3 // 4 for power in powers}
    sizes = {(0, rows) for rows in eighths} | {(n - rows, rows) for n in totals for rows in edges}
    return sorted((n, rows) for n, rows in sizes if n >= 0 and 0 < rows <= min(CHUNK, longest - n))


def rehearse(patched: nn.Module, stock: nn.Module, sizes: Iterable[tuple[int, int]]) -> None:
    """Gets first use done for `chat_sizes`. It happens as a graph is built, so none is run."""
    from mlx_lm.models.cache import make_prompt_cache

    cache, filled = make_prompt_cache(stock), 0
    for cached, rows in sizes:
        if cached > filled:
            stock(mx.zeros((1, cached - filled), mx.int32), cache=cache)
            filled = cached
        patched(mx.zeros((1, rows), mx.int32), cache=copy.deepcopy(cache))
    mx.clear_cache()
