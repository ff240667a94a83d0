"""Applies the rules to a graph, and runs what comes of it."""

import copy
from collections.abc import Sequence

import mlx.core as mx

from mlx_steelkit.fuser.graph import Graph, Node, Obstacle, Value
from mlx_steelkit.fuser.primitives import replayed, require_replayable
from mlx_steelkit.fuser.rules import STAGES


class Rewritten:
    """A graph as a function of its inputs. Making or calling it may raise Obstacle."""

    def __init__(self, graph: Graph) -> None:
        nodes = graph.nodes()
        for node in nodes:
            if mx.float64 in [value.dtype for value in (node.output, *node.inputs)]:
                raise Obstacle("it computes in float64, on a stream that its graph does not name")
            require_replayable(node)
        for stage in STAGES:
            # From the end, so that of two products that are added, the later one does the adding.
            found = [node for node in reversed(nodes) if node.name in stage]
            for node in found:
                if node.is_linked:
                    stage[node.name](node)
            nodes = graph.nodes() if found else nodes
        self._graph, self._nodes = graph, nodes

    def __call__(self, *arrays: mx.array) -> list[mx.array]:
        return evaluate(self._graph, self._nodes, arrays)


def evaluate(graph: Graph, nodes: Sequence[Node], arrays: Sequence[mx.array]) -> list[mx.array]:
    known = dict(zip(graph.inputs, arrays, strict=True))

    def read(values: Sequence[Value]) -> list[mx.array]:
        return [known[x] if x.constant is None else x.constant for x in values]

    for node in nodes:
        try:
            results = replayed(node, read(node.inputs))
        except (TypeError, ValueError) as error:
            raise Obstacle(f"an op refuses what MLX accepts ({error})") from None
        for value, x in zip(node.outputs, results, strict=False):
            if (x.shape, x.dtype) != (value.shape, value.dtype):
                raise Obstacle(
                    f"a replay gives {x.dtype} {x.shape} where MLX has {value.dtype} {value.shape}"
                )
            known[value] = x
    # Copies, since `y += 1` would change a constant or an argument that is also a result.
    return list(map(copy.copy, read(graph.outputs)))
