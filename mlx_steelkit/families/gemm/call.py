"""What an op asks for, apart from its arrays."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx

from mlx_steelkit.core.quantized import Format
from mlx_steelkit.tracer.program import Program


def _side_names(side: str, weight: str, prefix: str, lora: str) -> dict[str, str]:
    parts = {"scales": "scales", "biases": "biases", "global": "global_scale"}
    names = {f"{side}_{part}": prefix + name for part, name in parts.items()}
    return names | {side: weight, f"{side}_left": f"{lora}[0]", f"{side}_right": f"{lora}[1]"}


_NAMES = {"lhs": "lhs_indices", "rhs": "rhs_indices"}
_COMMON_NAMES = {"a": "x", "rhs": "indices", "norm": "norm[0]"}
_QUANTIZED_NAMES = _NAMES | {"a": "x"} | _side_names("b", "w", "", "")
# How the ops that take weights name their arguments.
_LAYER_NAMES = {
    "linear": _COMMON_NAMES | {"c": "bias"} | _side_names("b", "w", "w.", "lora"),
    "linear_cross_entropy": {"a": "x", "c": "bias"} | _side_names("b", "w", "w.", ""),
    "gated_linear": _COMMON_NAMES
    | {"c": "gate_bias"}
    | _side_names("b", "w_gate", "w_gate.", "gate_lora")
    | _side_names("up", "w_up", "w_up.", "up_lora"),
    "quantized_matmul": _QUANTIZED_NAMES,
    "gather_qmm": _QUANTIZED_NAMES,
}


class Call(NamedTuple):
    """`roles` name the arrays as `Gemm.operands` does, in its order, up to a program's."""

    op: str
    roles: tuple[str, ...] = ("a", "b")
    weight: bool = False  # B is stored (n, k)
    alpha: float = 1.0
    beta: float = 1.0
    block: int = 64  # of the masks
    sorted: bool = False
    out_dtype: mx.Dtype | None = None
    wide: bool = False  # the result's cotangent may hold values that float16 cannot
    unrounded: bool = False  # the program gets float32 sums on the stock route too
    program: Program | None = None
    format: Format | None = None
    function: Callable[..., mx.array] | None = None  # one known to be pure, in a program's place
    obstacle: str | None = None  # why its function has no program
    eps: float | None = None  # of a norm before the product

    def outranges(self, dtype: str) -> bool:
        """Whether a cotangent may be too large or too small for a product in `dtype`."""
        return self.wide and dtype == "float16"

    def name(self, role: str) -> str:
        """What the op's caller knows an array as."""
        return _LAYER_NAMES.get(self.op, _NAMES).get(role, role)


@functools.lru_cache(maxsize=256)
def weighted(
    op: str, roles: tuple[str, ...], weight: bool, is_sorted: bool, format: Format | None
) -> Call:
    """Looking one up takes less of a call's time than making it."""
    return Call(op, roles, weight, sorted=is_sorted, format=format)


def given(**arrays: mx.array | None) -> tuple[tuple[str, ...], list[mx.array]]:
    """The roles and the arrays of those that are not None."""
    found = {role: x for role, x in arrays.items() if x is not None}
    return tuple(found), list(found.values())
