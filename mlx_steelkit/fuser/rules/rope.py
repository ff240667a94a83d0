"""The rotary embeddings of q and k become one call, which also takes a norm and YaRN's scale."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from mlx_steelkit.core.operands import Shape
from mlx_steelkit.families.rowwise.problem import MAX_TOKENS
from mlx_steelkit.families.rowwise.rope import MAX_HEAD_DIM, MAX_HEADS, Rope
from mlx_steelkit.fuser.graph import Node, Value, make, replace
from mlx_steelkit.fuser.primitives import UPDATES
from mlx_steelkit.fuser.rules.norms import Norm, norm_of
from mlx_steelkit.fuser.rules.rowwise import leads_to, results_of
from mlx_steelkit.fuser.views import (
    FLOATS,
    is_reshape,
    number,
    order_of,
    reshape,
    scaling,
    transpose,
    usual_factor,
)


def queries_and_keys(node: Node) -> None:
    if not (form := _form(node)):
        return
    others = [each for each in node.inputs[1].readers if each is not node and _is_like(each, node)]
    other = min(others, key=lambda each: abs(each.place - node.place), default=None)
    if other is None or leads_to(node, other) or leads_to(other, node):
        return

    pair = sorted((node, other), key=lambda each: each.place)
    heads = [each.inputs[0] for each in pair]
    (q, of_q), (k, of_k) = (_unscaled(each, form.dims) for each in heads)
    if of_q == of_k:
        form, heads = dataclasses.replace(form, mscale=of_q), [q, k]
    _replace_pair(pair, form, heads)


def _replace_pair(pair: Sequence[Node], form: Rope, heads: list[Value]) -> None:
    q, k = map(_norm_before, heads)
    if q and k and q.weight and k.weight and q.eps == k.eps:
        form, heads = dataclasses.replace(form, eps=q.eps), [q.x, k.x, q.weight, k.weight]
    offset, *freqs = pair[0].inputs[1:]
    offset = reshape(offset, ()) if offset.size == 1 else offset
    for old, new in zip(pair, results_of(form, [*heads, offset, *freqs]), strict=True):
        replace(old.output, new)


def _form(node: Node) -> Rope | None:
    """None if the kernel does not take it."""
    (x, offset, *freqs), (dims, traditional, base, scale, _) = node.inputs, node.arguments
    is_usual = abs(scale) <= 1 and (freqs[0].dtype == mx.float32 if freqs else 1 <= base < math.inf)
    if not (is_usual and _is_few_heads(x) and offset.dtype == mx.int32):
        return None
    if dims not in range(2, x.shape[3] + 1, 2):
        return None
    return Rope(x.shape[3], dims, traditional, None if freqs else base, scale)


def _is_few_heads(x: Value) -> bool:
    if len(x.shape) != 4 or x.dtype not in FLOATS or not x.size:
        return False
    batch, heads, length, width = x.shape
    fits = batch * length <= MAX_TOKENS and heads <= MAX_HEADS and width <= MAX_HEAD_DIM
    return fits and width % 2 == 0


def _is_like(other: Node, node: Node) -> bool:
    """The same rotation of the same tokens, with any number of heads."""
    if other.name != "RoPE" or other.inputs[1:] != node.inputs[1:] or _form(other) != _form(node):
        return False
    x, y = node.output, other.output
    return x.shape[::2] == y.shape[::2] and x.dtype == y.dtype


def _unscaled(heads: Value, dims: int) -> tuple[Value, float]:
    """What they were before a constant multiplied the elements that turn, and that constant."""
    node, shape, found = heads.maker, heads.shape, None
    if node and node.name == "Multiply" and dims == shape[3]:
        found = scaling(node)
    elif node and node.name == "SliceUpdate":
        kind, *cut = node.arguments
        is_turned = [*map(tuple, cut)] == [(0,) * 4, (*shape[:3], dims), (1,) * 4]
        if UPDATES[kind] == "multiply" and is_turned and (factor := usual_factor(node.inputs[1])):
            found = node.inputs[0], factor
    return found if found and heads.only_reader else (heads, 1.0)


def _norm_before(heads: Value) -> Norm | None:
    """With its input in the shape of `heads`. None if anything else reads its result."""
    view = heads.maker
    if not view or not heads.only_reader:
        return None
    if view.name == "Transpose" and order_of(view)[-1] == len(heads.shape) - 1:
        norm = _norm_before(view.inputs[0])
        return norm and norm._replace(x=transpose(norm.x, order_of(view)))
    if is_reshape(view) and view.inputs[0].shape[-1:] == heads.shape[-1:]:
        norm = _norm_before(view.inputs[0])
        return norm and norm._replace(x=reshape(norm.x, heads.shape))
    norm = norm_of(heads)
    if not (norm and norm.weight and norm.x.dtype == norm.weight.dtype == heads.dtype):
        return None
    return norm if norm.x.shape == heads.shape and 0 <= norm.eps < math.inf else None


# A CPU's graph has no RoPE primitive, so there the steps that MLX spells out are put back together.

_LAST_BIT = 2.0**-23


def spelled_out(node: Node) -> None:
    """The arguments are only guessed. MLX must then spell the same graph out for them."""
    result = node.output
    if len(result.shape) == 5 and result.only_reader:  # pairs, about to be interleaved
        result = result.only_reader.outputs[0] if result.only_reader.outputs else result
    if not _is_few_heads(result) or not (guess := _guess(result)):
        return
    form, inputs = guess
    try:
        steps = _steps(form, tuple((value.shape, value.dtype) for value in inputs))
    except ValueError:
        return
    if _is_graph(result, steps, inputs):
        arguments = form.dims, form.traditional, form.base or 1.0, form.scale, True
        replace(result, make("RoPE", inputs, result.shape, result.dtype, *arguments))


def _first(value: Value, name: str) -> Node:
    """The nearest node of that name along first inputs. It raises LookupError if none is near."""
    for _ in range(8):
        if value.maker is None:
            break
        if value.maker.name == name:
            return value.maker
        value = value.maker.inputs[0]
    raise LookupError(name)


def _guess(result: Value) -> tuple[Rope, list[Value]] | None:
    try:
        turned = _first(result, "Subtract").output
        first_half, cosines = _first(turned, "Multiply").inputs
        cut = _first(first_half, "Slice")
        times, frequencies = _first(_first(cosines, "Cos").output, "Multiply").inputs
        positions, scale = _first(times, "Multiply").inputs
        offset = _first(_first(positions, "Add").inputs[1], "AsType").inputs[0]
        offset = offset.maker.inputs[0] if offset.maker and len(offset.shape) == 3 else offset
        dims, is_traditional = 2 * first_half.shape[-1], turned.readers[0].name != "Concatenate"
        source = frequencies.made_by("Broadcast")
        frequencies = source.inputs[0] if source else frequencies
        if reciprocal := frequencies.made_by("Divide"):
            base, freqs = None, reciprocal.inputs[1:]
        else:
            base, freqs = _base(number(_first(frequencies, "Multiply").inputs[1]) or 0, dims), []
    except (LookupError, OverflowError, ValueError):
        return None
    form = Rope(result.shape[-1], dims, is_traditional, base, number(scale) or 0)
    return form, [cut.inputs[0], offset, *freqs]


def _base(step: float, dims: int) -> float:
    """From log(base) / pairs. Six digits, where they will do, give the number that was typed."""
    base = math.exp(step * dims / 2)
    short = float(f"{base:.6g}")
    return short if math.isclose(math.log(short), math.log(base), rel_tol=_LAST_BIT) else base


# An input by its place, a constant, or a primitive with its result's shape and its own inputs.
_Step = tuple[Any, ...]


@functools.lru_cache(maxsize=256)
def _steps(form: Rope, inputs: tuple[tuple[Shape, mx.Dtype], ...]) -> _Step:
    events: list[dict[str, Any]] = []
    with mx.stream(mx.cpu):
        mx.export_function(events.append, form.rotated, *[mx.zeros(*each) for each in inputs])
    parts = {event["type"]: event.get(event["type"], ()) for event in events}
    steps: dict[str, _Step] = {name: ("Number", x.item()) for name, x in parts["constants"]}
    steps |= {each[0]: ("Input", place) for place, each in enumerate(parts["inputs"])}
    for event in (each for each in events if each["type"] == "primitive"):
        name, *kind = event["outputs"][0]
        read = [steps[each[0]] for each in event["inputs"]]
        steps[name] = event["name"], (*kind, event["arguments"]), read
    return steps[parts["outputs"][0][0]]


def _is_graph(value: Value, step: _Step, inputs: Sequence[Value]) -> bool:
    if step[0] == "Input":
        return value is inputs[step[1]]
    if step[0] == "Number":  # a base has been through a logarithm and back
        return math.isclose(number(value) or math.nan, step[1], rel_tol=_LAST_BIT)
    name, kind, read = step
    node = value.made_by(name)
    if not node or (value.shape, value.dtype, list(node.arguments)) != kind:
        return False
    pairs = zip(node.inputs, read, strict=False)
    return len(node.inputs) == len(read) and all(_is_graph(x, each, inputs) for x, each in pairs)
