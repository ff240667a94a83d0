"""Tells a speed-up from noise, and says what to do about it."""

import math
import statistics
from collections.abc import Sequence

from mlx_steelkit.cli.logits import MAX_LOGIT_ERROR
from mlx_steelkit.cli.terminal import Report

# With fewer rounds, chance alone would put all of them on one side more than one time in twenty.
MIN_ROUNDS = 6
_CHANCE = 0.05
_MARGIN = 1.03  # a smaller difference may be steady within a run, and gone in the next
PHASES = ("prefill", "decoding")


def compared(kit: Sequence[float], stock: Sequence[float], used_kit: bool) -> Report:
    """Speeds, in pairs that were measured one after the other. Only a kernel can earn a gain."""
    ratios = sorted(ours / theirs for ours, theirs in zip(kit, stock, strict=True))
    outliers = _outliers(len(ratios))
    low, speedup, high = ratios[outliers], statistics.median(ratios), ratios[-1 - outliers]
    if low > 1 and speedup >= _MARGIN and used_kit:
        finding = "faster"
    elif high < 1 and speedup <= 1 / _MARGIN:
        finding = "slower"
    else:
        finding = "no clear change"
    return {
        "kit_tokens_per_second": statistics.median(kit),
        "stock_tokens_per_second": statistics.median(stock),
        "speedup": speedup,
        "interval": [low, high],
        "finding": finding,
        "rounds": {"kit": list(kit), "stock": list(stock)},
    }


def _outliers(rounds: int) -> int:
    """How many ratios at each end lie outside the sign test's interval for their median."""
    count, tail = 0, 1
    while 2 * (tail := tail + math.comb(rounds, count + 1)) / 2**rounds <= _CHANCE:
        count += 1
    return count


def verdict(contexts: Sequence[Report], why_stock: str | None) -> Report:
    """`why_stock` is given if no kit kernel ran at all."""
    rows = [(phase, each["tokens"], each[phase]) for phase in PHASES for each in contexts]
    gains, losses = (
        ", ".join(
            f"{phase} at {tokens} tokens ({row['speedup']:.2f}x)"
            for phase, tokens, row in rows
            if row["finding"] == finding
        )
        for finding in ("faster", "slower")
    )
    use = "call sk.patch(model), or run it with `steelkit lm`"
    if not all(each["logit_error"]["relative"] <= MAX_LOGIT_ERROR for each in contexts):
        answer = "wrong"
        text = (
            "Do not patch this model: its logits differ from stock's by more than rounding would "
            "explain. Please report this, with the output of `steelkit doctor`."
        )
    elif why_stock:
        answer = "no"
        text = f"No. No kit kernel ran, because {why_stock}. Leave this model unpatched."
    elif gains and losses:
        answer = "partly"
        text = (
            f"Partly. It is faster in {gains}, but slower in {losses}. If the gain is where your "
            f"time goes, {use}."
        )
    elif gains:
        answer = "yes"
        text = f"Yes. It is faster in {gains}, and clearly slower nowhere. To get that, {use}."
    elif losses:
        answer, text = "no", f"No. It is slower in {losses}. Leave this model unpatched."
    elif any(row["speedup"] >= _MARGIN and row["kernels"] for *_, row in rows):
        answer = "unclear"
        text = (
            "Unclear. The rounds disagree too much to show a gain. Close other programs, and try "
            f"again with more --rounds, such as {2 * len(rows[0][2]['rounds']['kit'])}."
        )
    else:
        answer, text = "no", "No. Nothing gets clearly faster, so leave this model unpatched."
    return {"answer": answer, "text": text}
