"""MLX's dtypes by name. Plans and programs hold the names, which are stable across processes."""

import mlx.core as mx


def dtype_name(dtype: mx.Dtype) -> str:
    return str(dtype).rpartition(".")[2]


def dtype_named(name: str) -> mx.Dtype:
    return mx.bool_ if name == "bool" else getattr(mx, name)


def is_floating(x: mx.array) -> bool:
    return mx.issubdtype(x.dtype, mx.floating)
