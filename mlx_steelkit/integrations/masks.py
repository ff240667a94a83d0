"""mlx-lm writes windows and padding out as arrays. This keeps the knowledge of what they are."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from mlx_steelkit.integrations import lookups
from mlx_steelkit.integrations.guards import Guard, Guarded, Unfamiliar
from mlx_steelkit.integrations.library import is_unmodified, require_unmodified

# Their masks are causal, with the last query at the last key.
_UNPADDED = ("KVCache", "QuantizedKVCache", "ConcatenateKVCache", "RotatingKVCache")
_PADDED = "BatchKVCache"  # likewise, and it hides each batch's first keys


class Banded(mx.array):
    """A causal mask with a window, or -1 for none. It stays lazy unless something reads it."""

    window: int | None = None  # once it has been changed


class Padded(Banded):
    """The same for each batch, within its range of keys."""

    key_ranges: mx.array


def _forgetting(name: str) -> Callable[..., Any]:
    def method(self: Banded, *arguments: Any) -> Any:
        self.window = None
        return getattr(mx.array, name)(self, *arguments)

    return method


for _name in vars(mx.array):
    if _name == "__setitem__" or (_name[:3] == "__i" and f"__{_name[3:]}" in vars(mx.array)):
        setattr(Banded, _name, _forgetting(_name))


@Guarded
def _mask_maker(guard: Guard) -> str:
    """The class of mlx-lm's whose unmodified `make_mask` a cache has."""
    bound = lookups.attribute(guard, guard.root, "make_mask")
    if not guard.test("getattr({}, '__self__', None) is {}", bound, guard.root):
        raise Unfamiliar("its make_mask is not its own method")
    function = guard.read("getattr({}, '__func__', None)", bound)
    name = getattr(function.value, "__qualname__", "").partition(".")[0]
    require_unmodified(guard, function, f"{name}.make_mask")
    return name


def create_attention_mask(
    helper: Callable[..., Any],
    h: mx.array,
    cache: Any = None,
    window_size: int | None = None,
    return_array: bool = False,
) -> mx.array | str | None:
    """`helper` is mlx-lm's own."""
    mask = helper(h, cache, window_size, return_array)
    if type(mask) is not mx.array or not is_unmodified(helper):
        return mask
    maker = None
    if cache is not None:
        if (maker := _mask_maker(cache)) not in (*_UNPADDED, _PADDED) or not cache:
            return mask
        if maker == "RotatingKVCache":
            if h.shape[1] == 1:  # its keys are out of order
                return mask
            window_size = window_size or cache.max_size
    if window_size is not None and (type(window_size) is not int or window_size < 1):
        return mask
    if maker != _PADDED:
        banded = Banded(mask)
    elif (key_ranges := _key_ranges(cache.left_padding, mask)) is None:
        return mask
    else:
        banded = Padded(mask)
        banded.key_ranges = key_ranges
    banded.window = window_size or -1
    return banded


def _key_ranges(padding: Any, mask: mx.array) -> mx.array | None:
    if type(padding) is not mx.array or padding.dtype != mx.int32 or padding.ndim != 1:
        return None
    return mx.stack([padding, mx.full(padding.shape, mask.shape[-1], mx.int32)], 1)


def is_usual(mask: Any, dtype: mx.Dtype) -> bool:
    """Whether code that writes out the scores of grouped heads reads it as the kit's op does."""
    if not isinstance(mask, mx.array):
        return mask is None or mask == "causal"
    is_for_all_heads = mask.ndim <= 2 or (mask.ndim == 4 and mask.shape[1] == 1)
    return is_for_all_heads and mask.dtype in (mx.bool_, dtype)


def keywords(mask: mx.array | str | None, batch: int, queries: int, keys: int) -> dict[str, Any]:
    """The mask, as `scaled_dot_product_attention` best takes it."""
    if isinstance(mask, Banded) and mask.window:
        band = {"mask": "causal", "window_size": mask.window}
        if mask.shape == (queries, keys):
            return band
        if isinstance(mask, Padded) and mask.shape == (batch, 1, queries, keys):
            return band | {"key_ranges": mask.key_ranges}
    return {"mask": mask}
