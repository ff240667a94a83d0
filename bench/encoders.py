"""Other packages' encoders under `auto`, beside their plain selves, with random weights.

    pip install --no-deps -r bench/packages.txt
    python -m bench.encoders [--only TEXT] [--json FILE]

Each has its real sizes and all of its layers. `mx.compile` is timed too, since `sk.compile` gains
whatever that gains.
"""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

import mlx_steelkit as sk
from bench.support import packages, race
from mlx_steelkit.runtime.timing import in_turns
from mlx_steelkit.tracer.size import drawn

ROUNDS = 8
TOLERANCE = 0.05  # of the norm: both sides round to bfloat16 at every layer
KITS = ("sk.patch", "sk.compile")
HEADER = (
    "| Workload | Plain, ms | Speed-up: mx.compile | sk.patch | sk.compile | Target "
    "| Kit launches: sk.patch | sk.compile | Distance | Misses |\n" + "|---" * 10 + "|"
)


class Work(NamedTuple):
    model: nn.Module
    run: Callable[..., mx.array]  # of the model and the inputs
    inputs: tuple[mx.array, ...]


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[[], Work]
    target: float


@dataclass
class Result:
    name: str
    target: float
    seconds: dict[str, float]
    launches: dict[str, int]  # of kit kernels
    stores_scores: bool
    distance: float

    def speedup(self, name: str) -> float:
        return self.seconds["plain"] / self.seconds[name]

    def misses(self) -> list[str]:
        missed = {
            **{f"{name}'s speed": self.speedup(name) < self.target for name in KITS},
            "result": not self.distance < TOLERANCE,
            "no kit kernel": not all(self.launches.values()),
            "unfused attention": self.stores_scores,
        }
        return [name for name, is_missed in missed.items() if is_missed]


def whisper() -> Work:
    encoder = packages.imported(packages.WHISPER).AudioEncoder(128, 1500, 1280, 20, 32, mx.bfloat16)
    return Work(encoder, lambda model, mel: model(mel), (race.random(1, 3000, 128),))


def bert() -> Work:
    """The mask has the model's dtype. Any other would promote the whole model to float32."""
    module = packages.imported(packages.BERT)
    model = module.Model(module.ModelArgs("bert", 12, 12, 768, 3072, 512))
    mask = mx.arange(512) < mx.random.randint(256, 513, (32, 1))
    inputs = mx.random.randint(0, model.config.vocab_size, (32, 512)), mask.astype(mx.bfloat16)
    return Work(model, lambda model, x, mask: model(x, None, mask).last_hidden_state, inputs)


def flux(rounds_back: bool) -> Work:
    """mflux leaves q and k in float32 after their rotation, and so all that follows is float32.

    FLUX's own code rounds them back to 16 bits.
    """
    utils = packages.imported(f"{packages.FLUX}.common.attention_utils").AttentionUtils
    attention = packages.imported(f"{packages.FLUX}.joint_attention")

    class Rounding(utils):  # type: ignore[misc, valid-type]
        @staticmethod
        def apply_rope(xq: mx.array, xk: mx.array, freqs_cis: mx.array) -> list[mx.array]:
            return [x.astype(xq.dtype) for x in utils.apply_rope(xq, xk, freqs_cis)]

    attention.AttentionUtils = Rounding if rounds_back else utils
    block = packages.imported(f"{packages.FLUX}.joint_transformer_block").JointTransformerBlock(0)
    places = mx.random.randint(0, 64, (1, 512 + 4096, 3))
    rotations = packages.imported(f"{packages.FLUX}.embed_nd").EmbedND()(places)
    inputs = race.random(1, 4096, 3072), race.random(1, 512, 3072), race.random(1, 3072), rotations
    return Work(block, lambda block, *inputs: mx.concatenate(block(*inputs), 1), inputs)


def _contestants(case: Case) -> dict[str, Callable[[], mx.array]]:
    """They share their weights."""
    mx.random.seed(0)
    model, run, inputs = case.build()
    model.eval().set_dtype(mx.bfloat16)
    mx.eval(model.state, inputs)
    sk.patch(patched := case.build().model.eval().update(model.parameters()))
    functions: dict[str, Callable[..., mx.array]] = {
        "plain": functools.partial(run, model),
        "mx.compile": mx.compile(functools.partial(run, model)),
        "sk.patch": functools.partial(run, patched),
        "sk.compile": functools.partial(sk.compile(run), model),
    }
    return {name: functools.partial(each, *inputs) for name, each in functions.items()}


def measure(case: Case) -> Result:
    functions = _contestants(case)
    graphs = {name: drawn([functions[name]()]) for name in KITS}
    plain = functions["plain"]().astype(mx.float32)
    distances = [mx.linalg.norm(functions[name]() - plain) / mx.linalg.norm(plain) for name in KITS]
    return Result(
        case.name,
        case.target,
        in_turns(functions, [()], ROUNDS, calls=1),
        {name: graph.count("CustomKernel") for name, graph in graphs.items()},
        any("Softmax" in graph for graph in graphs.values()),
        float(mx.stack(distances).max()),
    )


def line(result: Result) -> str:
    cells: list[Any] = [result.name, f"{1e3 * result.seconds['plain']:.2f}"]
    cells += [f"{result.speedup(name):.2f}" for name in ("mx.compile", *KITS)]
    cells += [result.target, *result.launches.values(), f"{result.distance:.3f}"]
    return "| " + " | ".join([*map(str, cells), ", ".join(result.misses())]) + " |"


CASES = (
    Case("Whisper large-v3's encoder, 30 seconds", whisper, 1.5),
    Case("BERT base, 32 x 512 tokens", bert, 1.5),
    Case("A FLUX block, 4096 + 512 tokens, as in mflux", functools.partial(flux, False), 1.1),
    Case("A FLUX block, 4096 + 512 tokens, all 16-bit", functools.partial(flux, True), 1.1),
)

if __name__ == "__main__":
    sys.exit(race.main(__doc__, CASES, sys.modules[__name__]))
