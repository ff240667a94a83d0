"""What an op asks for, apart from its arrays."""

from typing import NamedTuple

import mlx.core as mx

from mlx_steelkit.tracer.program import Program

Stream = mx.Stream | mx.Device | mx.DeviceType | None

# How the ops that take weights name their arguments.
_LAYER_NAMES = {
    "linear": {"a": "x", "b": "w", "c": "bias", "rhs": "indices"},
    "gated_linear": {"a": "x", "b": "w_gate", "up": "w_up", "c": "gate_bias", "rhs": "indices"},
}
_NAMES = {"lhs": "lhs_indices", "rhs": "rhs_indices"}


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
    program: Program | None = None

    def name(self, role: str) -> str:
        """What the op's caller knows an array as."""
        return _LAYER_NAMES.get(self.op, _NAMES).get(role, role)


def given(**arrays: mx.array | None) -> tuple[tuple[str, ...], list[mx.array]]:
    """The roles and the arrays of those that are not None."""
    found = {role: x for role, x in arrays.items() if x is not None}
    return tuple(found), list(found.values())
