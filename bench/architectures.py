"""Every mlx-lm architecture, built small: does it keep its logits, and which fusions does it get?

    python -m bench.architectures [--only REGEX] [--bits N] [--compile] [--kernels]

A prompt and three decoding steps go through the model's own cache, before and after `sk.patch`.
The calls are planned for an M3 Max, and stock MLX stands in for each kernel, which needs no GPU.
The exit status is 1 if any architecture raises or changes its logits.
"""

import argparse
import re
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import make_prompt_cache

import mlx_steelkit as sk
from bench.support import small_models

CHIP = "m3-max"
STEPS = 40, 1, 1, 3  # the prompt outgrows every window, and its experts are sorted
TOLERANCE = 1e-4  # of the norm of a step's logits, in float32
IMPURE = {"dbrx": "it reads an array's values, which no compiled function may"}
HEADER = "| Architecture | Distance | Fusions |\n|---|---|---|"


def fusions(plan: sk.Plan) -> set[str]:
    """A product that is alone is none."""
    if plan.layer == "stock":
        return set()
    if plan.op not in ("linear", "gated_linear", "linears", "matmul", "addmm"):
        return {"attention" if "attention" in plan.op else plan.op}
    problem: Any = getattr(plan.problem, "members", [plan.problem])[0]
    found = {
        "layers on one input": plan.op == "linears",
        "gated experts" if problem.wiring else "gated MLP": plan.op == "gated_linear",
        "epilogue": plan.op != "gated_linear" and problem.program,
        "norm": problem.norm is not None,
    }
    return {name for name, is_found in found.items() if is_found}


def generated(model: Any, text: mx.array) -> list[mx.array]:
    cache, logits, first = make_prompt_cache(model), [], 0
    for length in STEPS:
        logits.append(model(text[:, first : first + length], cache=cache))
        mx.eval(logits[-1])
        first += length
    return logits


def planned(run: Callable[[], list[mx.array]]) -> tuple[list[mx.array], list[sk.Plan]]:
    results: list[mx.array] = []
    with sk.policy("kit"):
        plans = sk.explain(lambda: results.extend(run()), chip=CHIP)
    return results, plans


def simulated(run: Callable[[], list[mx.array]]) -> tuple[list[mx.array], list[sk.Plan]]:
    with sk.simulate(CHIP, checked=False) as simulation:
        return run(), [launch.plan for launch in simulation.launches]


def compare(name: str, options: argparse.Namespace) -> tuple[float, set[str], str | None]:
    """The largest distance, the fusions, and why `sk.compile` left the model as it was."""
    model = small_models.build(name)
    if options.bits:
        nn.quantize(model, 32, options.bits, class_predicate=_has_whole_groups)
        mx.eval(model.state)
    text = mx.random.randint(0, small_models.VOCABULARY, (1, sum(STEPS)))
    route, reason = simulated if options.kernels else planned, None
    if options.compile:
        mx.eval(expected := [model(text), model(text[:, :1])])
        fast = sk.compile(model)
        found, plans = route(lambda: [fast(text), fast(text[:, :1])])
        reason = fast.reason
    else:
        expected = generated(model, text)
        sk.patch(model)
        found, plans = route(lambda: generated(model, text))
    distances = [_distance(x, y) for x, y in zip(found, expected, strict=True)]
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
    parser.add_argument("--compile", action="store_true", help="sk.compile, with no cache")
    parser.add_argument("--kernels", action="store_true", help="simulate them, which is slow")
    options = parser.parse_args(arguments)
    if not (names := [x for x in small_models.architectures() if re.search(options.only, x)]):
        parser.error(f"no architecture's name matches {options.only!r}")

    print(HEADER)
    left_out = small_models.LEFT_OUT | (IMPURE if options.compile else {})
    built = [name for name in names if name not in left_out]
    having, failed = defaultdict(list), []
    for name in names:
        if name not in built:
            print(f"| {name} | | Left out: {left_out[name]} |")
            continue
        try:
            distance, found, reason = compare(name, options)
        except Exception:
            distance, found, reason = float("nan"), set(), "it raised"
            traceback.print_exc()
        failed += [name] * (not distance < TOLERANCE)
        for each in found:
            having[each].append(name)
        print(f"| {name} | {distance:.0e} | {reason or ', '.join(sorted(found))} |", flush=True)

    print(f"\n{len(built) - len(failed)} of {len(built)} keep their logits.")
    print(*(f"FAILED: {name}\n" for name in failed), sep="")
    print("| Fusion | Architectures |\n|---|---|")
    for fusion, each in sorted(having.items(), key=lambda item: -len(item[1])):
        print(f"| {fusion} | {len(each)} |")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
