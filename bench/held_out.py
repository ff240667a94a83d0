"""Sizes from models that no tile table was tuned on, to show whether its rules carry over.

python -m bench.held_out [--only TEXT] [--json FILE]
"""

import sys
from dataclasses import replace

from bench import fusions, gemm, quantized
from bench.support import race

# Each model's hidden and intermediate sizes.
MODELS = {"Qwen2.5-7B": (3584, 18944), "Phi-3-mini": (3072, 8192), "GPT-2 XL": (1600, 6400)}
TOKENS = 1000


def _cases(hidden: int, inner: int) -> list[race.Case]:
    return [
        *(gemm.dense(m, hidden, inner, "linear", None) for m in (8, TOKENS)),
        fusions.swiglu(TOKENS, inner, hidden, None),
        *(quantized.product(m, quantized.FOUR_BITS, None, n=inner, k=hidden) for m in (1, TOKENS)),
    ]


CASES = tuple(
    replace(case, name=f"{case.name}, {model}")
    for model, sizes in MODELS.items()
    for case in _cases(*sizes)
)

if __name__ == "__main__":
    sys.exit(race.main(__doc__, CASES))
