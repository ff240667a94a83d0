"""Every mlx-lm architecture, built small: does it keep its logits, and which fusions does it get?

    python -m bench.architectures [--only REGEX] [--bits N] [--cache KIND] [--compile] [--kernels]

A prompt and three decoding steps go through the model's own cache, before and after `sk.patch`.
The calls are planned for an M3 Max, and stock MLX stands in for each kernel, which needs no GPU.
The exit status is 1 if any architecture raises or changes its logits.
"""

import argparse
import itertools
import math
import re
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.generate import maybe_quantize_kv_cache
from mlx_lm.models.cache import make_prompt_cache

import mlx_steelkit as sk
from bench.support import small_models
from mlx_steelkit.families.gemm.problem import Gemm

CHIP = "m3-max"
STEPS = 40, 1, 1, 3  # the prompt outgrows every window, and its experts are sorted
TOLERANCE = 1e-4  # of the norm of a step's logits, in float32
CODE_TOLERANCE = 2**-8  # the least difference can change a code of a quantized cache by one
IMPURE = {"dbrx": "it reads an array's values, which no compiled function may"}
UNBATCHED = {"gemma2": "by itself it gives each head one sequence's mask, which sk.patch corrects"}
HEADER = "| Architecture | Distance | Fusions |\n|---|---|---|"


def fusions(plan: sk.Plan) -> set[str]:
    """A product that is alone is none."""
    problem: Any = getattr(plan.problem, "members", [plan.problem])[0]
    if plan.layer == "stock":
        return set()
    if not isinstance(problem, Gemm):
        return {"attention" if "attention" in plan.op else plan.op}
    found = {
        "layers on one input": plan.op == "linears",
        "gated experts" if problem.wiring else "gated MLP": plan.op == "gated_linear",
        "epilogue": plan.op != "gated_linear" and problem.program,
        "norm": problem.norm is not None,
    }
    return {name for name, is_found in found.items() if is_found}


def generated(model: Any, text: mx.array, kind: str = "own") -> list[mx.array]:
    """The logits of a prompt, and of each step after it."""
    prompt, *steps = mx.split(text, list(itertools.accumulate(STEPS[:-1])), axis=1)
    logits = [model(prompt, cache=(cache := make_prompt_cache(model)))]
    if kind == "batch":  # a shorter sequence joins it, as in mlx-lm's server
        logits.append(model(prompt[:, :5], cache=(other := make_prompt_cache(model))))
        cache = [first.merge([first, second]) for first, second in zip(cache, other, strict=True)]
        steps = [mx.concatenate([step, step // 2]) for step in steps]
    elif kind == "quantized":
        maybe_quantize_kv_cache(cache, 0, 32, 8)
    for step in steps:
        mx.eval(logits)
        logits.append(model(step, cache=cache))
    mx.eval(logits)
    return logits


def planned(run: Callable[[], list[mx.array]]) -> tuple[list[mx.array], list[sk.Plan]]:
    results: list[mx.array] = []
    with sk.policy("kit"):
        plans = sk.explain(lambda: results.extend(run()), chip=CHIP)
    return results, plans


def simulated(run: Callable[[], list[mx.array]]) -> tuple[list[mx.array], list[Any]]:
    with sk.simulate(CHIP, checked=False) as simulation:
        return run(), [launch.plan for launch in simulation.launches]


class LeftOut(Exception):
    """The plain model cannot do what was asked."""


def compare(name: str, options: argparse.Namespace) -> tuple[float, set[str], str | None]:
    """The largest distance, the fusions, and why `sk.compile` left the model as it was."""
    others = IMPURE if options.compile else UNBATCHED if options.cache == "batch" else {}
    if why := (small_models.LEFT_OUT | others).get(name):
        raise LeftOut(why)
    model = small_models.build(name)
    text = mx.random.randint(0, small_models.VOCABULARY, (1, sum(STEPS)))

    def run(function: Any) -> list[mx.array]:
        if options.compile:
            return [function(text), function(text[:, :1])]
        return generated(function, text, options.cache)

    try:
        if options.bits:
            nn.quantize(model, 32, options.bits, class_predicate=_has_whole_groups)
        mx.eval(model.state, expected := run(model))
    except Exception as error:
        if options.cache == "own" and not options.bits:
            raise
        raise LeftOut(f"it raises {type(error).__name__} by itself") from None
    fast = sk.compile(model) if options.compile else model
    if not options.compile:
        sk.patch(model)
    found, plans = (simulated if options.kernels else planned)(lambda: run(fast))
    distances = [_distance(x, y) for x, y in zip(found, expected, strict=True)]
    reason = fast.reason if options.compile else None
    return float(mx.stack(distances).max()), set().union(*map(fusions, plans)), reason


def _distance(found: mx.array, expected: mx.array) -> mx.array:
    """A model may ban a token with a logit of -inf."""
    errors = mx.where(found == expected, 0, found - expected)
    return mx.linalg.norm(errors) / mx.linalg.norm(mx.where(mx.isinf(expected), 0, expected))


def _has_whole_groups(_: str, module: nn.Module) -> bool:
    return hasattr(module, "to_quantized") and module["weight"].shape[-1] % 32 == 0


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", default="", help="architectures whose name matches")
    parser.add_argument("--bits", type=int, choices=(4, 8), help="quantize the weights")
    parser.add_argument("--cache", default="own", choices=("own", "batch", "quantized"))
    parser.add_argument("--compile", action="store_true", help="sk.compile, with no cache")
    parser.add_argument("--kernels", action="store_true", help="simulate them, which is slow")
    options = parser.parse_args(arguments)
    if not (names := [x for x in small_models.architectures() if re.search(options.only, x)]):
        parser.error(f"no architecture's name matches {options.only!r}")

    print(HEADER)
    having, is_kept = defaultdict(list), {}
    for name in names:
        try:
            distance, found, reason = compare(name, options)
        except LeftOut as why:
            print(f"| {name} | | Left out: {why} |")
            continue
        except Exception:
            distance, found, reason = math.nan, set(), "It raised an error"
            traceback.print_exc()
        is_kept[name] = distance < (CODE_TOLERANCE if options.cache == "quantized" else TOLERANCE)
        for each in found:
            having[each].append(name)
        print(f"| {name} | {distance:.0e} | {reason or ', '.join(sorted(found))} |", flush=True)

    failed = [name for name in is_kept if not is_kept[name]]
    print(f"\n{sum(is_kept.values())} of {len(is_kept)} keep their logits.")
    print(f"These do not: {', '.join(failed)}.\n" * bool(failed))
    print("| Fusion | Architectures |\n|---|---|")
    for fusion, models in sorted(having.items(), key=lambda item: -len(item[1])):
        print(f"| {fusion} | {len(models)} |")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
