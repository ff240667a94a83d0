"""The rules. Each gets a node, and either leaves it alone or replaces one value with an equal one.

A rule never removes anything: a node goes when nothing reads it. Rules ask that an intermediate
has one reader only so that nothing is computed twice.
"""

from collections.abc import Callable

from mlx_steelkit.fuser.graph import Node
from mlx_steelkit.fuser.rules import (
    attention,
    convolutions,
    epilogues,
    experts,
    gates,
    linears,
    lora,
    norms,
    products,
    reshapes,
    residuals,
    rope,
    softmax,
    top_k,
    unsorting,
    weighted_sum,
)
from mlx_steelkit.tracer.graph import RESHAPES

# In order. Each stage is a table of rules, by the name of the node at which they start.
STAGES: tuple[dict[str, Callable[[Node], None]], ...] = (
    {"Divide": softmax.spelled_out},
    {"Concatenate": rope.spelled_out},
    {"RoPE": rope.queries_and_keys, "ArgPartition": top_k.router},
    {"Softmax": attention.by_hand, "ScaledDotProductAttention": attention.from_primitive},
    {
        "Matmul": products.dense,
        "AddMM": products.dense,
        "QuantizedMatmul": products.quantized,
        "GatherMM": experts.dense,
        "GatherQMM": experts.quantized,
        "Convolution": convolutions.patches,
    },
    {"Product": products.added_bias},
    {"Product": experts.added_bias},
    {"Gather": unsorting.few_rows},
    {"Reduce": weighted_sum.of_experts},
    {"Product": lora.low_rank_update, "Gather": experts.weigh_before_unsorting},
    {"Product": gates.meeting_products},
    {"Product": epilogues.tail},
    {"Product": linears.shared_input},
    dict.fromkeys(("Product", "Fused"), norms.before_layers),
    {"Multiply": norms.spelled_out},
    {"Fused": residuals.of_large_products},
    dict.fromkeys((*RESHAPES, "Transpose"), reshapes.merged),
    {"Fused": linears.as_they_are_read},
)
