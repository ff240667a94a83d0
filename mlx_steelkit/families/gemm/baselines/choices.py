"""For a product of the kit's, the kernels of MLX's that could solve it, on the same operands."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import mlx.core as mx

from mlx_steelkit import sim
from mlx_steelkit.core.chips import Chip
from mlx_steelkit.core.dtypes import dtype_named
from mlx_steelkit.core.quantized import Quantized
from mlx_steelkit.core.schedule import Tile
from mlx_steelkit.families.gemm.baselines import dense, quantized, wirings
from mlx_steelkit.families.gemm.problem import Gathering, Gemm, Masking, Segmenting
from mlx_steelkit.runtime.family import Baseline

Operands = Mapping[str, mx.array]
# One product, of A by the B that has this role.
_Product = Callable[[sim.Run, Operands, str], mx.array]


def baselines(problem: Gemm, chip: Chip) -> list[Baseline]:
    """Each gives a result for each side. There are none where the wheel has no header for one."""
    has_more = problem.addend or problem.program or any(problem.low_ranks)
    note = "MLX's side is the products alone, without a bias, activation or LoRA." * bool(has_more)
    note += " MLX's side has no norm." * bool(problem.norm)
    note += " It stores the logits, and does not reduce them." * problem.reduces

    def each_side(product: _Product, run: sim.Run, arrays: Operands) -> list[mx.array]:
        return [product(run, arrays, side) for side, _ in problem.sides]

    products = _quantized(problem, chip) if problem.format else _dense(problem, chip)
    return [
        Baseline(name, problem, partial(each_side, each), note) for name, each in products.items()
    ]


def _quantized(problem: Gemm, chip: Chip) -> dict[str, _Product]:
    format, wiring, n, k = problem.format, problem.wiring, problem.n, problem.k
    assert format is not None

    def product(choice: quantized.Choice, run: sim.Run, arrays: Operands, side: str) -> mx.array:
        parts = arrays[side], arrays[f"{side}_scales"], arrays.get(f"{side}_biases")
        x, w = arrays["a"].reshape(-1, k), Quantized(*parts, format.group, format.bits, format.mode)
        if wiring:
            return quantized.gather(run, x, w, arrays["rhs"], choice)
        return quantized.matmul(run, x, w, choice)

    choices = []
    if problem.weight and problem.stacks:
        choices = quantized.choices(chip, problem.rows, n, k, format)
    elif problem.weight and isinstance(wiring, Gathering) and problem.m == 1 and not wiring.lhs:
        choices = quantized.expert_choices(chip, n, k, format, wiring.sorted)
    return {str(choice): partial(product, choice) for choice in choices}


def _dense(problem: Gemm, chip: Chip) -> dict[str, _Product]:
    wiring, n, k = problem.wiring, problem.n, problem.k
    if problem.stacks:
        layout = "nt" if problem.weight else "nn"

        def product(choice: dense.Choice, run: sim.Run, arrays: Operands, side: str) -> mx.array:
            b = arrays[side].T if problem.weight else arrays[side]
            return dense.matmul(run, arrays["a"].reshape(-1, k), b, choice, layout)

        choices = dense.choices(chip, problem.rows, n, k, dtype_named(problem.dtype), layout)
        return {str(choice): partial(product, choice) for choice in choices}
    if problem.weight:
        return {}

    nax = chip.why_no_nax is None
    tile = dense.regular_tile(chip, problem.m, n, k, problem.half, nt=False)
    if isinstance(wiring, Masking) and wiring.lhs and problem.matrices == 1 and not wiring.scales:
        name, tile = "block_masked_gemm", wirings.masked_tile(wiring.block)
    elif isinstance(wiring, Segmenting):
        name, tile = "segmented_mm", wirings.segmented_tile(problem.depth) if nax else tile
    elif problem.sorting:
        name, tile = "gather_mm_rhs", wirings.sorted_tile(problem.rows, nax)
    elif wiring is None or isinstance(wiring, Gathering):
        name = "gather_mm"
    else:
        return {}

    def wired(run: sim.Run, arrays: Operands, side: str) -> mx.array:
        a, b = arrays["a"], arrays[side]
        if isinstance(wiring, Masking):
            masks = {role: arrays[role] for role in arrays if role.startswith("mask_")}
            return wirings.masked(run, a, b, wiring.block, **masks)
        if isinstance(wiring, Segmenting):
            return wirings.segmented(run, a, b, arrays["segments"].reshape(-1, 2), tile, nax)
        a, b = a.reshape(-1, problem.m, k), b.reshape(-1, k, n)
        if problem.sorting:
            return wirings.sorted_gather(run, a[:, 0], b, arrays["rhs"], tile, nax)
        in_order = mx.arange(math.prod(problem.batch), dtype=mx.uint32)
        lhs, rhs = (arrays.get(role, in_order).reshape(-1) for role in ("lhs", "rhs"))
        return wirings.gather(run, a, b, lhs, rhs, tile)

    return {f"{name} {Tile(*tile)}": wired}
