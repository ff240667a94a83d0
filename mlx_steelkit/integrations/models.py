"""Finds, loads and quantizes mlx-lm models, for the commands that take --model."""

import importlib.util
import json
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map

from mlx_steelkit.core.dtypes import canonical_dtype_name, dtype_name, dtype_named, is_floating
from mlx_steelkit.core.operands import ITEM_BYTES
from mlx_steelkit.core.quantized import Format, format_of

_FILES = ["*.json", "model*.safetensors", "*.model", "*.tiktoken", "*.txt", "*.jinja"]
_CONTEXT_KEYS = (
    *("max_position_embeddings", "n_positions", "n_ctx", "max_seq_len", "max_sequence_length"),
    *("max_context_length", "model_max_length", "seq_length"),
)
# What a model's code raises for a config that it does not fit.
CONFIG_ERRORS = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    TypeError,
    ValueError,
)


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
    folder = locate(name)

    import mlx_lm

    try:
        model, tokenizer, *_ = mlx_lm.load(str(folder), lazy=lazy)
    except (*CONFIG_ERRORS, OSError, RuntimeError) as error:
        raise ValueError(f"mlx-lm cannot load {name}: {error!r}") from error
    return model, tokenizer


def locate(name: str, config_only: bool = False) -> Path:
    """The model's folder. A hub name is downloaded first."""
    if importlib.util.find_spec("mlx_lm") is None:
        raise ImportError("loading a model needs mlx-lm: install mlx_steelkit's [lm] extra")
    folder = _folder(name, ["config.json"] if config_only else _FILES)
    if not (folder / "config.json").is_file():
        raise ValueError(f"{name} is not a model: it has no config.json")
    return folder


def _folder(name: str, files: list[str]) -> Path:
    path = Path(name).expanduser()
    if name and path.is_dir():
        return path
    if path.name == "config.json" and path.is_file():
        return path.parent
    if not name or name.startswith((".", "/", "~")) or path.exists():
        raise ValueError(f"the model {name!r} is not a folder")

    from huggingface_hub import errors, snapshot_download

    repository = name.strip().removeprefix("https://huggingface.co/").rstrip("/")
    try:
        return Path(snapshot_download(repository, allow_patterns=files))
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


def config_in(folder: Path) -> dict[str, Any]:
    from mlx_lm.utils import load_config

    try:
        config = load_config(folder)
    except (TypeError, ValueError) as error:
        raise ValueError(f"mlx-lm cannot read {folder / 'config.json'}: {error}") from error
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise ValueError(f"{folder / 'config.json'} names no model_type")
    return config


def _setting(config: dict[str, Any], *keys: str) -> Any:
    """A multimodal model keeps its language model's settings one level down."""
    levels = [each for each in (config.get("text_config"), config) if isinstance(each, dict)]
    return next((level[key] for level in levels for key in keys if level.get(key)), None)


def context_limit(config: dict[str, Any]) -> int | None:
    """The most tokens that the model takes, if its config says."""
    limit = _setting(config, *_CONTEXT_KEYS)
    return limit if isinstance(limit, int) and limit > 0 else None


def load_weights(folder: Path) -> nn.Module:
    """The model with its weights unread, and no tokenizer."""
    from mlx_lm.utils import load_model

    try:
        return load_model(folder, lazy=True)[0]
    except (*CONFIG_ERRORS, OSError, RuntimeError) as error:
        raise ValueError(f"mlx-lm cannot load {folder}: {error!r}") from error


def from_config(config: dict[str, Any], format: Format | None = None) -> nn.Module:
    """The model that mlx-lm would load, with placeholders for weights.

    `format` settles a quantization that the config only names.
    """
    from mlx_lm.utils import _get_classes

    if "model_file" in config:
        raise ValueError("the model brings its own code, which steelkit does not run")
    quantization = config.get("quantization")
    if not quantization and not format and (other := _setting(config, "quantization_config")):
        raise ValueError(
            f"only the weights tell what mlx-lm makes of the quantization_config "
            f"{json.dumps(other)[:80]}. Give a folder with the weights, or a format, as in --bits 4"
        )
    try:
        model_class, arguments_class = _get_classes(config)
        model = model_class(arguments_class.from_dict(config))
        dtype = canonical_dtype_name(str(_setting(config, "dtype", "torch_dtype")))
        cast(model, dtype if dtype in ITEM_BYTES else "bfloat16")
        if quantization:
            sizes = quantization["bits"], quantization["group_size"]
            usual = format_of("config", quantization.get("mode", "affine"), *sizes)
            _quantize(model, usual, quantization)
    except CONFIG_ERRORS as error:
        raise ValueError(f"mlx-lm cannot build a model from this config: {error!r}") from error
    return model.eval()


def blank_weights(model: nn.Module) -> None:
    """Each parameter becomes a view of one zero, so that evaluating it reads and takes nothing."""
    model.update(
        tree_map(lambda x: mx.broadcast_to(mx.array(0, x.dtype), x.shape), model.parameters())
    )


def cast(model: nn.Module, dtype: str) -> None:
    """Lazily. As in mlx-lm, a model may keep some parameters in float32."""
    may_cast = getattr(model, "cast_predicate", None) or (lambda _: True)
    floats = dict(tree_flatten(model.parameters())).items()
    found = [(path, x) for path, x in floats if is_floating(x) and may_cast(path)]
    model.load_weights([(path, x.astype(dtype_named(dtype))) for path, x in found], strict=False)


def weight_bytes(model: nn.Module) -> int:
    return sum(x.nbytes for x in dict(tree_flatten(model.parameters())).values())


def describe_weights(model: nn.Module) -> str:
    """The dtype and format of most of its linear layers, such as "bfloat16 affine4g64"."""
    kinds = Counter((layer.dtype, layer.format) for layer in linear_layers(model))
    return " ".join(str(x) for kind, _ in kinds.most_common(1) for x in kind if x) or "no linears"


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
    _quantize(model, format, {})
    if not any(layer.format for layer in linear_layers(model)):
        raise ValueError(f"no linear layer's inputs are whole groups of {format.group}")


def _quantize(model: nn.Module, format: Format, by_path: dict[str, Any]) -> None:
    """A config's entry for a layer comes first, and then the model's own wishes."""
    wishes = getattr(model, "quant_predicate", None) or (lambda *_: True)

    def choice(path: str, module: nn.Module) -> Any:
        if not hasattr(module, "to_quantized"):
            return False
        if path in by_path:
            return by_path[path]
        return module["weight"].shape[-1] % format.group == 0 and wishes(path, module)

    nn.quantize(model, format.group, format.bits, mode=format.mode, class_predicate=choice)


def narrow_float32(model: nn.Module) -> None:
    model.set_dtype(mx.bfloat16, predicate=lambda dtype: dtype == mx.float32)
