"""Products that pick their matrix by an index, and the weighted sum of their results."""

from typing import Any

import mlx.core as mx

from mlx_steelkit.families.gemm.ops.layers import linear
from mlx_steelkit.families.gemm.ops.quantized import gather_qmm
from mlx_steelkit.families.gemm.ops.sparse import gather_mm
from mlx_steelkit.fuser.graph import Node, Value, make, replace
from mlx_steelkit.fuser.primitives import quantization
from mlx_steelkit.fuser.rules.products import (
    Call,
    install,
    is_eligible,
    packed_weight,
    part_of,
    stored_weight,
)
from mlx_steelkit.fuser.views import (
    after_reshapes,
    carried,
    compact,
    matrices,
    reshape,
    takes_rows,
    unreshaped,
)


def dense(node: Node) -> None:
    if is_eligible(node):
        x, b = node.inputs[:2]
        _install(node, stored_weight(b), Call(gather_mm, (x, b)))


def quantized(node: Node) -> None:
    if is_eligible(node):
        (x, *parts, _, _), is_transposed = node.inputs, node.arguments[3]
        general = Call(gather_qmm, (x, *parts), {"transpose": is_transposed, **quantization(node)})
        _install(node, packed_weight(node, *parts) if is_transposed else None, general)


def _install(node: Node, w: Any, general: Call) -> None:
    x, stored, *_, lhs, rhs = node.inputs
    if not _counts_matrices(lhs, x):
        return install(node, general.with_keywords(lhs_indices=lhs, rhs_indices=rhs))
    # Sorted indices are no longer so once they are broadcast.
    is_sorted = node.arguments[-1] and compact(rhs).shape == rhs.shape
    if w is None or len(stored.shape) != 3 or len(x.shape) < 3:
        return install(node, general.with_keywords(rhs_indices=rhs, sorted_indices=is_sorted))
    install(node, Call(linear, (x, w), {"indices": rhs, "sorted_indices": is_sorted}))


def _counts_matrices(indices: Value, x: Value) -> bool:
    """Whether they are what MLX makes up when it is given none."""
    indices = compact(indices)
    counting = unreshaped(indices).made_by("Arange")
    batch = (1,) * (len(indices.shape) + 2 - len(x.shape)) + x.shape[:-2]
    is_whole = counting is not None and list(counting.arguments) == [0, matrices(x), 1]
    return is_whole and indices.shape == batch


def added_bias(node: Node) -> None:
    """The kernel finds each expert's bias itself. As an operand, it would be gathered first."""
    y, call = node.output, Call.of(node)
    addition, indices = y.only_reader, call.keywords.get("indices")
    if not (indices and addition and addition.name == "Add") or "bias" in call.keywords:
        return
    rows, chosen = compact(addition.inputs[addition.inputs[0] is y]), compact(indices)
    gather, w = unreshaped(rows).made_by("Gather"), call.args[1]
    if not (gather and takes_rows(gather) and rows.shape == (*chosen.shape, 1, y.shape[-1])):
        return
    bias, picks = gather.inputs
    if bias.shape == part_of(w).shape[:2] and _uncast(picks) is _uncast(chosen):
        install(addition, call.with_keywords(bias=bias))


def _uncast(indices: Value) -> Value:
    """MLX's product takes them as uint32, which changes none that is in range."""
    indices = unreshaped(indices)
    promotion = indices.made_by("AsType")
    return _uncast(promotion.inputs[0]) if promotion and indices.dtype == mx.uint32 else indices


def weigh_before_unsorting(node: Node) -> None:
    """`y[argsort(order)] * weights` is `(y * weights[order])[argsort(order)]`.

    The multiplication can then be the epilogue of the product that made `y`.
    """
    y, inverse = node.inputs[:2]
    sorting = inverse.made_by("ArgSort")
    is_of_rows = list(node.arguments[0]) == [0] and inverse.shape == y.shape[:1]
    if not (sorting and is_of_rows and y.made_by("Product") and y.only_reader):
        return
    order = sorting.inputs[0]
    if not order.made_by("ArgSort"):  # only a permutation has an inverse
        return

    rows, reader = after_reshapes(node.output)
    if not reader or reader.name != "Multiply" or rows.size != y.size:
        return
    weights = carried(compact(reader.inputs[reader.inputs[0] is rows]), rows.shape, y.shape)
    if weights is None or not weights.size == weights.shape[0] == y.shape[0]:
        return
    weights = _taken(weights, order)
    spread = make("Broadcast", [weights], y.shape, y.dtype)
    weighted = make("Multiply", [y, spread], y.shape, y.dtype)
    replace(reader.output, reshape(_taken(weighted, inverse), rows.shape))


def _taken(x: Value, rows: Value) -> Value:
    return make("Take", [x, rows], x.shape, x.dtype, function=_take)


def _take(x: mx.array, rows: mx.array) -> mx.array:
    return x[rows]
