"""Checks of the arguments that products and attention have in common."""

from collections.abc import Sequence
from typing import Any, Protocol

import mlx.core as mx

from mlx_steelkit.core.operands import Shape

Signature = tuple[tuple[Shape, mx.Dtype], ...]
Stream = mx.Stream | mx.Device | mx.DeviceType | None
Operands = Sequence[mx.array | float]

_FLOAT32_MAX = mx.finfo(mx.float32).max


class Call(Protocol):
    """What an op asks for, apart from its arrays. `name` is what its caller knows a role as."""

    def __hash__(self) -> int: ...
    @property
    def op(self) -> str: ...
    @property
    def roles(self) -> tuple[str, ...]: ...
    def name(self, role: str) -> str: ...


def signature_of(call: Call, arrays: Sequence[mx.array]) -> Signature:
    signature: Signature = ()
    for x in arrays:
        if not isinstance(x, mx.array):
            name = call.name(call.roles[len(signature)])
            raise TypeError(f"[{call.op}] {name} must be an mx.array, not {type(x).__name__}")
        signature += ((x.shape, x.dtype),)
    return signature


def number(op: str, name: str, value: Any) -> float:
    """Kernels get it as a float32."""
    if type(value) is not float:
        if isinstance(value, str) or not hasattr(value, "__float__"):
            raise TypeError(f"[{op}] {name} must be a number, not {type(value).__name__}")
        value = float(value)
    return value if not abs(value) > _FLOAT32_MAX else value * float("inf")


def checked_operands(op: str, operands: Operands) -> list[mx.array]:
    """For a user's function."""
    if not isinstance(operands, tuple | list):
        raise TypeError(f"[{op}] operands must be a tuple, not {type(operands).__name__}")
    found = []
    for i, x in enumerate(operands):
        if isinstance(x, int | float):
            x = mx.array(x)
        elif not isinstance(x, mx.array):
            raise TypeError(
                f"[{op}] operands[{i}] must be an mx.array or a number, not {type(x).__name__}"
            )
        found.append(x.astype(mx.float32) if x.dtype == mx.float64 else x)
    return found


def broadcast(*shapes: Shape) -> Shape | None:
    try:
        return tuple(mx.broadcast_shapes(*shapes))
    except ValueError:
        return None
