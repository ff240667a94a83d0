"""MLX's dtypes by name. Plans and programs hold the names, which are stable across processes."""

import mlx.core as mx

_SHORT_NAMES = {
    **dict.fromkeys(("bf16", "bfloat"), "bfloat16"),
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    **dict.fromkeys(("fp32", "f32", "float"), "float32"),
}


def dtype_name(dtype: mx.Dtype) -> str:
    return str(dtype).rpartition(".")[2]


def dtype_named(name: str) -> mx.Dtype:
    return mx.bool_ if name == "bool" else getattr(mx, name)


def canonical_dtype_name(text: str) -> str:
    """MLX's name for a dtype as people write it: "BF16", "half" or "mx.float32"."""
    name = text.strip().lower().rpartition(".")[2]
    return _SHORT_NAMES.get(name, name)


def is_floating(x: mx.array) -> bool:
    return mx.issubdtype(x.dtype, mx.floating)
