"""Reads from a lazy graph what a GPU would launch. Nothing is evaluated.

Most primitives are one launch, and views are none. Two things are not in the graph as a GPU would
have them: a CPU build of MLX spells its fused ops out, and in a dry run stock stands in for the
kit's kernels. Their calls are noted, and the walk steps over each from its results to its inputs.
"""

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_flatten

from mlx_steelkit.integrations.library import Watched
from mlx_steelkit.tracer.size import drawn

# A reshape copies if the strides force it to, which they seldom do with a single token.
_VIEWS = frozenset(
    (
        *("AsStrided", "Broadcast", "BroadcastAxes", "Contiguous", "Copy", "CustomTransforms"),
        *("Depends", "ExpandDims", "Flatten", "Reshape", "Slice", "Split", "Squeeze"),
        *("StopGradient", "Transpose", "Unflatten", "View"),
    )
)
_FUSED_ON_A_GPU = (
    (mx.fast, "rms_norm", "RMSNorm"),
    (mx.fast, "layer_norm", "LayerNorm"),
    (mx.fast, "rope", "RoPE"),
    (mx.fast, "scaled_dot_product_attention", "ScaledDotProductAttention"),
    (mx, "dequantize", "Dequantize"),
)
_SINK = re.compile(r'rank=sink; "(\w+)"')
_LINE = re.compile(r'^\{ \d+ \[label ="([^"]*)"|^"(\w+)" -> \d+$|^\d+ -> "(\w+)"$', re.MULTILINE)


class _Node(NamedTuple):
    """A primitive, or a noted call. Arrays go by their names in the drawing."""

    label: Hashable
    inputs: list[str]
    is_whole: bool = True  # otherwise what it is made of is listed too


class Evaluation(NamedTuple):
    labels: list[Hashable]
    chain: int  # the most launches that each need the one before


class Ledger:
    def __init__(self) -> None:
        self._marks: list[mx.array] = []
        self._calls: list[tuple[Hashable, range, range, bool]] = []
        self._evaluations: list[range] = []

    def note(self, label: Hashable, inputs: Any, outputs: Any, is_whole: bool = True) -> None:
        """A call, by its trees of arrays."""
        self._calls.append((label, self._mark(inputs), self._mark(outputs), is_whole))

    def evaluate(self, tree: Any) -> None:
        """In place of `mx.eval`."""
        self._evaluations.append(self._mark(tree))

    @contextlib.contextmanager
    def noting_fused_ops(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for module, name, label in _FUSED_ON_A_GPU:
                function = getattr(module, name)
                stack.callback(setattr, module, name, function)
                setattr(module, name, Watched(function, self._noting(function, label)))
            yield

    def launches(self) -> list[list[Hashable]]:
        return [each.labels for each in self.evaluations()]

    def evaluations(self, count: Callable[[Any], int] = lambda _: 1) -> list[Evaluation]:
        """What each needs, and no earlier one has computed. `count` gives a label's launches."""
        makers = _primitives(drawing := drawn(self._marks))
        # The sinks are the marks, in order, and the unused results of primitives with several.
        sinks = (makers[name] for name in _SINK.findall(drawing))
        marked = [node.inputs[0] for node in sinks if node.label == "StopGradient"]
        assert len(marked) == len(self._marks)
        noted = defaultdict(list)
        for label, inputs, outputs, is_whole in reversed(self._calls):  # outer calls end last
            call = _Node(label, [marked[x] for x in inputs], is_whole)
            for output in outputs:
                noted[marked[output]].append(call)

        def nodes_of(array: str) -> Iterator[_Node]:
            for node in filter(None, (*noted.get(array, ()), makers.get(array))):
                yield node
                if node.is_whole:
                    return

        done: set[int] = set()
        found = []
        for roots in self._evaluations:
            labels, depths = [], dict[int, int]()  # the depths of this evaluation's nodes

            def depth_of(arrays: list[str], depths: dict[int, int] = depths) -> int:
                return max((depths.get(id(y), 0) for x in arrays for y in nodes_of(x)), default=0)

            # A node comes up twice: before its inputs, and after them.
            pending = [(node, False) for x in roots for node in nodes_of(marked[x])]
            while pending:
                node, is_ready = pending.pop()
                if is_ready:
                    own = 0 if node.label in _VIEWS or not node.is_whole else count(node.label)
                    depths[id(node)] = own + depth_of(node.inputs)
                elif id(node) not in done:
                    done.add(id(node))
                    labels += [node.label] * (node.label not in _VIEWS)
                    needed = node.inputs * node.is_whole
                    pending += [(node, True), *((y, False) for x in needed for y in nodes_of(x))]
            found.append(Evaluation(labels, max(depths.values(), default=0)))
        return found

    def _noting(self, function: Callable[..., Any], label: str) -> Callable[..., Any]:
        def noting(*args: Any, **kwargs: Any) -> Any:
            self.note(label, (args, kwargs), result := function(*args, **kwargs))
            return result

        return noting

    def _mark(self, tree: Any) -> range:
        """A mark is an array of its own, since `x += y` changes which array `x` is."""
        first, leaves = len(self._marks), dict(tree_flatten([tree])).values()
        self._marks += [mx.stop_gradient(x) for x in leaves if isinstance(x, mx.array)]
        return range(first, len(self._marks))


def _primitives(drawing: str) -> dict[str, _Node]:
    """By their outputs. Calls of a compiled function share their numbers, so order decides."""
    makers, node = {}, _Node("", [])
    for label, source, result in _LINE.findall(drawing):
        if label:
            node = _Node("Compiled" if label.startswith("Compiled") else label, [])
        elif source:
            node.inputs.append(source)
        else:
            makers[result] = node
    return makers
