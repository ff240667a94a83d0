"""LoRA: `x @ w.T + scale * (x @ a) @ b`, with the last product inside the first."""

import mlx.core as mx

from mlx_steelkit.families.gemm.ops.dense import matmul
from mlx_steelkit.families.gemm.ops.layers import linear
from mlx_steelkit.fuser.graph import Node, Value, replace
from mlx_steelkit.fuser.rules.products import Call
from mlx_steelkit.fuser.views import FLOATS, cast, reshape, scaling, swapped, times

# The update uses no matrix instructions. Past these it is better as a product of its own, which
# the main product's epilogue adds.
MAX_RANK, MAX_ROWS = 64, 32


def low_rank_update(node: Node) -> None:
    y, call = node.output, Call.of(node)
    addition = y.only_reader
    if call.op is not linear or not addition or addition.name != "Add":
        return
    if call.keywords.keys() & {"indices", "lora"} or y.size > MAX_ROWS * y.shape[-1]:
        return
    update, scale = addition.inputs[addition.inputs[0] is y], 1.0
    while update.only_reader and (step := _unscaled(update)):
        update, scale = step[0], scale * step[1]
    if not (update.only_reader and (product := update.made_by("Product"))):
        return

    low = Call.of(product)
    if low.op not in (linear, matmul) or any(low.keywords.values()):
        return
    x_a, b = low.args
    if not isinstance(b, Value) or len(b.shape) != 2:
        return
    rank = x_a.shape[-1]
    if rank > MAX_RANK or rank >= min(call.args[0].shape[-1], y.shape[-1]):
        return
    if scale != 1 and x_a.dtype == mx.float16:  # it could leave the range where the update does not
        x_a = cast(x_a, mx.float32)
    lora = times(reshape(x_a, (*y.shape[:-1], rank)), scale), b if low.op is matmul else swapped(b)
    replace(addition.output, call.with_keywords(lora=lora).value(y.shape, y.dtype))


def _unscaled(value: Value) -> tuple[Value, float] | None:
    if (maker := value.made_by("AsType")) and maker.inputs[0].dtype in FLOATS:
        return maker.inputs[0], 1.0
    return scaling(value.maker)
