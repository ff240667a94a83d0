"""The masked, gather, sorted gather and segmented products' rows, in bfloat16 and layout nn."""

import functools
from collections.abc import Callable, Sequence

import mlx.core as mx
import numpy as np

import mlx_steelkit as sk
from bench.counts.measure import Row, Work, on_kit
from bench.stock_kernels import dense, wirings
from mlx_steelkit.dispatch.chips import parse_chip
from mlx_steelkit.dispatch.plan import Schedule, Tile

_MASKS = ("mask_out", "mask_lhs", "mask_rhs")


def matrix(*shape: int) -> mx.array:
    """Lazy, so that a row that is not run costs nothing."""
    return mx.random.randint(-2, 3, shape, key=mx.random.key(sum(shape))).astype(mx.bfloat16)


def mask(rows: int, cols: int, density: float) -> mx.array:
    """Exactly that share of its entries is true, at random places."""
    places = np.random.default_rng([rows, cols]).permutation(rows * cols).reshape(rows, cols)
    return mx.array(places) < density * rows * cols


def uneven(total: int, parts: int) -> np.ndarray:
    """Where each part begins, and then the total."""
    cuts = np.random.default_rng([total, parts]).integers(0, total + 1, parts - 1)
    return np.array([0, *sorted(cuts), total], np.uint32)


def picks(count: int) -> list[mx.array]:
    """Indices into three matrices, and into four."""
    random = np.random.default_rng(0)
    return [mx.array(random.integers(0, choices, count), mx.uint32) for choices in (3, 4)]


def _row(
    name: str, chip: str, tile: Sequence[int], nax: bool, stock: Work, call: Callable[[], mx.array]
) -> Row:
    schedule = Schedule("nax" if nax else "steel", "fragments" if nax else "staged", Tile(*tile))
    how = f"{'nax' if nax else 'steel'} {schedule.tile}"
    return Row(
        f"{name} {chip}", how, stock, on_kit(chip, call, schedule), on_kit(chip, call), False
    )


def masked(chip: str, m: int, n: int, k: int, block: int, all_three: bool) -> Row:
    """A quarter of the left blocks, or half of the blocks under each of the three masks."""
    a, b = matrix(m, k), matrix(k, n)
    masks = {"mask_lhs": mask(m // block, k // block, 0.5 if all_three else 0.25)}
    if all_three:
        masks["mask_rhs"] = mask(k // block, n // block, 0.5)
        masks["mask_out"] = mask(m // block, n // block, 0.5)
    return _row(
        f"masked {m}x{n}x{k}, {'three masks at 50%' if all_three else 'left mask at 25%'},",
        chip,
        wirings.masked_tile(block),
        False,
        lambda run: wirings.masked(run, a, b, block, **masks),
        functools.partial(sk.block_masked_mm, a, b, block, *map(masks.get, _MASKS)),
    )


def gather(chip: str, count: int, m: int, n: int, k: int) -> Row:
    a, b, (lhs, rhs) = matrix(3, m, k), matrix(4, k, n), picks(count)
    tile = dense.regular_tile(parse_chip(chip), m, n, k, half=True, nt=False)
    return _row(
        f"gather {count} x {m}x{n}x{k}",
        chip,
        tile,
        False,
        lambda run: wirings.gather(run, a, b, lhs, rhs, tile),
        lambda: sk.gather_mm(a, b, lhs, rhs),
    )


def sorted_gather(chip: str, experts: int, m: int, n: int, k: int) -> Row:
    a, b, nax = matrix(m, k), matrix(experts, k, n), parse_chip(chip).why_no_nax is None
    tile = wirings.sorted_tile(m // experts, nax)
    # In a ragged tile two simdgroups high, MLX's NAX kernel waits at different copies of a barrier.
    # A checked run stops there, so those experts get whole tiles.
    unit = tile[0] if nax and tile[3] > 1 else 1
    sizes = unit * np.diff(uneven(m // unit, experts))
    rhs = mx.array(np.repeat(np.arange(experts), sizes), mx.uint32)
    return _row(
        f"sorted_gather {m}x{n}x{k}, {experts} experts,",
        chip,
        tile,
        nax,
        lambda run: wirings.sorted_gather(run, a, b, rhs, tile, nax),
        lambda: sk.gather_mm(a[:, None], b, None, rhs, sorted_indices=True)[:, 0],
    )


def segmented(chip: str, count: int, m: int, n: int, k: int) -> Row:
    a, b, cuts = matrix(m, k), matrix(k, n), uneven(k, count)
    segments, nax = (
        mx.array(np.stack([cuts[:-1], cuts[1:]], -1)),
        parse_chip(chip).why_no_nax is None,
    )
    tile = dense.regular_tile(parse_chip(chip), m, n, k, half=True, nt=False)
    if nax:
        tile = (64, 64, next((bk for bk in (256, 128) if k // count >= bk), 64), 2, 2)
    return _row(
        f"segmented {m}x{n}x{k}, {count} segments,",
        chip,
        tile,
        nax,
        lambda run: wirings.segmented(run, a, b, segments, tile, nax),
        lambda: sk.segmented_mm(a, b, segments),
    )


# Tiles differ in their work, so all of them are run, and the problems are small.
ROWS = [
    masked("m3-max", 512, 512, 2048, 64, all_three=False),
    masked("m3-max", 512, 512, 1024, 32, all_three=True),
    gather("m3-max", 8, 128, 512, 512),
    gather("m2", 8, 67, 131, 576),
    sorted_gather("m3-max", 16, 512, 256, 1024),
    sorted_gather("m5-max", 16, 512, 256, 1024),
    sorted_gather("m5-max", 8, 1024, 256, 1024),
    segmented("m3-max", 8, 256, 256, 4096),
    segmented("m5-max", 8, 256, 256, 4096),
    segmented("m5-max", 32, 128, 128, 2048),
]
