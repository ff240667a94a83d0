"""Two layers on one input, whose results meet element by element, become one gated layer."""

from collections.abc import Iterator
from typing import Any

from mlx_steelkit.core.quantized import Quantized
from mlx_steelkit.families.gemm.ops.layers import gated_linear, linear
from mlx_steelkit.fuser.graph import Node, Value
from mlx_steelkit.fuser.rules.epilogues import longest_tail
from mlx_steelkit.fuser.rules.products import Call
from mlx_steelkit.fuser.views import is_reshape, is_same, sliced, unreshaped


def meeting_products(node: Node) -> None:
    call = Call.of(node)
    if call.op is not linear:
        return
    for gate, up, sums in (*_halves(node, call), *_pairs(node, call)):
        if found := longest_tail(sums):
            keywords = {name: x for name, x in gate.keywords.items() if "indices" in name}
            for side, layer in (("gate", gate), ("up", up)):
                keywords |= {f"{side}_{name}": layer.keywords.get(name) for name in _OWN}
            gated = Call(gated_linear, (*gate.args, up.args[1]), keywords)
            return found.attach(gated, "activation", sums[0].shape)


_OWN = ("bias", "lora")
_Meeting = tuple[Call, Call, list[Value]]


def _pairs(node: Node, up: Call) -> Iterator[_Meeting]:
    for other in products_of(up.args[0]):
        if other is node or other.output.shape != node.output.shape:
            continue
        gate = Call.of(other)
        if gate.op is linear and is_same(gate.args[0], up.args[0]) and is_alike(gate, up):
            yield gate, up, [other.output, node.output]


def products_of(x: Value) -> list[Node]:
    """The products that have no epilogue yet, and whose first factor has the rows of `x`."""
    found, pending = [], [unreshaped(x)]
    while pending:
        for reader in dict.fromkeys(pending.pop().readers):
            if is_reshape(reader):
                pending.append(reader.output)
            elif reader.name == "Product" and _has_rows_of(reader.inputs[0], x):
                found.append(reader)
    return found


def _has_rows_of(other: Value, x: Value) -> bool:
    return other.shape[-1:] == x.shape[-1:] and unreshaped(other) is unreshaped(x)


def is_alike(gate: Call, up: Call) -> bool:
    is_routed_alike = gate.keywords.get("sorted_indices") == up.keywords.get("sorted_indices")
    is_routed_alike &= is_same(gate.keywords.get("indices"), up.keywords.get("indices"))
    return is_routed_alike and _form(gate.args[1]) == _form(up.args[1])


def _form(w: Any) -> list[Any]:
    parts = w if isinstance(w, Quantized) else [w]
    return [(x.shape, str(x.dtype)) if isinstance(x, Value) else x for x in parts]


def _halves(node: Node, call: Call) -> Iterator[_Meeting]:
    """One layer that holds both weights, and whose result is split or sliced in two."""
    y, names = node.output, [reader.name for reader in node.output.readers]
    parts, width = [x for reader in y.readers for x in reader.outputs], y.shape[-1] // 2
    if names not in (["Split"], ["Slice"] * 2) or len(parts) != 2:
        return
    if not all(x.readers and x.shape == (*y.shape[:-1], width) for x in parts):
        return
    columns = [slice(0, width), slice(width, None)]
    if "Slice" in names:
        bounds = [reader.arguments for reader in y.readers]
        columns = [slice(*[each[-1] for each in bound]) for bound in bounds]
        steps = [step for bound in bounds for step in bound[2]]
        # MLX would copy a quantized weight at each call to take every other row.
        if min(steps) < 1 or (max(steps) > 1 and isinstance(call.args[1], Quantized)):
            return
    yield _columns(call, columns[0]), _columns(call, columns[1]), parts


def _columns(call: Call, columns: slice) -> Call:
    def cut(x: Any, axis: int) -> Any:
        if not isinstance(x, Value):
            return x
        slices = [slice(None)] * len(x.shape)
        slices[axis] = columns
        return sliced(x, slices)

    (x, w), lora = call.args, call.keywords.get("lora")
    w = Quantized(*[cut(part, -2) for part in w]) if isinstance(w, Quantized) else cut(w, -2)
    own = {"bias": cut(call.keywords.get("bias"), -1), "lora": lora and (lora[0], cut(lora[1], -1))}
    return Call(linear, (x, w), {**call.keywords, **own})
