"""A Program's operations as expressions over core/math.h."""

import math
from collections.abc import Sequence

from mlx_steelkit.codegen.source import type_name
from mlx_steelkit.tracer.program import OPERATIONS, Node

# Signed overflow is undefined, so these are done unsigned.
_WRAPPING = ("Add", "Subtract", "Multiply", "Negative", "Square")


def held_as(node: Node) -> str:
    return "float" if node.is_float else type_name(node.dtype)


def expression(node: Node, args: Sequence[str], form: str | None = None) -> str:
    """Of a literal or an operation. `form` takes the place of the operation's own."""
    if node.op == "Literal":
        return _literal(node)
    if node.op in _WRAPPING and not node.is_float:
        args = [f"uint{64 if '64' in node.dtype else 32}_t({arg})" for arg in args]
    text = (form or OPERATIONS[node.op].expression).format(*args)
    if node.is_float and node.dtype != "float32":
        return f"float({type_name(node.dtype)}(float({text})))"
    return text if node.is_float and node.op != "AsType" else f"{held_as(node)}({text})"


def _literal(node: Node) -> str:
    if not node.is_float:
        is_wide = abs(node.value) >= 2**31
        return f"{held_as(node)}({node.value % 2**64}ul)" if is_wide else str(node.value)
    if math.isfinite(node.number):
        return f"{node.number:#.9g}f"
    return f"as_type<float>({node.value:#x}u)"
