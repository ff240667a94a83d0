"""MLX's steel architecture as components: drop-in ops, and a simulator for Metal kernels."""

import typing as _typing

try:
    import mlx.core as _core  # noqa: F401
except ImportError as _error:
    raise ImportError(
        f"mlx_steelkit needs an MLX back end, and none loaded ({_error}). On Linux, install "
        "mlx_steelkit with its [cpu] extra, or with [cuda] for an NVIDIA GPU."
    ) from _error

from mlx_steelkit import sim
from mlx_steelkit.core.errors import FallbackWarning, UnsupportedError
from mlx_steelkit.core.quantized import Quantized
from mlx_steelkit.core.schedule import Tile
from mlx_steelkit.families.attention.flex.block_mask import (
    BlockMask,
    and_masks,
    create_block_mask,
    or_masks,
)
from mlx_steelkit.families.attention.ops import (
    flex_attention,
    paged_attention,
    scaled_dot_product_attention,
)
from mlx_steelkit.families.gemm.linears.ops import linears
from mlx_steelkit.families.gemm.ops.dense import addmm, matmul
from mlx_steelkit.families.gemm.ops.layers import gated_linear, linear
from mlx_steelkit.families.gemm.ops.loss import linear_cross_entropy
from mlx_steelkit.families.gemm.ops.moe import moe
from mlx_steelkit.families.gemm.ops.quantized import gather_qmm, quantized_matmul
from mlx_steelkit.families.gemm.ops.sparse import block_masked_mm, gather_mm, segmented_mm
from mlx_steelkit.integrations.patching import PatchReport, patch, unpatch
from mlx_steelkit.runtime.context import explain, policy, profile, simulate
from mlx_steelkit.runtime.custom import kernel
from mlx_steelkit.runtime.plan import Plan

if _typing.TYPE_CHECKING:
    from mlx_steelkit.fuser.function import compile

__version__ = "0.1.0"

__all__ = [
    "BlockMask",
    "FallbackWarning",
    "PatchReport",
    "Plan",
    "Quantized",
    "Tile",
    "UnsupportedError",
    "addmm",
    "and_masks",
    "block_masked_mm",
    "compile",
    "create_block_mask",
    "explain",
    "flex_attention",
    "gated_linear",
    "gather_mm",
    "gather_qmm",
    "kernel",
    "linear",
    "linear_cross_entropy",
    "linears",
    "matmul",
    "moe",
    "or_masks",
    "paged_attention",
    "patch",
    "policy",
    "profile",
    "quantized_matmul",
    "scaled_dot_product_attention",
    "segmented_mm",
    "sim",
    "simulate",
    "unpatch",
]


def __dir__() -> list[str]:
    return [*globals(), "compile"]


def __getattr__(name: str) -> _typing.Any:
    if name == "compile":  # it needs mlx.nn
        from mlx_steelkit.fuser.function import compile

        return compile
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
