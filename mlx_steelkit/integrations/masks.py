"""mlx-lm writes a window out as an array. This keeps the knowledge that it is one."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

# Their masks are causal, with the last query at the last key.
_UNPADDED = ("KVCache", "QuantizedKVCache", "ConcatenateKVCache", "RotatingKVCache")


class Banded(mx.array):
    """A causal mask with a window, or -1 for none. It stays lazy unless something reads it."""

    window: int | None = None  # once it has been changed


def _forgetting(name: str) -> Callable[..., Any]:
    def method(self: Banded, *arguments: Any) -> Any:
        self.window = None
        return getattr(mx.array, name)(self, *arguments)

    return method


for _name in ("setitem", "iand", "ior", "ixor", "iadd", "isub", "imul"):
    setattr(Banded, f"__{_name}__", _forgetting(f"__{_name}__"))


def create_attention_mask(
    h: mx.array, cache: Any = None, window_size: int | None = None, return_array: bool = False
) -> mx.array | str | None:
    from mlx_lm.models import base

    mask = base.create_attention_mask(h, cache, window_size, return_array)
    if not isinstance(mask, mx.array):
        return mask
    if cache is not None:
        kind = type(cache)
        if kind.__module__ != "mlx_lm.models.cache" or kind.__name__ not in _UNPADDED:
            return mask
        if kind.__name__ == "RotatingKVCache":
            if h.shape[1] == 1:  # its keys are out of order
                return mask
            window_size = window_size or cache.max_size
    banded = Banded(mask)
    banded.window = window_size or -1
    return banded


def keywords(mask: mx.array | str | None, queries: int, keys: int) -> dict[str, Any]:
    """The mask, as `scaled_dot_product_attention` best takes it."""
    if isinstance(mask, Banded) and mask.window and mask.shape == (queries, keys):
        return {"mask": "causal", "window_size": mask.window}
    return {"mask": mask}
