"""Finds, loads and quantizes mlx-lm models, for the commands that take --model."""

import importlib.util
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlx_steelkit.core.dtypes import dtype_name, is_floating
from mlx_steelkit.core.quantized import Format, format_of

_FILES = ["*.json", "model*.safetensors", "*.model", "*.tiktoken", "*.txt", "*.jinja"]


class OfflineError(ConnectionError):
    """The model is not in the local cache, and the hub cannot be reached."""


class Layer(NamedTuple):
    outputs: int
    inputs: int
    dtype: str
    bias: bool
    format: Format | None


def load(name: str, lazy: bool = False) -> tuple[nn.Module, Any]:
    """The model and its tokenizer, from a folder or a hub name."""
    if importlib.util.find_spec("mlx_lm") is None:
        raise ImportError("loading a model needs mlx-lm: install mlx_steelkit's [lm] extra")
    folder = _locate(name)
    if not (folder / "config.json").is_file():
        raise ValueError(f"{name} is not a model: it has no config.json")

    import mlx_lm

    try:
        model, tokenizer, *_ = mlx_lm.load(str(folder), lazy=lazy)
    except (KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"mlx-lm cannot load {name}: {error!r}") from error
    return model, tokenizer


def _locate(name: str) -> Path:
    path = Path(name).expanduser()
    if name and path.is_dir():
        return path
    if not name or name.startswith((".", "/", "~")) or path.exists():
        raise ValueError(f"the model {name!r} is not a folder")

    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=_FILES))
    except errors.HFValidationError as error:
        raise ValueError(f"the model {name!r} is neither a folder nor a hub name") from error
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        # The hub reports some refusals as a missing local copy, caused by the refusal.
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if response is None:
            raise OfflineError(f"No network: {name} cannot be downloaded") from error
        raise ValueError(
            f"the model {name!r} is not a folder, and the hub answers {response.status_code} for it"
        ) from error


def linear_layers(model: nn.Module) -> list[Layer]:
    """Each product that `patch` would take."""
    modules = model.modules()
    found: list[Any] = [m for m in modules if isinstance(m, nn.Linear | nn.QuantizedLinear)]
    if found and "lm_head" not in model:
        found += [m for m in modules if isinstance(m, nn.Embedding | nn.QuantizedEmbedding)]

    # Only affine scales have a floating dtype. A norm's weights tell what the others work in.
    floats = [x for x in dict(tree_flatten(model.parameters())).values() if is_floating(x)]
    usual = floats[0].dtype if floats else mx.bfloat16
    layers = []
    for module in found:
        (outputs, inputs), format = module["weight"].shape, None
        if "scales" in module:
            format = format_of("patch", module.mode, module.bits, module.group_size)
            inputs = inputs * 32 // format.bits
        values = module.get("scales", module["weight"])
        dtype = dtype_name(values.dtype if is_floating(values) else usual)
        layers.append(Layer(outputs, inputs, dtype, "bias" in module, format))
    return layers


def quantize(model: nn.Module, format: Format) -> None:
    """In place, and lazily. As in mlx-lm, a layer whose inputs are not whole groups stays dense."""
    if any(layer.format for layer in linear_layers(model)):
        raise ValueError("the model is quantized already")

    def has_whole_groups(_: str, module: nn.Module) -> bool:
        return hasattr(module, "to_quantized") and module["weight"].shape[-1] % format.group == 0

    nn.quantize(
        model, format.group, format.bits, mode=format.mode, class_predicate=has_whole_groups
    )
    if not any(layer.format for layer in linear_layers(model)):
        raise ValueError(f"no linear layer's inputs are whole groups of {format.group}")


def narrow_float32(model: nn.Module) -> None:
    model.set_dtype(mx.bfloat16, predicate=lambda dtype: dtype == mx.float32)
