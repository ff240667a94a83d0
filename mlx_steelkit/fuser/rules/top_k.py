"""A router's top-k becomes one call, with a softmax before it and the scaling of its weights."""

from typing import Any

import mlx.core as mx

from mlx_steelkit.core.operands import power_of_two_from
from mlx_steelkit.families.rowwise.problem import MAX_TOKENS
from mlx_steelkit.families.rowwise.top_k import MAX_CHOSEN, MAX_EXPERTS, TopK
from mlx_steelkit.fuser.graph import Node, Value, replace
from mlx_steelkit.fuser.rules.rowwise import as_tokens, leads_to, results_of
from mlx_steelkit.fuser.views import FLOATS, SUM, reduced_rows, reshape


def router(node: Node) -> None:
    """`take_along_axis(x, argpartition(x, -k)[..., -k:])`, or the same from the front of `-x`."""
    (compared,), (kth, axis), cut = node.inputs, node.arguments, node.output.only_reader
    if not cut or cut.name != "Slice" or axis != len(compared.shape) - 1:
        return
    indices, (starts, _, steps) = cut.output, cut.arguments
    experts, k = compared.shape[-1], indices.shape[-1]
    if compared.dtype not in FLOATS or not 0 < compared.size <= MAX_TOKENS * experts:
        return
    is_of_rows = indices.shape[:-1] == compared.shape[:-1] and set(steps) == {1}
    if not (is_of_rows and 0 < k <= MAX_CHOSEN and experts <= MAX_EXPERTS):
        return

    negation = compared.made_by("Negative")
    if descending := bool(negation and (starts[-1], kth) == (0, k - 1)):
        scores = negation.inputs[0]  # type: ignore[union-attr]
    elif starts[-1] == kth == experts - k:
        scores = compared
    else:
        return
    if not (taking := next(filter(lambda each: _takes(each, cut, scores), indices.readers), None)):
        return

    # DeepSeek's router chooses by scores with a bias, and takes its weights from those without.
    inputs = [scores] if taking.inputs[0] is scores else [scores, taking.inputs[0]]
    softmax = scores.made_by("Softmax") if len(inputs) == 1 else None
    is_private = len(scores.readers) == 2 and (compared is scores or compared.only_reader)
    if softmax_first := bool(softmax and is_private and _is_precise(softmax)):
        inputs = softmax.inputs  # type: ignore[union-attr]
    (kind, weights), capacity = _scaled(taking.output), max(32, power_of_two_from(experts))
    form = TopK(capacity, k, softmax_first, descending, kind, len(inputs) == 2)
    results = results_of(form, [reshape(x, (*as_tokens(x.shape[:-1]), experts)) for x in inputs])
    for old, new in zip((indices, weights), results, strict=True):
        replace(old, reshape(new, old.shape))


def _takes(node: Node, cut: Node, scores: Value) -> bool:
    """Whether it looks the chosen experts up, in the scores or in values like them."""
    if node.name != "GatherAxis" or node.arguments[0] != len(scores.shape) - 1:
        return False
    values = node.inputs[0]
    is_like = (values.shape, values.dtype) == (scores.shape, scores.dtype)
    return values is scores or (is_like and not leads_to(cut, values.maker))


def _is_precise(softmax: Node) -> bool:
    """Sums in 16 bits would make other ties, and so choose other experts."""
    return softmax.arguments[0] or softmax.output.dtype == mx.float32


def _scaled(chosen: Value) -> tuple[Any, Value]:
    """What is done to the chosen scores, if nothing else reads them, and its result."""
    if (reader := chosen.only_reader) and reader.name == "Softmax":
        return "Softmax", reader.output
    for reader in chosen.readers if len(chosen.readers) == 2 else ():
        is_divided = reader.name == "Divide" and reader.inputs[0] is chosen
        if is_divided and reduced_rows(reader.inputs[1], SUM) is chosen:
            return "Normalized", reader.output
    return "AsTheyAre", chosen
