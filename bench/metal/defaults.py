"""Problems that between them get every default `steel` plan, for checking registers."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

from bench.metal import sides
from bench.metal.rows import LLAMA, Q4, Row, attention
from mlx_steelkit.core.chips import Chip, parse_chip
from mlx_steelkit.core.operands import ITEM_BYTES
from mlx_steelkit.core.quantized import Format
from mlx_steelkit.families.gemm import examples
from mlx_steelkit.families.gemm.catalogue import formats_in_turn
from mlx_steelkit.families.gemm.linears.family import SeveralProducts
from mlx_steelkit.families.gemm.problem import Gemm, Masking, Norm
from mlx_steelkit.families.gemm.tables import FEW_ROWS

# One of each class that the tables tell apart, which they do from 33 rows on.
CHIPS = [parse_chip(name, "15") for name in ("m3-max", "m2", "m2-ultra")]
_ROWS, _COLUMNS = (1, 2, 4, 8, 16, 32, 128, 1024), (1, 4, 16, 32, 256, 2048, 8448)
# Whole steps of every loop, of fewer and fewer loops, and long enough to split.
_DEPTHS = (1024, 192, 96, 80, 8192)
_LAYERS = (
    *((op, None) for op in ("linear", "matmul", "gated_linear")),
    *((op, Format("affine", 4, 32)) for op in ("linear", "gated_linear", "quantized_matmul")),
    # The widest codes, and the only groups that let K be an odd multiple of 16.
    *(("linear", format) for format in (Format("affine", 8, 32), Format("nvfp4", 4, 16))),
)
_HEAD_DIMS = (128, 64, 96, 80)

# The forms of one kernel: in each dtype, with whole tiles and with edges.
Forms = list[tuple[Row, Chip]]


def products() -> list[Forms]:
    return _by_tile(itertools.chain(_products(), _wirings()))


def norms() -> list[Forms]:
    few = ((ragged, each) for ragged, each in _products() if each.weight and each.rows <= FEW_ROWS)
    return _by_tile((ragged, replace(each, norm=Norm(1e-5))) for ragged, each in few)


def linears() -> list[Forms]:
    """A norm with q, k and v, for each height of tile."""
    family = SeveralProducts()
    return [
        [
            (Row("tables", family.example("", (m, 4096, 4096), dtype, format, bias=True)), CHIPS[0])
            for dtype in ITEM_BYTES
        ]
        for m, format in itertools.product((1, 2, 4, 8, 31), (None, Q4))
    ]


def _by_tile(problems: Iterable[tuple[bool, Gemm]]) -> list[Forms]:
    """For each tile, dense and quantized, the first problems for which a planner picks it."""
    found: dict[object, dict[object, tuple[Row, Chip]]] = {}
    for ragged, problem in problems:
        for chip in CHIPS if problem.rows > 32 else CHIPS[:1]:
            plan = sides.plan_for(problem, chip)
            kernel = (
                plan.loop,
                plan.tile,
                bool(problem.format),
                problem.gated,
                problem.wiring_name,
            )
            form = (problem.dtype, ragged)
            found.setdefault(kernel, {}).setdefault(form, (Row("tables", problem), chip))
    formats = formats_in_turn()
    return [[_reformatted(*each, formats) for each in forms.values()] for forms in found.values()]


def _products() -> Iterator[tuple[bool, Gemm]]:
    for dtype, (op, format) in itertools.product(ITEM_BYTES, _LAYERS):
        along_n = op == "quantized_matmul"
        base = examples.problem(op, (1, 32, 32), dtype, format=format, transposed=not along_n)
        for k, m, n, ragged in itertools.product(_DEPTHS, _ROWS, _COLUMNS, (False, True)):
            # An edge goes on each axis that can have one. Without one on K, more loops apply.
            for cut in (3, 0) if ragged else (0,):
                rows, columns = m - (ragged and m > 2), n - (ragged and n > 2 and not along_n)
                if not format or (columns if along_n else k - cut) % format.group == 0:
                    yield ragged, replace(base, m=rows, n=columns, k=k - cut)


def _wirings() -> Iterator[tuple[bool, Gemm]]:
    """Those that have table rows of their own: a mask's small blocks, and sorted experts."""
    for dtype, (ragged, size) in itertools.product(ITEM_BYTES, ((False, 256), (True, 253))):
        masked = examples.problem("block_masked_mm", (size,) * 3, dtype)
        yield ragged, replace(masked, wiring=Masking(32, lhs="bool"))
        yield ragged, examples.problem("gather_qmm", (2, size, size, 256), dtype)


def _reformatted(row: Row, chip: Chip, formats: Iterator[Format]) -> tuple[Row, Chip]:
    """In the next format that leaves the plan as it is."""
    problem = row.problem
    assert isinstance(problem, Gemm)
    while problem.format:
        other = replace(problem, format=(format := next(formats)))
        fits = (problem.k if problem.weight else problem.n) % format.group == 0
        if fits and sides.plan_for(other, chip).schedule == sides.plan_for(problem, chip).schedule:
            return row._replace(problem=other), chip
    return row, chip


def attentions() -> list[Forms]:
    """Up to head dim 128. Lengths are run-time values, so every length gets the same kernels."""
    forward = attention(LLAMA._replace(heads=8, kv_heads=2), 131, 203)
    decoding = replace(forward, queries=1, keys=1027, causal=False)
    kinds = [
        forward,
        *(replace(decoding, heads=2 * group) for group in (1, 2, 4, 8, 16, 32)),
        replace(decoding, keys=131),
    ]
    kinds += [replace(each, key_format=Q4, value_format=Q4) for each in kinds[:5]]
    # Prefill, and decoding with the usual groups, over a dense and a quantized cache.
    ragged = [each for each in kinds if each.group in (4, 8) and each.keys != 131]
    kinds += [each.in_pages(16) for each in ragged]
    kinds += [replace(each, batch=2, ranged=True) for each in ragged]
    kinds.append(replace(forward, goal="keys"))
    return [
        [
            (Row("attention", replace(kind, dtype=dtype, dim=dim, value_dim=dim)), CHIPS[0])
            for dim, dtype in itertools.product(_HEAD_DIMS, ITEM_BYTES)
            if not kind.is_quantized or dim % Q4.group == 0
        ]
        for kind in kinds
    ]
