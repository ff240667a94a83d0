"""Trains a small transformer twice from one seed: with the kit's attention, and with stock's.

    python -m bench.training               on a GPU
    python -m bench.training --simulate    a tiny model, on the CPU

It prints both loss curves, and fails if they part, if the model learns nothing, or if any attention
ran without a kit kernel.
"""

import argparse
import contextlib
import sys
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers

import mlx_steelkit as sk
from bench.support import race
from mlx_steelkit.runtime.context import Route, Session, current_route, routed

HEADS, KV_HEADS, LAYERS, VOCABULARY, REACH, CAP = 4, 2, 2, 32, 8, 20.0
# The routes round differently in bfloat16, and training feeds that back.
TOLERANCE = 0.02

# From q, k, v and a layer's table of biases.
Attend = Callable[[mx.array, mx.array, mx.array, mx.array], mx.array]


class Size(NamedTuple):
    batch: int
    length: int
    dim: int
    steps: int
    rate: float  # at a higher one, even two float32 runs that differ by rounding part ways


def plain(length: int) -> Attend:
    def attend(q: mx.array, k: mx.array, v: mx.array, table: mx.array) -> mx.array:
        scale = q.shape[-1] ** -0.5
        return sk.scaled_dot_product_attention(q, k, v, scale=scale, mask="causal", softcap=CAP)

    return attend


def flex(length: int) -> Attend:
    """A sliding window, a softcap and a learned bias by distance."""
    window = 5 * length // 8
    mask = sk.create_block_mask(
        lambda b, h, q, k: (q >= k) & (q - k < window), None, None, length, length
    )

    def score_mod(
        score: mx.array, b: mx.array, h: mx.array, q: mx.array, k: mx.array, table: mx.array
    ) -> mx.array:
        return CAP * mx.tanh(score / CAP) + table[h, mx.clip(q - k, 0, REACH)]

    return lambda q, k, v, table: sk.flex_attention(
        q, k, v, score_mod=score_mod, block_mask=mask, operands=(8 * table,)
    )


class Layer(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        width = HEADS * dim
        self.norms = [nn.RMSNorm(width), nn.RMSNorm(width)]
        self.qkv = nn.Linear(width, (HEADS + 2 * KV_HEADS) * dim)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))
        self.table = mx.zeros((HEADS, REACH + 1))

    def __call__(self, x: mx.array, attend: Attend) -> mx.array:
        heads = self.qkv(self.norms[0](x)).reshape(*x.shape[:2], HEADS + 2 * KV_HEADS, -1)
        q, k, v = mx.split(heads.astype(mx.bfloat16).swapaxes(1, 2), [HEADS, HEADS + KV_HEADS], 1)
        q, k = (nn.RoPE(q.shape[-1])(each) for each in (q, k))
        x = x + self.out(attend(q, k, v, self.table).swapaxes(1, 2).reshape(x.shape))
        return x + self.mlp(self.norms[1](x))


class Model(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, HEADS * dim)
        self.layers = [Layer(dim) for _ in range(LAYERS)]
        self.head = nn.Sequential(nn.RMSNorm(HEADS * dim), nn.Linear(HEADS * dim, VOCABULARY))

    def loss(self, tokens: mx.array, attend: Attend) -> mx.array:
        """The answer is the token two places back, which only attention can fetch."""
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, attend)
        return nn.losses.cross_entropy(self.head(x)[:, 2:], tokens[:, :-2], reduction="mean")


def train(size: Size, attend: Attend) -> list[float]:
    mx.random.seed(0)
    model, optimizer = Model(size.dim), optimizers.Adam(size.rate)
    step = nn.value_and_grad(model, model.loss)
    losses = []
    for tokens in mx.random.randint(0, VOCABULARY, (size.steps, size.batch, size.length)):
        loss, gradients = step(tokens, attend)
        optimizer.update(model, gradients)
        mx.eval(loss, model.parameters(), optimizer.state)
        losses.append(float(loss))
    return losses


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--attention", choices=("flex", "plain"), default="flex")
    parser.add_argument("--simulate", action="store_true")
    options = parser.parse_args()
    if not options.simulate:
        race.require_gpu(parser)
    size = Size(4, 24, 16, 50, 5e-4) if options.simulate else Size(8, 320, 64, 60, 1e-4)
    attend = {"flex": flex, "plain": plain}[options.attention](size.length)

    plans: list[sk.Plan] = []
    with sk.simulate(checked=False) if options.simulate else contextlib.nullcontext():
        session = current_route().session or Session()
        session.plans = plans
        with routed(Route("kit", session)):
            kit = train(size, attend)
    with sk.policy("stock"):
        stock = train(size, attend)

    print("step      kit    stock")
    for step in range(size.steps):
        if step % 5 == 0 or step == size.steps - 1:
            print(f"{step:4} {kit[step]:8.4f} {stock[step]:8.4f}")
    kernels = Counter(f"{plan.layer} {plan.kernel}" for plan in plans)
    print("kernels:", ", ".join(f"{count} x {name}" for name, count in kernels.items()))
    gaps = [abs(ours - theirs) / stock[0] for ours, theirs in zip(kit, stock, strict=True)]
    print(f"the widest gap is {max(gaps):.2%} of the first loss")

    launched = sum(plan.layer != "stock" for plan in plans)
    failures = {
        "the curves part": not all(gap <= TOLERANCE for gap in gaps),
        "the loss did not fall": not kit[-1] < 0.9 * kit[0],
        "a forward, dQ or dK/dV pass ran no kit kernel": launched != 3 * LAYERS * size.steps,
    }
    for failure in filter(failures.get, failures):
        print("FAILED:", failure)
    return int(any(failures.values()))


if __name__ == "__main__":
    sys.exit(main())
