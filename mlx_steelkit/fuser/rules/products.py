"""MLX's products as calls of the kit's, to which later rules add."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from mlx_steelkit.core.dtypes import dtype_name
from mlx_steelkit.core.layers import why_not_dtype
from mlx_steelkit.core.operands import Shape
from mlx_steelkit.core.quantized import Quantized
from mlx_steelkit.families.gemm.ops.dense import addmm, matmul
from mlx_steelkit.families.gemm.ops.layers import linear
from mlx_steelkit.families.gemm.ops.quantized import quantized_matmul
from mlx_steelkit.fuser.graph import Node, Value, replace
from mlx_steelkit.fuser.primitives import quantization
from mlx_steelkit.fuser.views import (
    FLOATS,
    cast,
    compact,
    is_reshape,
    matrices,
    reshape,
    swapped,
    unreshaped,
)
from mlx_steelkit.runtime.context import current_route, routed


@dataclass(frozen=True)
class Call:
    """`op(*args, **keywords)`, with the graph's values wherever it takes arrays."""

    op: Callable[..., Any]
    args: tuple[Any, ...]
    keywords: Mapping[str, Any] = field(default_factory=dict)

    def with_keywords(self, **more: Any) -> "Call":
        return dataclasses.replace(self, keywords={**self.keywords, **more})

    def node(self, name: str, outputs: list[Value]) -> Node:
        """It becomes the maker of `outputs`."""
        node = Node(name, [], outputs, function=self)
        self._mapped(node.inputs.append)
        for value in outputs:
            value.maker = node
        return node

    def value(self, shape: Shape, dtype: mx.Dtype, name: str = "Product") -> Value:
        return self.node(name, [Value(shape, dtype)]).output

    def __call__(self, *arrays: mx.array) -> Any:
        call = self.on(arrays)
        return self.op(*call.args, **call.keywords)

    def on(self, inputs: Iterable[Any]) -> "Call":
        """With these in place of its values, in the order of its node's inputs."""
        given = iter(inputs)
        return self._mapped(lambda _: next(given))

    @staticmethod
    def of(node: Node) -> "Call":
        """With the node's inputs as they are now, since other rules may have replaced some."""
        assert isinstance(node.function, Call)
        return node.function.on(node.inputs)

    def _mapped(self, change: Callable[[Value], Any]) -> "Call":
        args = _changed(change, self.args)
        return Call(self.op, args, {key: _changed(change, x) for key, x in self.keywords.items()})


def _changed(change: Callable[[Value], Any], item: Any) -> Any:
    """A closure that called itself would hold a call's arrays until Python's collector ran."""
    if type(item) is Value:
        return change(item)
    if not isinstance(item, tuple):
        return item
    return getattr(item, "_make", tuple)([_changed(change, each) for each in item])


@dataclass(frozen=True, kw_only=True)
class _WherePossible(Call):
    call: Call
    dtype: str

    def __call__(self, *arrays: mx.array) -> Any:
        route = current_route()
        if route.policy == "kit" and (chip := route.chip) and why_not_dtype(self.dtype, chip):
            with routed(route._replace(policy="stock")):
                return self.call(*arrays)
        return self.call(*arrays)


def leave_to_stock_if_unsupported(node: Node) -> None:
    """Even under "kit", a product stays MLX's if no layer of the chip takes its dtype."""
    if isinstance(call := node.function, Call) and node.name in ("Product", "Fused"):
        dtype = dtype_name(node.output.dtype)
        node.function = _WherePossible(call.op, call.args, call.keywords, call=call, dtype=dtype)


def is_eligible(node: Node) -> bool:
    return node.output.dtype in FLOATS and all(value.size for value in node.inputs)


def install(node: Node, call: Call) -> None:
    replace(node.output, call.value(node.output.shape, node.output.dtype))


def stored_weight(b: Value) -> Value | None:
    """The (out, in) array that `b` is the transpose of. Layer ops are fast only on such a one."""
    if promotion := b.made_by("AsType"):
        narrow = stored_weight(promotion.inputs[0])
        return narrow and cast(narrow, b.dtype)
    w = swapped(b)
    return w if b.made_by("Transpose") and not w.made_by("Transpose") else None


def one_matrix(value: Value) -> Value | None:
    """The matrix that is all of a batch."""
    shared = compact(value)
    is_one = matrices(shared) == 1 and shared.shape[-2:] == value.shape[-2:]
    return reshape(shared, shared.shape[-2:]) if is_one else None


def packed_weight(node: Node, packed: Any, scales: Any, biases: Any = None) -> Quantized:
    return Quantized(packed, scales, biases, **quantization(node))


def part_of(x: Any, part: str = "packed") -> Value:
    """Of a weight or a cache. A dense one has only itself."""
    return getattr(x, part) if isinstance(x, Quantized) else x


def dense(node: Node) -> None:
    if not is_eligible(node):
        return
    (a, b, *addend), y = node.inputs, node.output
    w, bias = stored_weight(b) if len(b.shape) == 2 else None, None
    if addend:
        c = compact(addend[0])
        if w is None or list(node.arguments) != [1, 1] or not c.size == c.shape[-1] == y.shape[-1]:
            return install(node, Call(addmm, (c, a, b, *node.arguments)))
        bias = reshape(c, y.shape[-1:])

    # MLX flattens the rows for a product with one matrix. Operands line up with them unflattened.
    if len(b.shape) == 2 and (reader := y.only_reader) and is_reshape(reader):
        *rows, width = reader.output.shape or (0,)
        if rows and width == y.shape[-1]:
            a, node = reshape(a, (*rows, a.shape[-1])), reader
    install(node, Call(matmul, (a, b)) if w is None else Call(linear, (a, w), {"bias": bias}))


def quantized(node: Node) -> None:
    if not is_eligible(node):
        return
    (x, *parts), is_transposed = node.inputs, node.arguments[3]
    # For an x of over three axes, MLX may have broadcast one matrix.
    ones = [one_matrix(part) for part in parts]
    if is_transposed and all(ones) and x.shape[:-1] == node.output.shape[:-1]:
        install(node, Call(linear, (x, packed_weight(node, *ones))))
    else:
        options = {"transpose": is_transposed, **quantization(node)}
        install(node, Call(quantized_matmul, (x, *parts), options))


def added_bias(node: Node) -> None:
    """A quantized layer adds its bias in an op of its own. As an epilogue, it would block rules."""
    y, call = node.output, Call.of(node)
    if call.op is not linear or not isinstance(call.args[1], Quantized) or call.keywords:
        return
    if (addition := y.only_reader) and addition.name == "Add":
        row = compact(addition.inputs[addition.inputs[0] is y])
        # With one token, a residual has a bias's size. It has more axes, or a maker.
        bias = unreshaped(row)
        if bias.shape == row.shape[-1:] == y.shape[-1:] and not bias.maker:
            install(addition, call.with_keywords(bias=bias))
