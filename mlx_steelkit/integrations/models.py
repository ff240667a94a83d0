"""Finds and loads mlx-lm models, for the commands that take --model."""

import importlib.util
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn

_FILES = ["*.json", "model*.safetensors", "*.model", "*.tiktoken", "*.txt", "*.jinja"]


class OfflineError(ConnectionError):
    """The model is not in the local cache, and the hub cannot be reached."""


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


def dense_layers(model: nn.Module) -> list[tuple[mx.array, bool]]:
    """The weight of each product that `patch` would take, and whether it has a bias."""
    modules = model.modules()
    layers = [(each.weight, "bias" in each) for each in modules if isinstance(each, nn.Linear)]
    if layers and "lm_head" not in model:
        layers += [(each.weight, False) for each in modules if isinstance(each, nn.Embedding)]
    return layers


def narrow_float32(model: nn.Module) -> None:
    model.set_dtype(mx.bfloat16, predicate=lambda dtype: dtype == mx.float32)
