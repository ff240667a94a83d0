"""A tape: the array operations that some Python made, in order, without that Python."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import mlx.core as mx

from mlx_steelkit.integrations.guards import Read, Unfamiliar, is_plain
from mlx_steelkit.integrations.lookups import ARRAY_FACTS

_BINARY = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_OTHERS = "eq ne lt le gt ge neg pos abs invert getitem"


class Node:
    """One array on a tape. Its blank is a lazy array of the same shape and dtype."""

    def __init__(self, blank: Any = None) -> None:
        self.blank = blank


class Step(NamedTuple):
    function: Any  # an op, a compiled function, or the `Read` of a layer
    args: Any  # plain values and nodes, perhaps in lists and tuples
    kwargs: dict[str, Any]
    outputs: list[Node]
    inside: frozenset[str] = frozenset()  # the ops and facts that a compiled function uses

    @property
    def is_layer(self) -> bool:
        return type(self.function) is Read

    def leaves(self) -> list[Any]:
        found: list[Any] = []
        mapped(found.append, (self.args, self.kwargs))
        return found

    def inputs(self) -> list[Node]:
        return [x for x in self.leaves() if type(x) is Node]


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    if type(tree) in (list, tuple):
        return type(tree)(mapped(function, x) for x in tree)
    if type(tree) is dict:
        return {key: mapped(function, x) for key, x in tree.items()}
    if type(tree) is slice:
        return slice(*mapped(function, (tree.start, tree.stop, tree.step)))
    return function(tree)


def as_list(result: Any) -> list[Any]:
    return list(result) if type(result) in (list, tuple) else [result]


class Tape:
    """`result_of(layer, blank)` guards that a layer has no side effect, and gives a blank result.

    It is asked only if the code goes on after the layer. So the last call may be to any layer.
    """

    def __init__(self, result_of: Callable[[Read, mx.array], mx.array]) -> None:
        self.steps: list[Step] = []
        self.inputs: list[Node] = []
        self.used: set[str] = set()  # the names of ops, and of facts about arrays
        self._result_of = result_of

    def input(self, like: mx.array) -> "Symbol":
        self.inputs.append(Node(mx.zeros(like.shape, like.dtype)))
        return Symbol(self, self.inputs[-1])

    def settle(self) -> None:
        """Call it before any read."""
        if self.steps and (step := self.steps[-1]).outputs[0].blank is None:
            step.outputs[0].blank = self._result_of(step.function, step.args[0].blank)

    def apply(
        self, function: Any, args: Sequence[Any], kwargs: Any, inside: frozenset[str] = frozenset()
    ) -> Any:
        self.settle()
        self.used |= {function.__name__, *inside}
        args, kwargs = mapped(_node, (tuple(args), kwargs))
        blanks, named = mapped(lambda x: x.blank if type(x) is Node else x, (args, kwargs))
        result = function(*blanks, **named)
        if {type(x) for x in as_list(result)} != {mx.array}:
            raise Unfamiliar(f"{function.__name__} does not give arrays")
        nodes = mapped(Node, result)
        self.steps.append(Step(function, args, kwargs, as_list(nodes), inside))
        return mapped(lambda node: Symbol(self, node), nodes)

    def call_layer(self, layer: Read, args: Sequence[Any], kwargs: Any) -> "Symbol":
        self.settle()
        if kwargs or [type(x) for x in args] != [Symbol]:
            raise Unfamiliar("it gives a layer more than one array")
        self.steps.append(Step(layer, (args[0].node,), {}, [node := Node()]))
        return Symbol(self, node)


def _node(x: Any) -> Any:
    if type(x) is Symbol:
        return x.node
    if not is_plain(x):
        raise Unfamiliar("its activation has parameters, or reads other objects")
    return x


class Symbol:
    """Stands in for an array, and puts what is done with it on a tape."""

    __slots__ = ("node", "tape")

    def __init__(self, tape: Tape, node: Node) -> None:
        self.tape, self.node = tape, node

    def __getattr__(self, name: str) -> Any:
        if name in ARRAY_FACTS:
            self.tape.settle()
            self.tape.used.add(name)
            return getattr(self.node.blank, name)
        if name == "astype" or (hasattr(mx, name) and callable(getattr(mx.array, name, None))):
            return _applying(name).__get__(self)
        raise Unfamiliar(f"it uses an array's {name}")

    def __len__(self) -> int:
        return self.shape[0]

    def __setitem__(self, *_: Any) -> NoReturn:
        raise Unfamiliar("it assigns to part of an array")

    def _has_no_value(self, *_: Any) -> NoReturn:
        raise Unfamiliar("it asks for an array's value")

    __iter__: Callable[..., Iterator[Any]] = _has_no_value
    __bool__ = __repr__ = __format__ = _has_no_value


def _applying(name: str) -> Any:
    function = getattr(mx.array, name)
    return lambda symbol, *args, **kwargs: symbol.tape.apply(function, (symbol, *args), kwargs)


def _in_place(name: str) -> Callable[[Symbol, Any], Symbol]:
    apply = _applying(name)

    def method(symbol: Symbol, other: Any) -> Symbol:
        if symbol.node in symbol.tape.inputs:
            raise Unfamiliar("it changes its input")
        symbol.node = apply(symbol, other).node
        return symbol

    return method


for _name in (*_OTHERS.split(), *(side + x for x in _BINARY.split() for side in ("", "r"))):
    if f"__{_name}__" in vars(mx.array):
        setattr(Symbol, f"__{_name}__", _applying(f"__{_name}__"))
for _name in _BINARY.split():
    setattr(Symbol, f"__i{_name}__", _in_place(f"__{_name}__"))
