"""The arrays that kernels take, described without their values."""

import math
from typing import NamedTuple

from mlx_steelkit.core.dtypes import dtype_named

Shape = tuple[int, ...]
ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}


def ceil_div(n: int, d: int) -> int:
    return -(-n // d)


def power_of_two_from(n: int) -> int:
    return 1 << (n - 1).bit_length()


class Operand(NamedTuple):
    shape: Shape
    dtype: str

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * dtype_named(self.dtype).size
