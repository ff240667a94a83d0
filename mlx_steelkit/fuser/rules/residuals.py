"""On Metal, a large product leaves its residual to MLX.

Adding it in the kernel would save under 2% of the product's time, and would cost the first use of
another kernel for each tile. Hopper multiplies so much faster than it reads that it does pay there.
"""

import dataclasses

import mlx.core as mx

from mlx_steelkit.families.gemm.ops.layers import linear
from mlx_steelkit.families.gemm.tables import FEW_ROWS
from mlx_steelkit.fuser.graph import Node
from mlx_steelkit.fuser.rules.products import Call
from mlx_steelkit.runtime.context import current_route

_DEEP = 4096  # the saving falls as K grows


@dataclasses.dataclass(frozen=True)
class _Adding(Call):
    def __call__(self, *arrays: mx.array) -> mx.array:
        if (chip := current_route().chip) is None or chip.is_hopper:
            return super().__call__(*arrays)
        call = self.on(arrays)
        keywords = dict(call.keywords)
        add, (residual,) = keywords.pop("epilogue"), keywords.pop("operands")
        return add(linear(*call.args, **keywords), residual)


def of_large_products(node: Node) -> None:
    call = node.function
    if type(call) is not Call or call.op is not linear or "epilogue" not in call.keywords:
        return
    names = [step.name for step in call.keywords["epilogue"].steps]
    x = node.inputs[0]
    is_large = x.shape[-1] >= _DEEP and x.size > FEW_ROWS * x.shape[-1]
    if is_large and names == ["Argument", "Argument", "Add"]:
        node.function = _Adding(call.op, call.args, call.keywords)
