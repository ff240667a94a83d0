"""`steelkit bench --model`: a language model, patched and unpatched, on this machine."""

import argparse
import importlib.metadata
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlx_steelkit.cli import machine, problems, speedups
from mlx_steelkit.cli.logits import logit_error
from mlx_steelkit.cli.terminal import Report, Terminal
from mlx_steelkit.integrations import cost_rule, generation, models
from mlx_steelkit.integrations.patching import patch
from mlx_steelkit.runtime.context import current_route
from mlx_steelkit.runtime.plan import Plan

_SHORT, _LONG, _TOKENS = 128, 4096, 64
_PROBE = 512  # tokens, whose memory shows what a longer prompt would take
_FIRST_USE_BYTES = 512 * 2**20
_SIZES_IN_A_STEP = 16
# Real words, since random tokens would give unusual logits and choices of experts.
_TEXT = (
    "The harbour town woke slowly that morning. Fishing boats came in on the tide, and the baker "
    "carried 40 loaves down the hill before the church clock struck six. A teacher was marking "
    "essays about volcanoes, prime numbers and the history of printing. Why does ice float, one "
    "pupil had asked, when most solids sink? She wrote that water expands by about 9% as it "
    "freezes, and then went out to mend her bicycle. "
)


class Sides(NamedTuple):
    """They share their weights."""

    kit: nn.Module
    stock: nn.Module


def configure(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("a whole model")
    group.add_argument(
        "--context",
        type=problems.counts,
        metavar="TOKENS,...",
        help=f"the prompts' lengths (default: {_SHORT},{_LONG}, or as long as will fit)",
    )
    group.add_argument(
        "--max-tokens", type=problems.count, help=f"how many to decode (default: {_TOKENS})"
    )
    group.add_argument(
        "--rounds",
        type=problems.count,
        help=f"how often each side is timed (default and least: {speedups.MIN_ROUNDS})",
    )


def refuse_flags(arguments: argparse.Namespace) -> None:
    for flag in ("context", "max-tokens", "rounds"):
        if getattr(arguments, flag.replace("-", "_")):
            raise ValueError(f"--{flag} goes with --model, and no shapes, --rows or flags of an op")


def run(arguments: argparse.Namespace, terminal: Terminal) -> Report:
    rounds, policy = arguments.rounds or speedups.MIN_ROUNDS, current_route().policy
    if rounds < speedups.MIN_ROUNDS:
        raise ValueError(
            f"--rounds must be at least {speedups.MIN_ROUNDS}, to tell a gain from noise"
        )
    if 1 in (arguments.max_tokens, *(arguments.context or ())):
        raise ValueError("--context and --max-tokens must be at least 2")
    problems.named_format(arguments)  # a bad one is refused before the download
    chip = machine.measurable_chip()

    terminal.note(f"Loading {arguments.model}")
    config = models.config_in(models.locate(arguments.model, config_only=True))
    lengths, count, notes = _lengths(arguments, models.context_limit(config))
    sides, tokenizer = _load(arguments)
    report = patch(sides.kit)
    words = tokenizer.encode(_TEXT, add_special_tokens=False)
    start = [tokenizer.bos_token_id] * (tokenizer.bos_token_id is not None)
    text = (start + words * (lengths[-1] // len(words) + 1))[: lengths[-1]]
    if not arguments.context and (fits := _fitting_length(sides.stock, text)) < lengths[-1]:
        notes.append(f"The long prompt is {fits} tokens, to fit this machine's memory.")
        lengths = sorted({min(length, fits) for length in lengths})

    with cost_rule.eagerly():  # a first use that waited might fall inside a timing
        _rehearse(sides, lengths[-1] + count, terminal)
        with terminal.progress("running", len(lengths) * (1 + rounds)) as step:
            contexts = [_measure(sides, text[:length], count, rounds, step) for length in lengths]

    result = {
        "hardware": machine.hardware(chip),
        "machine": machine.describe(chip) | {"mlx_lm": importlib.metadata.version("mlx-lm")},
        "model": arguments.model,
        "model_type": config["model_type"],
        "weights": models.describe_weights(sides.stock),
        "weight_bytes": models.weight_bytes(sides.stock),
        "policy": policy,
        "patched": len(report.patched),
        "skipped": report.skipped,
        "max_tokens": count,
        "rounds": rounds,
        "contexts": contexts,
        "notes": notes,
        "verdict": speedups.verdict(contexts, _why_stock(contexts, policy, bool(report.patched))),
    }
    _show(result, terminal)
    # A broken model's logit error may be NaN, which JSON lacks.
    result = json.loads(json.dumps(result), parse_constant=lambda _: None)
    return result | {"ok": result["verdict"]["answer"] != "wrong"}


def _lengths(arguments: argparse.Namespace, limit: int | None) -> tuple[list[int], int, list[str]]:
    """The prompts' lengths in order, the tokens to decode, and a note if the limit cut them."""
    count = arguments.max_tokens or max(2, min(_TOKENS, (limit or 4 * _TOKENS) // 4))
    wanted = sorted(set(arguments.context or (_SHORT, _LONG)))
    if limit is None or wanted[-1] + count <= limit:
        return wanted, count, []
    if arguments.context or limit - count < 2:
        raise ValueError(
            f"the model takes {limit} tokens in all, which is too few for a prompt of "
            f"{wanted[-1]} and {count} more: lower --context or --max-tokens"
        )
    note = f"The model takes {limit} tokens in all, which limits the long prompt."
    return sorted({min(length, limit - count) for length in wanted}), count, [note]


def _load(arguments: argparse.Namespace) -> tuple[Sides, Any]:
    stock, tokenizer = models.load(arguments.model, lazy=True)
    sides = Sides(models.load_weights(models.locate(arguments.model)), stock)
    for model in sides:
        problems.convert(model, arguments)
    size, room = models.weight_bytes(stock), machine.usable_memory()
    if room and size > room:
        raise ValueError(
            f"the weights take {size / 1e9:.1f} GB, and this GPU can hold {room / 1e9:.1f} GB: "
            "choose a smaller model, or quantize a dense one with --bits 4"
        )
    # One at a time, so that quantizing never holds the whole dense model.
    for weight in dict(tree_flatten(stock.parameters())).values():
        mx.eval(weight)
    sides.kit.update(stock.parameters())
    return sides, tokenizer


def _fitting_length(stock: nn.Module, text: list[int]) -> int:
    """Halves the text until it fits, taking the memory beyond the weights to grow with it."""
    length, room = len(text), machine.usable_memory()
    if room is None or length <= _SHORT:
        return length
    probe, weights = text[:_PROBE], models.weight_bytes(stock)
    each = (generation.timed(stock, probe, 2).peak_bytes - weights) / len(probe)
    while length > _SHORT and weights + _FIRST_USE_BYTES + each * length > room:
        length = max(_SHORT, length // 2)
    return length


def _rehearse(sides: Sides, longest: int, terminal: Terminal) -> None:
    sizes = generation.chat_sizes(longest)
    starts = range(0, len(sizes), _SIZES_IN_A_STEP)

    def announced() -> Iterator[tuple[int, int]]:
        for start in starts:
            step(f"checking and timing kernels for chats of up to {longest} tokens")
            yield from sizes[start : start + _SIZES_IN_A_STEP]

    with terminal.progress("first use", len(starts)) as step:
        generation.rehearse(sides.kit, sides.stock, announced())


def _measure(
    sides: Sides, prompt: list[int], count: int, rounds: int, step: Callable[[str], None]
) -> Report:
    step(f"{len(prompt)} tokens, warming up and comparing logits")
    generation.timed(sides.kit, prompt, count)  # any first use that is left happens here
    stock = generation.transcribed(sides.stock, prompt, count)
    kit = generation.transcribed(sides.kit, prompt, count, stock.tokens)
    error, plans = logit_error(kit.logits, stock.logits), kit.plans
    del kit, stock  # their logits would count in the peaks

    timings: dict[str, list[generation.Timing]] = {"kit": [], "stock": []}
    for number in range(rounds):
        step(f"{len(prompt)} tokens, round {number + 1}")
        # Clocks fall as a chip heats, so neither side may always go first.
        for side in sorted(timings, reverse=number % 2 == 1):
            timings[side].append(generation.timed(getattr(sides, side), prompt, count))

    report: Report = {"tokens": len(prompt)}
    for phase in speedups.PHASES:
        ours, theirs = ([getattr(x, phase) for x in timings[side]] for side in ("kit", "stock"))
        kernels = _distinct([plan for plan in plans[phase] if plan.schedule])
        report[phase] = speedups.compared(ours, theirs, bool(kernels)) | {
            "kernels": kernels,
            "on_stock": _distinct([plan for plan in plans[phase] if not plan.schedule]),
        }
    peaks = {side: max(x.peak_bytes for x in found) for side, found in timings.items()}
    return report | {"peak_bytes": peaks, "logit_error": error}


def _distinct(plans: list[Plan]) -> list[Report]:
    """Decoding poses a new problem of attention at every step. Each size class keeps its last."""
    found = {(x.op, x.problem.size_class, x.choice): x for x in plans}
    return [problems.plan_report(plan) for plan in found.values()]


def _why_stock(contexts: list[Report], policy: str, is_patched: bool) -> str | None:
    rows = [each[phase] for each in contexts for phase in speedups.PHASES]
    if any(row["kernels"] for row in rows):
        return None
    if policy == "stock":
        return 'the policy is "stock"'
    if not is_patched:
        return "the kit knows none of its modules"
    reasons = (plan["reason"] for row in rows for plan in row["on_stock"])
    return next(reasons, "no module would save more time than calling the kit costs")


def _show(report: Report, terminal: Terminal) -> None:
    heading = {
        "model": "{model}: {model_type}, {weights}".format(**report),
        "modules": f"{report['patched']} patched, {len(report['skipped'])} left alone",
        "policy": report["policy"],
    }
    terminal.fields(heading | report["machine"])
    contexts = report["contexts"]
    rows = {f"{x} at {each['tokens']}": each[x] for x in speedups.PHASES for each in contexts}

    terminal.say("\nTokens a second, as medians of {rounds} rounds".format(**report))
    terminal.table(
        ("", "stock", "patched", "speed-up", "95% interval", "finding"),
        (
            (
                name,
                *(f"{row[f'{side}_tokens_per_second']:.1f}" for side in ("stock", "kit")),
                f"{row['speedup']:.2f}",
                "{:.2f} to {:.2f}".format(*row["interval"]),
                row["finding"],
            )
            for name, row in rows.items()
        ),
        numeric=True,
    )
    colours = {"faster": "green", "slower": "red"}
    terminal.say()
    terminal.speedups(
        [(name, x["speedup"], colours.get(x["finding"], "default")) for name, x in rows.items()]
    )
    terminal.say()
    terminal.table(
        ("prompt", "peak GB, stock", "patched", "logit error", "same top token"),
        (
            (
                each["tokens"],
                *(f"{each['peak_bytes'][side] / 1e9:.2f}" for side in ("stock", "kit")),
                f"{each['logit_error']['relative']:.2%}",
                f"{each['logit_error']['same_tokens']} of {report['max_tokens']}",
            )
            for each in contexts
        ),
        numeric=True,
    )
    terminal.say("\nKit kernels that ran; the rest was stock")
    for name, row in rows.items():
        kernels = dict.fromkeys("{layer} {kernel}".format(**plan) for plan in row["kernels"])
        terminal.say(f"  {name}: {', '.join(kernels) or 'none'}")
    for note in report["notes"]:
        terminal.say(f"\n{note}")
    terminal.say(f"\nWill this model get faster here? {report['verdict']['text']}")
