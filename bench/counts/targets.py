"""Targets for what MLX has no one kernel for. They are counted under the kit's own plans."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import mlx.core as mx

import mlx_steelkit as sk
from bench.counts import quantized
from bench.counts.measure import count_all, launches_of, on_kit
from bench.counts.wirings import mask, matrix
from mlx_steelkit import sim
from mlx_steelkit.dispatch.problem import Format

MAX_MASKED_SHARE = 0.3
MAX_WEIGHT_READS = 1.1


class Target(NamedTuple):
    name: str
    goal: str
    measure: Callable[[], tuple[str, bool]]  # what was counted, and whether that meets the goal


def fusion(chip: str, gated: bool, m: int, n: int, k: int, format: Format | None = None) -> Target:
    """A SwiGLU, or a linear layer with a bias, an activation and a residual."""

    def call() -> mx.array:
        x, w = quantized.operands(m, n, k, format) if format else (matrix(m, k), matrix(n, k))
        if gated:
            return sk.gated_linear(x, w, w)
        return sk.linear(
            x, w, matrix(n), epilogue=lambda y, r: mx.tanh(y) + r, operands=(matrix(m, n),)
        )

    def measure() -> tuple[str, bool]:
        run = sim.Run()
        result = on_kit(chip, call)(run)
        written = sum(each.counters.device_written for each in run.launches if each.counters)
        count = len(run.launches)
        text = (
            f"{count} launch{'es' * (count != 1)}, {written / result.nbytes:.2f} times the result"
        )
        return text, (count, written) == (1, result.nbytes)

    name = f"{'SwiGLU' if gated else 'epilogue'} {m}x{n}x{k} {format or 'bfloat16'} {chip}"
    return Target(name, "One launch, which writes only the result", measure)


def sparsity(chip: str, m: int, n: int, k: int, block: int) -> Target:
    def measure() -> tuple[str, bool]:
        a, b, left = matrix(m, k), matrix(k, n), mask(m // block, k // block, 0.25)
        masked = count_all(on_kit(chip, lambda: sk.block_masked_mm(a, b, block, mask_lhs=left)))
        share = masked.mma_flops / (2 * m * n * k)
        return f"{share:.1%}", 0 < share <= MAX_MASKED_SHARE

    name = f"masked {m}x{n}x{k}, 25% of blocks of {block}, {chip}"
    return Target(name, f"At most {MAX_MASKED_SHARE:.0%} of the dense MMA work", measure)


def weight_reads(chip: str, rows: Sequence[int], n: int, k: int, format: Format) -> Target:
    """The worst of the row counts, for each of the weight's arrays."""

    def reads(m: int) -> dict[str, float]:
        x, w = quantized.operands(m, n, k, format)
        counters = launches_of(on_kit(chip, lambda: sk.linear(x, w)))[0].counters
        assert counters is not None
        roles = {"codes": "b", "scales": "b_scales", "biases": "b_biases"}
        return {
            name: counters.buffers[role][0] / array.nbytes
            for (name, role), array in zip(roles.items(), w[:3], strict=True)
            if array is not None
        }

    def measure() -> tuple[str, bool]:
        found = [reads(m) for m in rows]
        worst = {name: max(each[name] for each in found) for name in found[0]}
        text = ", ".join(f"{name} {times:.2f}" for name, times in worst.items())
        return text, all(1 <= times <= MAX_WEIGHT_READS for times in worst.values())

    name = f"{min(rows)} to {max(rows)} rows, {n}x{k} {format} {chip}"
    return Target(name, f"Each array read at most {MAX_WEIGHT_READS} times", measure)


_CHIPS = ("m3-max", "m5-max")
_FORMATS = (quantized.Q4, Format("affine", 3, 128), quantized.MXFP4, quantized.NVFP4)
TARGETS = [
    *(
        fusion(chip, gated, m, 1536, 576, format)
        for gated in (False, True)
        for format in (None, quantized.Q4)
        for chip, m in (("m3-max", 1), ("m3-max", 128), ("m5-max", 128))
    ),
    *(sparsity(chip, 512, 512, 1024, block) for chip in _CHIPS for block in (32, 64)),
    *(
        weight_reads(chip, range(1, 33), 256, 1024, format)
        for chip in _CHIPS
        for format in _FORMATS
    ),
]
