"""Replays MLX's primitives with its Python functions.

The exporter gives a primitive's arguments without their names, and a GPU has primitives that a CPU
never shows. So no entry here is trusted: `require_replayable` exports each replay, and it must give
the same primitive back.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx

from mlx_steelkit.fuser.graph import Node, Obstacle, Value
from mlx_steelkit.tracer.graph import RESHAPES

Replay = Callable[..., Any]  # of a node and its inputs

MODES = ("affine", "mxfp4", "mxfp8", "nvfp4")

# Element-wise, with no arguments, and named as their functions are.
_PLAIN = """Abs Add ArcCos ArcCosh ArcSin ArcSinh ArcTan ArcTan2 ArcTanh Ceil Cos Cosh Divide Erf
    ErfInv Exp Expm1 Floor FloorDivide Greater GreaterEqual Less LessEqual Log1p LogAddExp
    LogicalAnd LogicalNot LogicalOr Maximum Minimum Multiply Negative NotEqual Power Remainder
    Round Sigmoid Sign Sin Sinh Square Subtract Tan Tanh"""
_FUNCTIONS = {name.replace("_", ""): getattr(mx, name) for name in dir(mx)}
_BITWISE = (mx.bitwise_and, mx.bitwise_or, mx.bitwise_xor, mx.left_shift, mx.right_shift)
_REDUCTIONS = (mx.all, mx.any, mx.sum, mx.prod, mx.min, mx.max)
_SCANS = (mx.cummax, mx.cummin, mx.cumsum, mx.cumprod)
UPDATES = ("maximum", "minimum", "add", "multiply", None)


def _call(function: Callable[..., Any]) -> Replay:
    """The arguments follow the arrays, in the primitive's order."""
    return lambda node, *arrays: function(*arrays, *node.arguments)


def _one_of(*functions: Callable[..., Any]) -> Replay:
    """The first argument picks the function."""
    return lambda node, *arrays: functions[node.arguments[0]](*arrays, *node.arguments[1:])


def _slices(starts: Sequence[int], stops: Sequence[int], steps: Sequence[int]) -> tuple[slice, ...]:
    return tuple(map(slice, starts, stops, steps))


def _updated(x: mx.array, index: Any, kind: int, update: mx.array) -> mx.array:
    if method := UPDATES[kind]:
        return getattr(x.at[index], method)(update)
    x = copy.copy(x)
    x[index] = update
    return x


def _indexed(x: mx.array, axes: Sequence[int], indices: Sequence[mx.array]) -> tuple[Any, int]:
    """An index into `x`, and how many of its axes then come before the indices' own."""
    by_axis = dict(zip(axes, indices, strict=True))
    index = tuple(by_axis.get(axis, slice(None)) for axis in range(max(axes) + 1))
    return index, min(axes) if max(axes) - min(axes) < len(axes) else 0


def _rotated(x: mx.array, first: int, second: int) -> mx.array:
    """Exchanges the `first` axes with the `second` that follow them."""
    order = [*range(first, first + second), *range(first), *range(first + second, x.ndim)]
    return x.transpose(order) if first and second else x


def _gather(node: Node, x: mx.array, *indices: mx.array) -> mx.array:
    axes = node.arguments[0]
    index, before = _indexed(x, axes, indices)
    found = mx.take(x, indices[0], axes[0]) if len(axes) == 1 else x[index]
    return _rotated(found, before, indices[0].ndim).reshape(node.output.shape)


def _scatter(node: Node, x: mx.array, *others: mx.array) -> mx.array:
    (kind, axes), (*indices, update) = node.arguments, others
    (index, before), rank = _indexed(x, axes, indices), indices[0].ndim
    update = _rotated(update.squeeze([rank + axis for axis in axes]), rank, before)
    return _updated(x, index, kind, update)


def _pad(node: Node, x: mx.array, fill: mx.array) -> mx.array:
    return mx.pad(x, list(zip(*node.arguments[1:], strict=True)), constant_values=fill)


def _convolution(node: Node, x: mx.array, w: mx.array) -> mx.array:
    strides, low, high, *others = node.arguments
    return mx.conv_general(x, w, strides, (low, high), *others)


def quantization(node: Node) -> dict[str, Any]:
    group_size, bits, mode = node.arguments[:3]
    return {"group_size": group_size, "bits": bits, "mode": MODES[mode]}


def _quantize(node: Node, *arrays: mx.array) -> Any:
    function: Callable[..., Any] = mx.dequantize if node.arguments[3] else mx.quantize
    dtype = {"dtype": node.output.dtype} if node.arguments[3] else {}
    return function(*arrays, **quantization(node), **dtype)


def _quantized_matmul(node: Node, *arrays: Any) -> mx.array:
    return mx.quantized_matmul(*arrays, **quantization(node) | {"transpose": node.arguments[3]})


def _gather_qmm(node: Node, *arrays: Any) -> mx.array:
    options = {"lhs_indices": arrays[-2], "rhs_indices": arrays[-1], **quantization(node)}
    return mx.gather_qmm(*arrays[:-2], **options | {"transpose": node.arguments[3]})


def _norm(name: str) -> Replay:
    """A scalar stands for a weight or a bias that was None."""
    return lambda node, x, *others: getattr(mx.fast, name)(
        x, *[each if each.ndim else None for each in others], *node.arguments
    )


def _rope(node: Node, x: mx.array, offset: mx.array, freqs: mx.array | None = None) -> mx.array:
    dims, traditional, base, scale, _ = node.arguments
    base = base if freqs is None else None
    return mx.fast.rope(
        x, dims, traditional=traditional, base=base, scale=scale, offset=offset, freqs=freqs
    )


def attention_options(node: Node, others: Sequence[Any]) -> dict[str, Any]:
    """The keywords of MLX's attention. `others` are the inputs after q, k and v."""
    scale, is_causal, has_sinks, window_size, _, force_fused = node.arguments
    mask = others[0] if len(others) > has_sinks else "causal" if is_causal else None
    options = {"scale": scale, "window_size": window_size, "force_fused": force_fused}
    return options | {"mask": mask, "sinks": others[-1] if has_sinks else None}


def _attention(node: Node, q: mx.array, k: mx.array, v: mx.array, *others: mx.array) -> mx.array:
    return mx.fast.scaled_dot_product_attention(q, k, v, **attention_options(node, others))


def _random_bits(node: Node, key: mx.array) -> mx.array:
    """Keys are random bits, and the bits depend on how many there are, but not on their shape."""
    return mx.random.split(key, node.output.size // 2).reshape(node.output.shape)


ELEMENTWISE: dict[str, Replay] = {
    **{name: _call(_FUNCTIONS[name.lower()]) for name in _PLAIN.split()},
    "AsType": _call(mx.array.astype),
    "BitwiseBinary": _one_of(*_BITWISE),
    "Equal": lambda _, x, y: x == y,
    "Log": _one_of(mx.log2, mx.log10, mx.log),
    "Select": _call(mx.where),
    "Sqrt": _one_of(mx.sqrt, mx.rsqrt),
}
REPLAYS: dict[str, Replay] = {
    **ELEMENTWISE,
    **dict.fromkeys(RESHAPES, lambda node, x: x.reshape(node.output.shape)),
    "AddMM": lambda node, a, b, c: mx.addmm(c, a, b, *node.arguments),
    "Arange": lambda node: mx.arange(*[*node.arguments, node.output.dtype]),
    "ArgPartition": _call(mx.argpartition),
    "ArgReduce": _one_of(*(functools.partial(f, keepdims=True) for f in (mx.argmin, mx.argmax))),
    "ArgSort": _call(mx.argsort),
    "AsStrided": _call(mx.as_strided),
    "Broadcast": lambda node, x: mx.broadcast_to(x, node.output.shape),
    "Concatenate": lambda node, *arrays: mx.concatenate(list(arrays), *node.arguments),
    "Convolution": _convolution,
    "DivMod": _call(mx.divmod),
    "DynamicSlice": _call(mx.slice),
    "DynamicSliceUpdate": _call(mx.slice_update),
    "Full": lambda node, x: mx.full(x.shape, x, node.output.dtype),
    "Gather": _gather,
    "GatherAxis": _call(mx.take_along_axis),
    "GatherMM": lambda _, *arrays: mx.gather_mm(*arrays),
    "GatherQMM": _gather_qmm,
    "Hadamard": _call(mx.hadamard_transform),
    "LayerNorm": _norm("layer_norm"),
    "LogSumExp": lambda _, x: mx.logsumexp(x, -1, keepdims=True),
    "Matmul": _call(mx.matmul),
    "Pad": _pad,
    "Partition": _call(mx.partition),
    "Quantize": _quantize,
    "QuantizedMatmul": _quantized_matmul,
    "RandomBits": _random_bits,
    "Reduce": _one_of(*(functools.partial(f, keepdims=True) for f in _REDUCTIONS)),
    "RMSNorm": _norm("rms_norm"),
    "RoPE": _rope,
    "ScaledDotProductAttention": _attention,
    "Scan": lambda node, x: _SCANS[node.arguments[0]](
        x, node.arguments[1], reverse=node.arguments[2], inclusive=node.arguments[3]
    ),
    "Scatter": _scatter,
    "ScatterAxis": lambda node, x, at, update: mx.put_along_axis(x, at, update, node.arguments[1]),
    "Slice": lambda node, x: x[_slices(*node.arguments)],
    "SliceUpdate": lambda node, x, update: _updated(
        x, _slices(*node.arguments[1:]), node.arguments[0], update
    ),
    "Softmax": lambda node, x: mx.softmax(x, -1, precise=node.arguments[0]),
    "Sort": _call(mx.sort),
    "Split": _call(mx.split),
    "Transpose": _call(mx.transpose),
    "View": _call(mx.view),
}

# The arguments that matter, where the others follow from the shapes or are only hints.
_COMPARED = {
    "GatherMM": slice(0),
    "GatherQMM": slice(4),
    "RandomBits": slice(1, None),
    "Slice": slice(0, None, 2),
}
_Arrays = tuple[tuple[tuple[int, ...], mx.Dtype, float | None], ...]  # shapes, dtypes and scalars


def replayed(node: Node, arrays: Sequence[mx.array]) -> Sequence[mx.array]:
    found = node.function(*arrays) if node.function else REPLAYS[node.name](node, *arrays)
    return (found,) if isinstance(found, mx.array) else found


def require_replayable(node: Node) -> None:
    if node.name in RESHAPES or (node.name in ELEMENTWISE and not node.arguments):
        return  # there is nothing to guess
    if node.name not in REPLAYS:
        raise Obstacle(f"it uses MLX's {node.name} primitive, which cannot be replayed")
    arguments = tuple([tuple(each) if type(each) is list else each for each in node.arguments])
    inputs, outputs = (tuple(map(_described, each)) for each in (node.inputs, node.outputs))
    count = _results(node.name, arguments, inputs, outputs, str(mx.default_device()))
    if not count or any(value.readers for value in node.outputs[count:]):
        shapes = ", ".join(str(value.shape) for value in node.inputs)
        raise Obstacle(
            f"it uses MLX's {node.name} primitive with arguments {list(node.arguments)} on "
            f"({shapes}), which cannot be replayed"
        )


def _described(value: Value) -> Any:
    is_scalar = value.constant is not None and not value.shape and value.dtype != mx.uint64
    return value.shape, value.dtype, value.constant.item() if is_scalar else None  # type: ignore[union-attr]


@functools.lru_cache(maxsize=4096)
def _results(
    name: str, arguments: tuple[Any, ...], inputs: _Arrays, outputs: _Arrays, device: str
) -> int:
    """How many of the primitive's outputs its replay gives. Zero unless it is that primitive."""
    node = Node(name, [], [Value(shape, dtype) for shape, dtype, _ in outputs], arguments)
    events: list[dict[str, Any]] = []
    try:
        blanks = [mx.zeros(shape, dtype) for shape, dtype, _ in (((), mx.bool_, None), *inputs)]
        mx.export_function(events.append, lambda _, *x: list(replayed(node, x)), *blanks)
    except Exception:  # a wrong guess at the arguments can raise anything
        return 0
    parts = {event["type"]: event.get(event["type"], ()) for event in events}
    given, results = parts["inputs"][1:], parts["outputs"]
    if [each[1:] for each in results] != [each[:2] for each in outputs[: len(results)]]:
        return 0

    # Indexing puts views round its primitive.
    views = RESHAPES | {"Transpose"} if name in ("Gather", "Scatter") else RESHAPES
    origins, found = {each[0]: each[0] for each in given}, []
    for event in (each for each in events if each["type"] == "primitive"):
        if event["name"] in views:
            source = event["inputs"][0][0]
            origins[event["outputs"][0][0]] = origins.get(source, source)
        else:
            found.append(event)
    if not found:  # MLX saw nothing to do, as with a slice of everything
        return int(name in ("Slice", "AsType") and len(given) == 1)
    if len(found) > 1 or found[0]["name"] != name or len(found[0]["inputs"]) != len(inputs):
        return 0

    again = [tuple(x) if type(x) is list else x for x in found[0]["arguments"] if x is not None]
    compared, constants = _COMPARED.get(name, slice(None)), dict(parts["constants"])
    for (read, *kind), (wanted, *_), (*own, number) in zip(
        found[0]["inputs"], given, inputs, strict=True
    ):
        is_default = read in constants and not kind[0] and constants[read].item() == number
        if kind != own or not (is_default or origins.get(read) == wanted):
            return 0
    made = [each[0] for each in found[0]["outputs"][: len(results)]]
    is_returned = made == [origins.get(each[0], each[0]) for each in results]
    return len(results) if is_returned and tuple(again)[compared] == arguments[compared] else 0
