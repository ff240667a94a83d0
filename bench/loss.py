"""`linear_cross_entropy` beside MLX's fused loss on stored logits: time and peak memory.

    python -m bench.loss [--only TEXT] [--json FILE]

The head has Qwen3-4B's sizes. The LoRA step is on a whole Qwen3-0.6B, with random weights. Both
sides are compiled, as a training step is.
"""

import copy
import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx

import mlx_steelkit as sk
from bench import models
from bench.support import race
from mlx_steelkit.core.chips import local_chip
from mlx_steelkit.core.quirks.replay import compiled
from mlx_steelkit.integrations.training import loss_for
from mlx_steelkit.runtime.calls import watching
from mlx_steelkit.runtime.timing import in_turns

VOCABULARY, WIDTH, ROUNDS = 151936, 2560, 6
SPARE_BYTES = 512 * 10**6  # that the loss may take, besides a float32 copy of x
TOLERANCE = 0.05  # of the norm: stock rounds its logits to bfloat16
QWEN = {
    "model_type": "qwen3",
    "num_hidden_layers": 28,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": True,
}
HEADER = (
    "| Case | Kit, ms | Stock, ms | Speed-up | Target | Extra MB: kit | stock | At most "
    "| Distance | Misses |\n" + "|---" * 10 + "|"
)

Run = Callable[[], list[mx.array]]


class Sides(NamedTuple):
    runs: dict[str, Run]  # "kit", and "stock" where its logits fit
    distance: float
    most_bytes: Callable[[dict[str, int]], int]  # from each side's peak


@dataclass(frozen=True)
class Case:
    name: str
    target: float | None  # the least speed-up; without one, only memory is measured
    sides: Callable[[], Sides]


@dataclass
class Result:
    name: str
    target: float | None
    seconds: dict[str, float]
    extra_bytes: dict[str, int]  # beyond the inputs and the results
    most_bytes: int
    distance: float

    def misses(self) -> list[str]:
        missed = {
            "speed": bool(self.target and race.speedup(self.seconds) < self.target),
            "memory": self.extra_bytes["kit"] > self.most_bytes,
            "result": not self.distance < TOLERANCE,
        }
        return [name for name, is_missed in missed.items() if is_missed]


def head(tokens: int, bits: int | None, wanted: tuple[int, ...], compared: bool = True) -> Sides:
    """`wanted` are the gradients: 0 for x's and 1 for w's."""
    x, dense = race.random(tokens, WIDTH), race.random(VOCABULARY, WIDTH) / 8
    w: Any = dense
    if bits:
        codes, scales, biases = mx.quantize(dense, 64, bits)
        w = sk.Quantized(codes, scales, biases, 64, bits)
    targets = mx.random.randint(0, VOCABULARY, (tokens,))
    mx.eval(x, w[:3] if bits else w, targets)

    def kit(x: mx.array, w: Any) -> mx.array:
        with sk.policy("kit"):
            return sk.linear_cross_entropy(x, w, targets[: len(x)])

    def stock(x: mx.array, w: Any) -> mx.array:
        logits = (
            mx.quantized_matmul(x, w.packed, w.scales, w.biases, bits=bits) if bits else x @ w.T
        )
        return mx.fast.cross_entropy(logits, targets[: len(x)])

    def unpacked(x: mx.array, w: Any) -> mx.array:
        """It spares a row that times nothing the wait for MLX's quantized kernels."""
        values = mx.dequantize(w.packed, w.scales, w.biases, bits=bits)
        return mx.fast.cross_entropy(x @ values.T, targets[: len(x)])

    def step(loss: Callable[..., mx.array], x: mx.array) -> list[mx.array]:
        if not wanted:
            return [loss(x, w)]
        mean, found = mx.value_and_grad(lambda x, w: loss(x, w).mean(), wanted)(x, w)
        return [mean, *(found if len(wanted) > 1 else [found])]

    _require_kernels(sk.explain(step, kit, x))
    losses = {"kit": kit, "stock": stock} if compared else {"kit": kit}
    runs: dict[str, Run] = {
        name: functools.partial(compiled(functools.partial(step, loss)), x)
        for name, loss in losses.items()
    }
    reference = unpacked if bits and not compared else stock
    distance = _distance(step(kit, x[:8192]), step(reference, x[:8192]))
    return Sides(runs, distance, lambda _: SPARE_BYTES + 4 * x.size)


def lora_step(tokens: int) -> Sides:
    """Unpatched with mlx-lm's loss, against what `steelkit lm lora` runs."""
    from mlx_lm.models import qwen3
    from mlx_lm.tuner.trainer import default_loss

    mx.random.seed(0)
    stock = qwen3.Model(qwen3.ModelArgs.from_dict(QWEN | {"vocab_size": VOCABULARY}))
    stock.set_dtype(mx.bfloat16)
    mx.eval(stock.parameters())
    sk.patch(patched := copy.deepcopy(stock))
    loss, text = loss_for(patched, default_loss)
    if loss is default_loss:
        raise AssertionError(text)
    kit, usual = models.lora_step(tokens, patched, loss), models.lora_step(tokens, stock)
    runs: dict[str, Run] = {"kit": lambda: [kit.run()], "stock": lambda: [usual.run()]}
    plans: list[sk.Plan] = []
    with watching(lambda plan, _: plans.append(plan)):
        distance = _distance([kit.once()], [usual.once()])
    if local_chip():
        _require_kernels([plan for plan in plans if plan.op == "linear_cross_entropy"])
    return Sides(runs, distance, lambda x: 2 * x["stock"] // 3)


def _require_kernels(plans: list[sk.Plan]) -> None:
    kernels = {plan.kernel if plan.schedule else "stock" for plan in plans}
    if "fused_loss" not in kernels or "stock" in kernels:
        raise AssertionError(f"the loss must run on the kit's kernels, but ran on {kernels}")


def _distance(ours: list[mx.array], theirs: list[mx.array]) -> float:
    def norm(x: mx.array) -> mx.array:
        return mx.square(x.astype(mx.float32)).sum().sqrt()

    pairs = zip(ours, theirs, strict=True)
    return float(mx.stack([norm(a - b) / norm(b) for a, b in pairs]).max())


def measure(case: Case) -> Result:
    runs, distance, most_bytes = case.sides()
    for run in runs.values():
        mx.eval(run())
    peaks = {name: race.extra_bytes(run) for name, run in runs.items()}
    seconds = in_turns(runs, [()], ROUNDS, room=0) if case.target else {}
    return Result(case.name, case.target, seconds, peaks, most_bytes(peaks), distance)


def line(result: Result) -> str:
    seconds, peaks, sides = result.seconds, result.extra_bytes, ("kit", "stock")
    cells = [result.name, *(f"{1e3 * seconds[x]:.1f}" if seconds else "" for x in sides)]
    cells += [f"{race.speedup(seconds):.2f}" if seconds else "", str(result.target or "")]
    cells += [str(peaks[x] // 10**6) if x in peaks else "" for x in sides]
    cells += [str(result.most_bytes // 10**6), f"{result.distance:.3f}", ", ".join(result.misses())]
    return "| " + " | ".join(cells) + " |"


CASES = (
    Case("8192 tokens, forward", 1.1, lambda: head(8192, None, ())),
    Case("8192 tokens, gradients, dense head", 0.8, lambda: head(8192, None, (0, 1))),
    Case("8192 tokens, gradients, frozen 4-bit head", 1.5, lambda: head(8192, 4, (0,))),
    Case("81920 tokens, gradients, dense head", None, lambda: head(81920, None, (0, 1), False)),
    Case("81920 tokens, gradients, frozen 4-bit head", None, lambda: head(81920, 4, (0,), False)),
    Case("Qwen3-0.6B, a LoRA step on 8192 tokens", 1.0, lambda: lora_step(8192)),
)

if __name__ == "__main__":
    sys.exit(race.main(__doc__, CASES, sys.modules[__name__]))
