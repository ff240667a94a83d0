"""A run of views that keep the elements' order becomes one, since each costs the host time."""

from mlx_steelkit.fuser.graph import Node, replace
from mlx_steelkit.fuser.views import is_reshape, reshape, unreshaped


def merged(node: Node) -> None:
    if is_reshape(node) and is_reshape(node.inputs[0].maker):
        replace(node.output, reshape(unreshaped(node.output), node.output.shape))
