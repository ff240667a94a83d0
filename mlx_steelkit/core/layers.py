"""Which layers a chip has, and the limits that hold for every kernel on them."""

from mlx_steelkit.core.chips import Chip
from mlx_steelkit.core.operands import ITEM_BYTES
from mlx_steelkit.core.schedule import Layer

# Kernels count rows, columns, K and tiles in int32, and step a little past the last one.
MAX_EXTENT = 2**31 - 2**24
METAL_BUFFERS = 31


def why_no_layer(layer: Layer, chip: Chip | None) -> str | None:
    """None if `chip` can run the layer's kernels."""
    if layer == "hopper":
        return None if chip and chip.is_hopper else "needs an H100 or H200, and MLX's CUDA back end"
    if chip is None or chip.is_hopper:
        return "needs an Apple GPU"
    return chip.why_no_nax if layer == "nax" else None


def why_not_dtype(dtype: str, chip: Chip) -> str | None:
    """None if some layer of `chip` multiplies operands of this dtype."""
    if dtype not in ITEM_BYTES:
        return f"no kit kernel takes {dtype}"
    if chip.is_hopper and ITEM_BYTES[dtype] != 2:
        return f"the hopper layer takes float16 and bfloat16, not {dtype}"
    return None


def layers_by_precision(dtype: str, chip: Chip) -> list[Layer]:
    """Those that multiply this dtype as exactly as MLX would, best first."""
    if chip.is_hopper:
        return ["hopper"]
    takes_nax = chip.why_no_nax is None and (ITEM_BYTES[dtype] == 2 or chip.tf32)
    return ["nax", "steel"] if takes_nax else ["steel"]
