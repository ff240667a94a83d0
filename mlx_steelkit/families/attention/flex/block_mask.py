"""Block masks: a mask function, and which blocks of scores it leaves empty, partial or full."""

import operator
from collections.abc import Callable
from typing import Any, cast

import mlx.core as mx

from mlx_steelkit.core.arguments import Operands, checked_operands
from mlx_steelkit.core.operands import ceil_div
from mlx_steelkit.families.attention.flex import functions, lists
from mlx_steelkit.families.attention.flex.functions import Bound, MaskTrace, Mod, Places
from mlx_steelkit.families.attention.problem import MAX_LENGTH, Attention, Blocks

_OP = "create_block_mask"
_BLOCK_SIZES = tuple(2**power for power in range(3, 13))
# Places that are tested at once, unless one row of blocks has more.
_CHUNK = 2**21
_PICTURE_CELLS = 32
_SHADES = ".+#"  # by kind


class BlockMask:
    """What `create_block_mask` returns. It never changes."""

    def __init__(
        self, test: Bound, kinds: mx.array, lengths: tuple[int, int], size: int, offset: int | None
    ) -> None:
        self._test, self._kinds, self._lengths, self._offset = test, kinds, lengths, offset
        self._blocks = Blocks(kinds.shape[0], kinds.shape[1], size)
        lists.keep_with(kinds)
        _ = test.arrays  # now, and not inside some later call's transform

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """(B, H, Q_LEN, KV_LEN), with 1 for an axis that broadcasts."""
        return (self._blocks.batch, self._blocks.heads, *self._lengths)

    @property
    def block_size(self) -> int:
        return self._blocks.size

    @property
    def kinds(self) -> mx.array:
        """(B, H, rows, columns) of uint8: 0 for an empty block, 1 for partial and 2 for full."""
        return mx.array(self._kinds)

    @property
    def density(self) -> float:
        """The share of the blocks that attention visits."""
        return cast(int, (self._kinds != lists.EMPTY).sum().item()) / max(self._kinds.size, 1)

    def picture(self, b: int = 0, h: int = 0) -> str:
        """`#` is full, `+` partial and `.` empty. In a large mask, each is several blocks."""
        kinds = self._kinds[b % max(self.shape[0], 1), h % self.shape[1]]
        for axis in (0, 1):
            kinds = lists.merged(kinds, axis, max(1, ceil_div(kinds.shape[axis], _PICTURE_CELLS)))
        rows = cast(list[list[int]], kinds.tolist())
        return "\n".join(" ".join(_SHADES[kind] for kind in row) for row in rows)

    def _serving(self, call: Attention, q_offset: Any) -> tuple[Bound, Blocks, mx.array]:
        """Raises ValueError unless the mask was made for such a call."""
        batch, heads, *lengths = self.shape
        scores = (call.batch, call.heads, call.queries, call.keys)
        if (
            (*lengths,) != scores[2:]
            or batch not in (1, call.batch)
            or heads not in (1, call.heads)
        ):
            raise ValueError(
                f"[{call.op}] block_mask has shape {self.shape}, and the scores have {scores}"
            )
        if isinstance(q_offset, int) and self._offset not in (None, q_offset):
            raise ValueError(
                f"[{call.op}] block_mask was made with q_offset={self._offset}, not {q_offset}"
            )
        return self._test, self._blocks, self._kinds

    def __repr__(self) -> str:
        return f"BlockMask(shape={self.shape}, block_size={self.block_size})"

    def __str__(self) -> str:
        return f"{self!r}, density {self.density:.1%}\n{self.picture()}"


def create_block_mask(
    mask_mod: Mod,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    *,
    operands: Operands = (),
    q_offset: int | mx.array | None = None,
    block_size: int | None = None,
) -> BlockMask:
    """Finds the blocks that `flex_attention` can skip, and those that need no masking.

    `mask_mod(b, h, q_idx, kv_idx, *operands)` is true where a query sees a key. `q_idx` is the
    query's row plus `q_offset`, by default KV_LEN - Q_LEN. With `B` or `H` of None, the mask at
    `b` or `h` of 0 serves them all. Later changes to what the function reads do not reach the mask.
    """
    queries, keys = _extent("Q_LEN", Q_LEN, 0), _extent("KV_LEN", KV_LEN, 0)
    batch = None if B is None else _extent("B", B, 1)
    heads = 1 if H is None else _extent("H", H, 1)
    size = 128 if block_size is None else _extent("block_size", block_size, 1)
    if size not in _BLOCK_SIZES:
        raise ValueError(f"[{_OP}] block_size must be a power of two from 8 to 4096, not {size}")
    q_offset = keys - queries if q_offset is None else q_offset
    offset = functions.checked_offset(_OP, q_offset, batch)
    batch = batch or offset.size

    given = checked_operands(_OP, operands)
    bound = functions.bind(_OP, MaskTrace, mask_mod, given, offset)
    traced = cast(MaskTrace, bound.traced).at_zero(batch == 1, heads == 1)
    # New objects, which no assignment to the caller's reaches.
    test = Bound(traced, offset, [mx.stop_gradient(x) for x in bound.arguments])
    kinds = sort_blocks(test.evaluate, Blocks(batch, heads, size), queries, keys)
    known = q_offset if isinstance(q_offset, int) else None
    return BlockMask(test, kinds, (queries, keys), size, known)


def _extent(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"[{_OP}] {name} must be an int, not {type(value).__name__}")
    if not least <= operator.index(value) <= MAX_LENGTH:
        raise ValueError(f"[{_OP}] {name} must be from {least} to 2^29, not {value}")
    return operator.index(value)


def sort_blocks(
    sees: Callable[[Places], mx.array], blocks: Blocks, queries: int, keys: int
) -> mx.array:
    """The blocks' kinds, in chunks of rows. Each waits for the last, and reuses its memory."""
    batch, heads, size = blocks
    rows, columns = ceil_div(queries, size), ceil_div(keys, size)
    if not rows or not columns:
        return mx.zeros((batch, heads, rows, columns), mx.uint8)
    # A ragged block repeats its last row and column.
    everywhere = Places(
        mx.arange(batch),
        mx.arange(heads),
        mx.minimum(mx.arange(rows * size), queries - 1),
        mx.minimum(mx.arange(columns * size), keys - 1),
    )
    # A function that ignores b or h is tested once for them all.
    probe = sees(everywhere._replace(rows=everywhere.rows[:1], keys=everywhere.keys[:1]))
    matrices = mx.broadcast_shapes(probe.shape, (1,) * 4)[:2]
    step = max(1, _CHUNK // (probe.size * size * columns * size))

    chunks: list[mx.array] = []
    for first in range(0, rows, step):
        count = min(step, rows - first)
        own = everywhere.rows[first * size : (first + count) * size]
        axes = [*everywhere._replace(rows=own)]
        seen = sees(Places(*(mx.depends(axes, chunks[-1:]) if chunks else axes)))
        seen = mx.broadcast_to(seen, (*matrices, count * size, columns * size))
        seen = seen.reshape(*matrices, count, size, columns * size)
        some, every = (
            reduce(reduce(seen, 3).reshape(*matrices, count, columns, size), 4)
            for reduce in (mx.any, mx.all)
        )
        chunks.append(some.astype(mx.uint8) + every)
    return mx.broadcast_to(mx.concatenate(chunks, 2), (batch, heads, rows, columns))


def and_masks(*mask_mods: Mod) -> Mod:
    """A mask function that sees what all of these do. Each of them gets all the operands."""
    return _joined("and_masks", mx.logical_and, True, mask_mods)


def or_masks(*mask_mods: Mod) -> Mod:
    """A mask function that sees what any of these does. Each of them gets all the operands."""
    return _joined("or_masks", mx.logical_or, False, mask_mods)


def _joined(name: str, join: Mod, neutral: bool, mask_mods: tuple[Mod, ...]) -> Mod:
    for i, each in enumerate(mask_mods):
        if not callable(each):
            raise TypeError(f"[{name}] argument {i} must be a function, not {type(each).__name__}")

    def joined(*arguments: mx.array) -> mx.array:
        seen = mask_mods[0](*arguments) if mask_mods else mx.array(neutral)
        for each in mask_mods[1:]:
            seen = join(seen, each(*arguments))
        return seen

    return joined
