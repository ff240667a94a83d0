"""Checks of `linear_cross_entropy` that need no GPU.

    python -m bench.loss_on_cpu memory    peak memory as the logits grow, with smaller blocks
    python -m bench.loss_on_cpu model     a LoRA step's loss and gradients beside mlx-lm's

The second downloads SmolLM2-135M, and runs the loss's Metal kernels in the simulator.
"""

import argparse
import functools
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

import mlx_steelkit as sk
from bench.support.race import extra_bytes
from mlx_steelkit.families.gemm.loss import blocks
from mlx_steelkit.integrations.training import loss_for

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The river runs past the old mill and into the sea, where boats"
# Of the loss, and of the gradients' norm. In bfloat16, mlx-lm rounds its logits and its losses.
TOLERANCES = {"bfloat16": 0.02, "float32": 1e-4}


def _peak(loss: Callable[..., mx.array], wanted: tuple[int, ...], *arrays: mx.array) -> int:
    step: Any = mx.grad(loss, wanted) if wanted else lambda *arrays: [loss(*arrays)]
    return extra_bytes(lambda: list(step(*arrays)))


def memory() -> bool:
    def plain(x: mx.array, w: mx.array, targets: mx.array) -> mx.array:
        return nn.losses.cross_entropy(x @ w.T, targets, reduction="mean")

    fused, peaks = functools.partial(sk.linear_cross_entropy, reduction="mean"), []
    print(
        "| Tokens x vocabulary | MiB: forward | with gradients | plain MLX's |\n" + "|---" * 4 + "|"
    )
    for tokens, vocabulary in ((512, 8192), (2048, 8192), (512, 32768)):
        x, w = mx.random.normal((tokens, 8)), mx.random.normal((vocabulary, 8))
        mx.eval(x, w, targets := mx.random.randint(0, vocabulary, (tokens,)))
        with mock.patch.object(blocks, "SMALL", blocks.Size(256, 2**17)):
            ways = ((fused, ()), (fused, (0, 1)), (plain, (0, 1)))
            found = [_peak(loss, wanted, x, w, targets) for loss, wanted in ways]
        print(f"| {tokens} x {vocabulary} |", *(f"{each / 2**20:.1f} |" for each in found))
        peaks.append(max(found[:2]))
    return max(peaks) < 1.5 * peaks[0]


def model() -> bool:
    from mlx_lm import load
    from mlx_lm.tuner.trainer import default_loss
    from mlx_lm.tuner.utils import linear_to_lora_layers

    def widened(model: Any, *batch: mx.array) -> Any:
        """The head in float64: a CPU's float32 sums over a vocabulary drop the smallest terms."""
        table = model.model.embed_tokens
        w = table(mx.arange(len(table.weight))).astype(mx.float64)
        return default_loss(lambda tokens: model.model(tokens).astype(w.dtype) @ w.T, *batch)

    def step(loss: Callable[..., Any]) -> tuple[float, mx.array]:
        (value, _), found = nn.value_and_grad(model, loss)(model, *batch)
        return float(value), mx.concatenate(
            [x.flatten() for x in dict(tree_flatten(found)).values()]
        )

    print("| Weights | dtype | Loss: mlx-lm | kit | Gradients' distance |\n" + "|---" * 5 + "|")
    passed = True
    for bits in (None, 4):
        model, tokenizer = load(MODEL)[:2]
        if bits:
            nn.quantize(model, 64, bits)
        mx.random.seed(0)
        linear_to_lora_layers(model.freeze(), 2, {"rank": 8, "scale": 20.0, "dropout": 0.0})
        batch = mx.array([tokenizer.encode(TEXT)]), mx.array([[2, 11]])
        fused, _ = loss_for(model.train(), default_loss)
        for dtype, tolerance in TOLERANCES.items():
            usual = default_loss
            if dtype == "float32":
                model.set_dtype(mx.float32)
                usual = widened
            with sk.simulate(checked=False) as run:
                (theirs, wanted), (ours, found) = step(usual), step(fused)
            distance = float(mx.linalg.norm(found - wanted) / mx.linalg.norm(wanted))
            weights = f"{bits}-bit" if bits else "dense"
            print(
                f"| {weights} | {dtype} | {theirs:.5f} | {ours:.5f} | {distance:.1e} |", flush=True
            )
            is_close = distance < tolerance and abs(ours / theirs - 1) < tolerance
            passed &= bool(run.launches) and is_close
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("check", choices=("memory", "model"))
    mx.set_default_device(mx.Device(mx.cpu))
    mx.disable_compile()  # on a CPU, each fused kernel would take a C++ compiler's run
    sys.exit(not {"memory": memory, "model": model}[parser.parse_args().check]())
