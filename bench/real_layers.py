"""A real model's linear layers, on the activations of a real prompt: kit against stock.

python -m bench.real_layers                  capture and compare on this machine
python -m bench.real_layers --save FILE      only capture, for a GPU machine with no network
python -m bench.real_layers --load FILE      only compare
"""

import argparse
import sys
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

import mlx_steelkit as sk
from mlx_steelkit.core.chips import local_chip

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = (0, 11, 29)
PROMPT = (
    "A matrix product is split into tiles so that each value fetched from memory is used many "
    "times before it is thrown away. "
) * 6 + "Explain why that matters more on a GPU than the number of multiplications does."


def capture() -> dict[str, mx.array]:
    from mlx_lm import load

    model, tokenizer, *_ = load(MODEL)
    arrays: dict[str, mx.array] = {}
    names: dict[int, str] = {}

    class Recording(nn.Linear):
        def __call__(self, x: mx.array) -> mx.array:
            arrays.update({f"{names[id(self)]}.x": x[0], f"{names[id(self)]}.w": self.weight})
            return super().__call__(x)

    for layer in LAYERS:
        for path, module in model.layers[layer].named_modules():
            if type(module) is nn.Linear:
                names[id(module)], module.__class__ = f"{layer}.{path}", Recording
    model(mx.array([tokenizer.encode(PROMPT)]))
    return arrays


def compare(arrays: dict[str, mx.array]) -> bool:
    def f64(x: mx.array) -> np.ndarray:
        return np.array(x.astype(mx.float32)).astype(np.float64)

    print("| Layer | Rows | Kernel | Error / bound | Bits equal to stock |\n" + "|---" * 5 + "|")
    agree = True
    for name in sorted(key.removesuffix(".w") for key in arrays if key.endswith(".w")):
        w = arrays[f"{name}.w"]
        for x in (arrays[f"{name}.x"], arrays[f"{name}.x"][:16], arrays[f"{name}.x"][-1:]):
            with sk.policy("kit") if local_chip() else sk.simulate():
                (plan,) = sk.explain(sk.linear, x, w)
                kit = f64(sk.linear(x, w))
            stock, exact = f64(x @ w.T), f64(x) @ f64(w).T
            # One rounding to bfloat16, and K additions in float32.
            bound = 2.0**-8 * abs(exact) + x.shape[1] * 2.0**-23 * (abs(f64(x)) @ abs(f64(w)).T)
            worst = (abs(kit - exact) / bound).max()
            agree &= worst <= 1 and (abs(kit - stock) <= 2 * bound).all()
            how = f"{plan.layer} {plan.kernel} {plan.tile}"
            print(f"| {name} | {len(x)} | {how} | {worst:.2f} | {(kit == stock).mean():.2%} |")
    print("kit and stock agree" if agree else "MISMATCH")
    return bool(agree)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    files = parser.add_mutually_exclusive_group()
    files.add_argument("--save", metavar="FILE")
    files.add_argument("--load", metavar="FILE")
    arguments = parser.parse_args()
    if arguments.save:
        with open(arguments.save, "wb") as file:  # MLX would add a suffix to a name
            mx.save_safetensors(file, capture())
        return 0
    arrays: Any = mx.load(arguments.load, format="safetensors") if arguments.load else capture()
    if not any(key.endswith(".w") for key in arrays):
        parser.error(f"{arguments.load} was not written by --save")
    return 0 if compare(arrays) else 1


if __name__ == "__main__":
    sys.exit(main())
