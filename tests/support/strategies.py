"""Hypothesis strategies for the operands of a product."""

from dataclasses import dataclass

import mlx.core as mx
import numpy as np
from hypothesis import strategies as st

from tests.support.harness import normal

# Each side of the tile sizes, and the empty case.
sizes = st.one_of(
    st.sampled_from([17, 33, 64, 5, 1, 16, 32, 65, 2, 4, 128, 130, 0]), st.integers(1, 150)
)
depths = st.one_of(sizes, st.sampled_from([256, 300, 1031]))


@dataclass(frozen=True)
class Operand:
    """An array, and the way that it is cut from a larger buffer which is otherwise NaN."""

    shape: tuple
    dtype: mx.Dtype
    order: tuple  # of the axes in memory
    steps: tuple  # negative for a reversed axis, 0 for a broadcast one
    offset: int
    seed: int

    @property
    def stored(self):
        """The shape before it is broadcast."""
        pairs = zip(self.shape, self.steps, strict=True)
        return tuple(n if step else min(n, 1) for n, step in pairs)

    def build(self):
        values = normal(self.stored, mx.float32, self.seed)
        if not mx.issubdtype(self.dtype, mx.floating):
            return mx.broadcast_to((3 * values).astype(self.dtype), self.shape)
        return self.holding(np.array(values))

    def holding(self, values):
        """Around unsigned integers every bit is set, which is NaN as a code or a scale."""
        if not self.shape or 0 in self.shape:
            return mx.broadcast_to(mx.array(values).astype(self.dtype), self.shape)

        window, extents = [], []
        for axis in self.order:
            step = abs(self.steps[axis]) or 1
            start = self.offset if axis == self.order[-1] else 0
            window.append(slice(start, start + values.shape[axis] * step, step))
            extents.append(start + values.shape[axis] * step)
        flips = tuple(slice(None, None, -1 if step < 0 else 1) for step in self.steps)
        filler = np.iinfo(values.dtype).max if values.dtype.kind == "u" else np.nan
        buffer = np.full(extents, filler, values.dtype)
        buffer[tuple(window)] = values.transpose(self.order)
        view = mx.array(buffer).astype(self.dtype)[tuple(window)]
        return mx.broadcast_to(view.transpose(np.argsort(self.order).tolist())[flips], self.shape)


@st.composite
def operands(draw, shape, dtype):
    axes = list(range(len(shape)))
    swapped = axes[:-2] + axes[-2:][::-1]
    order = draw(st.one_of(st.sampled_from([axes, swapped]), st.permutations(axes)))
    steps = [1] * len(shape)
    if draw(st.integers(0, 2)) == 2:
        steps = [draw(st.sampled_from([1, 2, -1, -3, 0])) for _ in shape]
    offset = draw(st.sampled_from([0, 1, 8, 2, 4, 3]))
    return Operand(shape, dtype, tuple(order), tuple(steps), offset, draw(st.integers(0, 99)))


@st.composite
def broadcastable(draw, shape):
    """A shape that broadcasts to `shape`."""
    kept = shape[draw(st.integers(0, len(shape))) :]
    return tuple(n if draw(st.integers(0, 3)) else 1 for n in kept)


@st.composite
def products(draw, dtypes, op):
    """A and B of a product, and C or None. For "linear", B is the (n, k) weight."""
    m, n, k = draw(sizes), draw(sizes), draw(depths)
    batch = tuple(draw(st.lists(st.sampled_from([2, 3, 1]), max_size=3)))
    a = (k,) if draw(st.integers(0, 7)) == 7 else (*draw(broadcastable(batch)), m, k)
    if op == "linear":
        b, result = (n, k), (n,)
    else:
        b = (k,) if draw(st.integers(0, 7)) == 7 else (*draw(broadcastable(batch)), k, n)
        result = (mx.zeros(a) @ mx.zeros(b)).shape

    dtype = draw(st.sampled_from(dtypes))
    mixers = [mx.int8, *(dtypes if mx.float32 in dtypes else ())]
    other = draw(st.sampled_from(mixers)) if draw(st.integers(0, 5)) == 5 else dtype
    c = None
    if op == "addmm":
        c = draw(operands(draw(broadcastable(result)), dtype))
    elif op == "linear" and draw(st.booleans()):
        c = draw(operands(result, dtype))
    return draw(operands(a, other)), draw(operands(b, dtype)), c
