"""A tape: what some Python did with arrays, in order, without that Python."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import mlx.core as mx

from mlx_steelkit.integrations.guards import Unfamiliar, is_plain

MAX_STEPS = 1000  # several times a block's. A loop over tokens would take seconds to rewrite.
_FACTS = ("shape", "dtype", "ndim", "size", "itemsize")
_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_OTHERS = "eq ne lt le gt ge neg pos abs invert getitem"
_DUNDERS = [*_OTHERS.split(), *(side + x for x in _BINARY.split() for side in ("", "r"))]
# These treat an axis alike whatever its size, and so do slices of whole axes.
_FOR_ANY_LENGTH = {f"__{name}__" for name in _DUNDERS if name != "getitem"} | {
    *("add", "astype", "clip", "divide", "einsum", "expand_dims", "matmul", "maximum", "minimum"),
    *("multiply", "quantized_matmul", "repeat", "reshape", "scaled_dot_product_attention"),
    *("softmax", "subtract", "swapaxes", "tanh", "transpose", "where"),
}


@dataclass(eq=False, slots=True)
class Node:
    """One value on a tape. An array's blank is a lazy one of the same shape and dtype."""

    blank: Any = None
    is_shared: bool = False  # others hold the array, and would see a change in place
    # If its blank has its value: what to call so that the guard checks the inputs that gave it.
    pins: frozenset[Callable[[], Any]] | None = None
    varies: bool = False  # an axis has the cache's length, for which the blank has `Tape.length`
    is_inspected: bool = False  # the code has read its dtype or its rank
    is_mask: bool = False  # attention has a use for the very object
    is_offset: bool = False  # the code would have had an int, which few functions take alike


class Step(NamedTuple):
    function: Any
    args: Any  # plain values and nodes, perhaps in lists and tuples
    kwargs: dict[str, Any]
    outputs: list[Node]
    is_apart: bool = False  # it is called at each replay, and belongs to no graph

    def inputs(self) -> list[Node]:
        return nodes_in((self.args, self.kwargs))

    def run(self, values: dict[Node, Any]) -> None:
        args, kwargs = mapped(lambda x: values[x] if type(x) is Node else x, self[1:3])
        values.update(zip(self.outputs, as_list(self.function(*args, **kwargs)), strict=True))


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    if type(tree) in (list, tuple):
        return type(tree)([mapped(function, x) for x in tree])
    if type(tree) is dict:
        return {key: mapped(function, x) for key, x in tree.items()}
    if type(tree) is slice:
        return slice(*mapped(function, (tree.start, tree.stop, tree.step)))
    return function(tree)


def nodes_in(tree: Any) -> list[Node]:
    found: list[Any] = []
    mapped(found.append, tree)
    return [x for x in found if type(x) is Node]


def as_list(result: Any) -> list[Any]:
    return list(result) if type(result) in (list, tuple) else [result]


class Tape:
    """`length` stands for a cache's. It is a prime, so a size that it divides is one that varies.

    If `is_transformed`, a `stop_gradient` stays apart, since an exported graph would lack it.
    """

    def __init__(self, length: int = 0, is_transformed: bool = False) -> None:
        self.steps: list[Step] = []
        self.length, self._is_transformed = length, is_transformed

    def symbol(self, shape: Sequence[int], dtype: mx.Dtype, **facts: Any) -> "Symbol":
        return Symbol(self, Node(mx.zeros(shape, dtype), **facts))

    def apply(self, function: Any, args: Sequence[Any], kwargs: Any, inside: Any = ()) -> Any:
        """A function with no side effect. `inside` names the ops that it is made of."""
        if len(self.steps) >= MAX_STEPS:
            raise Unfamiliar(f"it has over {MAX_STEPS} operations, which take too long to trace")
        name = function.__name__
        if name == "contiguous":  # MLX cannot export it, and it changes no value
            function, args, kwargs = copy.copy, args[:1], {}
        step = Step(function, mapped(node_of, tuple(args)), mapped(node_of, kwargs), [])
        inputs = step.inputs()
        is_offset = any(node.is_offset for node in inputs) and _stays_an_int(name, step)
        if varies := any(node.varies for node in inputs):
            _require_any_length(name, step.args)
        blanks, named = mapped(lambda x: x.blank if type(x) is Node else x, step[1:3])
        result = function(*blanks, **named)
        if {type(x) for x in as_list(result)} != {mx.array}:
            raise Unfamiliar(f"{name} does not give arrays")
        known = [node.pins for node in inputs if node.pins is not None]
        pins = frozenset[Any]().union(*known) if len(known) == len(inputs) else None
        nodes = mapped(lambda x: Node(x, pins=pins, is_offset=is_offset), result)
        for node in as_list(nodes):
            node.varies = varies and self.has_length(node.blank.shape)
        is_apart = self._is_transformed and "stop_gradient" in (name, *inside)
        self.steps.append(step._replace(outputs=as_list(nodes), is_apart=is_apart))
        return mapped(lambda node: Symbol(self, node), nodes)

    def call(self, function: Any, args: Sequence[Any], kwargs: Any, *outputs: Node) -> None:
        """A function that may have a side effect. It is not called now."""
        args, kwargs = mapped(node_of, (tuple(args), kwargs))
        self.steps.append(Step(function, args, kwargs, list(outputs), is_apart=True))

    def has_length(self, shape: Sequence[int]) -> bool:
        return any(size and size % self.length == 0 for size in shape)


def _stays_an_int(name: str, step: Step) -> bool:
    """For a step that takes an offset. Raises Unfamiliar unless an array can stand for that."""
    if name == "rope" or (name == "array" and type(step.args[0]) is Node):
        return False
    are_ints = all(type(x) is int or (type(x) is Node and x.is_offset) for x in step.args)
    if not are_ints or name not in ("__add__", "__radd__", "__sub__", "__rsub__"):
        raise Unfamiliar("it computes with the cache's offset")
    return True


def _require_any_length(name: str, args: Sequence[Any]) -> None:
    is_view = name == "__getitem__" and all(
        x is None or x is ... or (type(x) is slice and x == slice(None)) for x in as_list(args[1])
    )
    if not is_view and name not in _FOR_ANY_LENGTH:
        raise Unfamiliar(f"it applies {name.strip('_')} to an array of the cache's length")


def node_of(x: Any) -> Any:
    if type(x) is Symbol:
        return x.node
    if type(x) is not Node and not is_plain(x):
        raise Unfamiliar("it gives an op something other than arrays and numbers")
    return x


class Symbol:
    """Stands in for an array, and puts what is done with it on a tape."""

    __slots__ = ("node", "tape")

    def __init__(self, tape: Tape, node: Node) -> None:
        self.tape, self.node = tape, node

    def __getattr__(self, name: str) -> Any:
        node = self.node
        if name in _FACTS and not node.is_offset:
            if node.varies and name in ("shape", "size"):
                raise Unfamiliar(f"it reads the {name} of an array of the cache's length")
            node.is_inspected = True
            return getattr(node.blank, name)
        if name == "T":
            return self.transpose()
        if name in ("item", "tolist"):
            return getattr(self._value(), name)
        if name == "at":
            return _At(self)
        if name == "astype" or (hasattr(mx, name) and callable(getattr(mx.array, name, None))):
            return _applying(name).__get__(self)
        raise Unfamiliar(f"it uses an array's {name}")

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator["Symbol"]:
        return iter(
            [self.tape.apply(mx.array.__getitem__, (self, i), {}) for i in range(len(self))]
        )

    def __setitem__(self, index: Any, value: Any) -> None:
        _in_place(_assigned)(self, index, value)

    def _value(self) -> mx.array:
        for pin in self._has_no_value() if self.node.pins is None else self.node.pins:
            pin()
        return self.node.blank

    def __float__(self) -> float:
        return float(self._value())

    def __int__(self) -> int:
        return int(self._value())

    def __bool__(self) -> bool:
        return bool(self._value())

    def _has_no_value(self, *_: Any) -> NoReturn:
        raise Unfamiliar("it asks for an array's value")

    __repr__ = __format__ = __contains__ = _has_no_value


class _At:
    """As in `x.at[index].add(y)`."""

    def __init__(self, *args: Any) -> None:
        self._args = args

    def __getitem__(self, index: Any) -> "_At":
        return _At(*self._args, index)

    def __getattr__(self, name: str) -> Any:
        return lambda y: self._args[0].tape.apply(_updated, (*self._args, name, y), {})


def _updated(x: mx.array, index: Any, method: str, y: Any) -> mx.array:
    return getattr(x.at[index], method)(y)


def _assigned(x: mx.array, index: Any, value: Any) -> mx.array:
    x = copy.copy(x)
    x[index] = value
    return x


def _applying(name: str) -> Any:
    function = getattr(mx.array, name)
    return lambda symbol, *args, **kwargs: symbol.tape.apply(function, (symbol, *args), kwargs)


def _in_place(function: Callable[..., Any]) -> Callable[..., Symbol]:
    def method(symbol: Symbol, *args: Any) -> Symbol:
        if symbol.node.is_shared or symbol.node.is_offset:
            raise Unfamiliar("it changes an array that it shares")
        symbol.node = symbol.tape.apply(function, (symbol, *args), {}).node
        return symbol

    return method


for _name in _DUNDERS:
    if f"__{_name}__" in vars(mx.array):
        setattr(Symbol, f"__{_name}__", _applying(f"__{_name}__"))
for _name in _BINARY.split():
    setattr(Symbol, f"__i{_name}__", _in_place(getattr(mx.array, f"__{_name}__")))
