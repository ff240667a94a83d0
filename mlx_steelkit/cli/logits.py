"""How far a patched model's logits are from stock's."""

import mlx.core as mx

from mlx_steelkit.cli.terminal import Report

# Relative to stock's logits, in the 2-norm. Rounding to bfloat16 alone gives about 2%.
MAX_LOGIT_ERROR = 0.1


def logit_error(kit: mx.array, stock: mx.array) -> Report:
    """Both have a row for each step."""
    kit, stock = kit.astype(mx.float32), stock.astype(mx.float32)
    if not mx.all(stock < mx.inf):
        raise ValueError(
            "the unpatched model's logits hold NaN or infinity, so nothing can be compared. "
            "If the model is in float16, it may overflow: convert it to bfloat16"
        )
    # A model may rule a token out with a logit of -inf.
    is_ruled_out = mx.isneginf(kit) & mx.isneginf(stock)
    difference, scale = mx.where(is_ruled_out, 0, kit - stock), mx.where(is_ruled_out, 0, stock)
    return {
        "relative": float(mx.linalg.norm(difference) / mx.linalg.norm(scale)),
        "largest": float(mx.abs(difference).max()),
        "scale": float(mx.abs(scale).max()),
        "same_tokens": int(mx.sum(mx.equal(kit.argmax(-1), stock.argmax(-1)))),
    }
