"""What first use costs a patched 4-bit Llama-3-8B under `auto`.

    python -m bench.first_use [--chip NAME ...]    # counted for Apple's chips, on any machine
    python -m bench.first_use --prompts            # timed on this machine's GPU

The count follows a ten-turn chat through mlx-lm's own model and cache. Routing, the checks' cases
and the timing loop are the real ones. Only the kernels are left out: each call of one is recorded,
and every timing goes its full length. Memory is counted from the sizes of the arrays.
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import mlx.core as mx
import mlx.nn as nn

import mlx_steelkit as sk
from bench import models
from mlx_steelkit.core import chips
from mlx_steelkit.runtime import cubins, launchers, routing, timing, verdicts
from mlx_steelkit.runtime.plan import footprint
from mlx_steelkit.runtime.registry import family_of
from mlx_steelkit.runtime.warm import forget_plans

# Plans differ only by a chip's size, and by whether it has neural accelerators.
CHIPS = ("m1", "m2-pro", "m3-max", "m3-ultra", "m5", "m5-pro", "m5-max")
CHAT = (7, 23, 60, 130, 310, 2048, 41, 520, 900, 1500)  # each prompt's tokens
ANSWER = 200
MOST_FLOPS, MOST_BYTES = 4e12, 512 * 2**20
MOST_ON_M3_MAX = {"kernels": 16, "timings": 20}

PROMPTS, PROMPTED_LAYERS = (23, 90, 210, 600, 1300, 2900), 8
MOST_SECONDS = {"cold": 20, "later": 3}


@dataclass
class Spent:
    flops: int = 0
    memory: int = 0  # the most that one timing held
    timings: int = 0
    sources: set[tuple[str, str]] = field(default_factory=set)

    @property
    def kernels(self) -> int:
        return len(self.sources)

    def misses(self, chip: str) -> list[str]:
        limits = {"flops": MOST_FLOPS, "memory": MOST_BYTES}
        limits |= MOST_ON_M3_MAX if chip == "m3-max" else {}
        return [name for name, most in limits.items() if getattr(self, name) > most]


def llama(layers: int) -> Any:
    """With lazy weights."""
    from mlx_lm.models import llama

    config = models.CONFIGS["Llama-3-8B"] | {"num_hidden_layers": layers}
    model = llama.Model(llama.ModelArgs.from_dict(config))
    model.set_dtype(mx.bfloat16)
    nn.quantize(model)
    return model.eval()


@contextlib.contextmanager
def counting(chip: str) -> Iterator[Spent]:
    """Pretends that chip, with no verdicts, and with a kit that wins every timing."""
    spent, race, in_turns = Spent(), routing._race, timing.in_turns
    held: dict[str, int] = {}

    def check(plan: sk.Plan, run: None) -> None:
        spent.sources.update((each.header, each.body) for each in plan.kernels)
        # The reference does as much again.
        spent.flops += sum(
            2 * x.plan.problem.flops for x in family_of(plan.problem).cases(plan, run)
        )

    def contestant(plan: sk.Plan) -> Any:
        def call(*_: mx.array) -> mx.array:
            spent.flops += plan.problem.flops
            return mx.zeros(0)

        return call

    def no_kernel(output_shapes: Any, output_dtypes: Any, **_: Any) -> list[mx.array]:
        return list(map(mx.zeros, output_shapes, output_dtypes))

    def counted_race(plan: sk.Plan) -> verdicts.Verdict:
        family, spent.timings = family_of(plan.problem), spent.timings + 1
        make = family.trial

        def trial(*given: Any) -> Any:
            found = make(*given)
            problem = found.plans[-1].problem
            spent.sources.update((x.header, x.body) for each in found.plans for x in each.kernels)
            results = sum(each.nbytes for each in problem.results().values())
            held.update(operands=footprint(problem), call=results + found.scratch)
            return found

        with mock.patch.object(family, "trial", trial):
            return race(plan)

    def full_length(functions: Any, arguments: Any, calls: int, **_: Any) -> dict[str, float]:
        spent.memory = max(spent.memory, held["operands"] + calls * held["call"])
        in_turns(functions, arguments, calls=calls)
        return {"kit_us": 1e-4, "stock_us": 1.0}

    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        for forget in (forget_plans, verdicts.forget_all, chips.local_chip.cache_clear):
            forget()
            stack.callback(forget)
        for patch in (
            mx.stream(mx.cpu),
            sk.policy("auto"),
            mock.patch.dict(os.environ, STEELKIT_CACHE_DIR=folder),
            mock.patch.object(mx, "gpu", mx.cpu),
            mock.patch.object(chips, "chip_from_device", lambda *_: chips.parse_chip(chip)),
            mock.patch.multiple(routing, check=check, executor=contestant, _race=counted_race),
            mock.patch.object(timing, "in_turns", full_length),
            mock.patch.object(launchers, "launcher", lambda *_: no_kernel),
        ):
            stack.enter_context(patch)
        yield spent


def chat(chip: str, layers: int = 32) -> Spent:
    """As `generate_step` goes: the prompt but for its last token, and then one token at a time."""
    from mlx_lm.models.cache import make_prompt_cache

    model = llama(layers)
    sk.patch(model)
    cache = make_prompt_cache(model)

    def feed(count: int) -> None:
        model(mx.zeros((1, count), mx.int32), cache=cache)
        for each in cache:  # nothing is evaluated, so the graph would only grow
            each.keys, each.values = (mx.zeros(x.shape, x.dtype) for x in (each.keys, each.values))

    with counting(chip) as spent:
        for tokens in CHAT:
            feed(tokens - 1)
            for _ in range(ANSWER // 8):  # one step in eight meets every size
                feed(1)
                for each in cache:
                    each.update_and_fetch(*[mx.zeros((1, 8, 7, 128), mx.bfloat16)] * 2)
    return spent


def count(names: list[str]) -> bool:
    print("| Chip | TFLOP | Kernels | Timings | Most memory, MiB | Misses |\n" + "|---" * 6 + "|")
    is_met = True
    for name in names:
        spent = chat(name)
        cells = (
            f"{spent.flops / 1e12:.2f} | {spent.kernels} | {spent.timings} | {spent.memory >> 20}"
        )
        print(f"| {name} | {cells} | {', '.join(spent.misses(name))} |", flush=True)
        is_met &= not spent.misses(name)
    return is_met


def first_tokens(patched: bool) -> dict[str, float]:
    """The seconds to each prompt's first token, and how many kit kernels the last one runs."""
    from mlx_lm.generate import generate_step

    model = llama(PROMPTED_LAYERS)
    mx.eval(model.parameters())
    if patched:
        sk.patch(model)
    start = time.perf_counter()
    for tokens in PROMPTS:
        next(generate_step(mx.arange(tokens), model, max_tokens=1))
    seconds = time.perf_counter() - start
    plans = sk.explain(model, mx.arange(2048)[None])
    return {"seconds": seconds, "kit": sum(plan.layer != "stock" for plan in plans)}


def prompts() -> bool:
    """Each figure is a new process's. Stock runs twice, since MLX compiles its own kernels too."""
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        # MLX's own compiled kernels are kept, but the kit's must be compiled anew.
        code, kits = os.path.join(folder, "ptx"), shutil.ignore_patterns("custom_kernel*")
        with contextlib.suppress(FileNotFoundError):
            shutil.copytree(cubins.folder(), code, ignore=kits)
        environment = os.environ | {"STEELKIT_CACHE_DIR": folder, "STEELKIT_POLICY": "auto"}
        environment["MLX_PTX_CACHE_DIR"] = code
        for name in ("stock, cold", "stock", "cold", "later"):
            side = "stock" if name.startswith("stock") else "kit"
            command = [sys.executable, "-m", "bench.first_use", "--child", side]
            found[name] = json.loads(subprocess.check_output(command, env=environment))
    print(f"{mx.device_info().get('device_name')}: stock takes {found['stock']['seconds']:.1f} s")
    is_met = True
    for name, most in MOST_SECONDS.items():
        extra, plans = found[name]["seconds"] - found["stock"]["seconds"], found[name]["kit"]
        print(f"{name}: {extra:.1f} s more (at most {most}), with {plans} calls on the kit")
        is_met &= extra <= most and plans > 0
    return is_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chip", nargs="+", default=list(CHIPS), metavar="NAME")
    parser.add_argument("--prompts", action="store_true")
    parser.add_argument("--child", choices=("stock", "kit"), help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        print(json.dumps(first_tokens(arguments.child == "kit")))
        return 0
    if arguments.prompts and chips.local_chip() is None:
        parser.error("--prompts needs an Apple or Hopper GPU")
    return not (prompts() if arguments.prompts else count(arguments.chip))


if __name__ == "__main__":
    sys.exit(main())
