"""`residual + (y * weights[..., None]).sum(-2)`, which ends a layer of experts, is one call."""

import mlx.core as mx

from mlx_steelkit.families.rowwise.problem import MAX_TOKENS
from mlx_steelkit.families.rowwise.top_k import MAX_CHOSEN
from mlx_steelkit.families.rowwise.weighted_sum import MAX_WIDTH, WeightedSum
from mlx_steelkit.fuser.graph import Node, Value, replace
from mlx_steelkit.fuser.rules.rowwise import as_tokens, results_of
from mlx_steelkit.fuser.views import (
    FLOATS,
    SUM,
    after_reshapes,
    broadcast,
    compact,
    reshape,
    unreshaped,
)


def of_experts(node: Node) -> None:
    (terms,), rank = node.inputs, len(node.output.shape)
    product = terms.made_by("Multiply")
    if not (product and terms.only_reader and list(node.arguments) == [SUM, [rank - 2]]):
        return
    *_, k, width = terms.shape
    is_small = 0 < terms.size <= MAX_TOKENS * k * width and k <= MAX_CHOSEN and width <= MAX_WIDTH
    y, weights = sorted(map(compact, product.inputs), key=lambda each: -each.shape[-1])
    if not is_small or terms.dtype not in FLOATS or y.shape != terms.shape or weights.shape[-1] > 1:
        return

    # With float32 weights, the plain code widens y, and narrows the sum again.
    end, reader = after_reshapes(node.output)
    widening = y.made_by("AsType") if y.dtype == mx.float32 else None
    if widening and reader and reader.name == "AsType":
        narrow = widening.inputs[0]
        if narrow.dtype == reader.output.dtype and narrow.dtype in FLOATS:
            y, (end, reader) = narrow, after_reshapes(reader.output)

    tokens = as_tokens(terms.shape[:-2])
    weights = reshape(broadcast(weights, (*terms.shape[:-1], 1)), (*tokens, k))
    inputs = [reshape(y, (*tokens, k, width)), weights]
    if reader and (residual := _residual(reader, end)):
        end = reader.output
        inputs.append(reshape(residual, (*tokens, width)))
    (total,) = results_of(WeightedSum(k, len(inputs) == 3), inputs)
    replace(end, reshape(total, end.shape))


def _residual(addition: Node, total: Value) -> Value | None:
    """None for a shared expert's result: that product's epilogue can do all the adding."""
    if addition.name != "Add":
        return None
    other = addition.inputs[addition.inputs[0] is total]
    return None if other.only_reader and unreshaped(other).made_by("Product") else other
