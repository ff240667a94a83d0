"""A convolution whose windows do not overlap is a product with the patches of its input."""

import math

from mlx_steelkit.families.gemm.ops.layers import linear
from mlx_steelkit.fuser.graph import Node
from mlx_steelkit.fuser.rules.products import Call, install, is_eligible
from mlx_steelkit.fuser.views import reshape, sliced, transpose


def patches(node: Node) -> None:
    (x, w), (strides, low, high, *dilations, groups, is_flipped) = node.inputs, node.arguments
    window, counts = w.shape[1:-1], node.output.shape[1:-1]
    is_dilated = any(step != 1 for each in dilations for step in each)
    if any((*low, *high)) or is_dilated or groups != 1 or is_flipped or not is_eligible(node):
        return
    axes = list(zip(window, strides, counts, strict=True))
    if not node.output.size or any(size not in (1, stride) for size, stride, _ in axes):
        return

    used = [slice(0, n * stride, stride // size) for size, stride, n in axes]
    x = sliced(x, [slice(None), *used, slice(None)])
    depth, rank = math.prod(w.shape[1:]), 2 * len(window) + 2
    # (N, H, h, W, w, C) to (N, H, W, h, w, C)
    x = reshape(x, (x.shape[0], *[each for size, _, n in axes for each in (n, size)], x.shape[-1]))
    x = transpose(x, [0, *range(1, rank - 1, 2), *range(2, rank - 1, 2), rank - 1])
    rows = reshape(x, (*node.output.shape[:-1], depth))
    install(node, Call(linear, (rows, reshape(w, (w.shape[0], depth)))))
