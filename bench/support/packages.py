"""Imports the model files of the packages in bench/packages.txt."""

import importlib
import importlib.util
import sys
from typing import Any

WHISPER = "mlx_whisper.whisper"
BERT = "mlx_embeddings.models.bert"
QWEN3_VL = "mlx_vlm.models.qwen3_vl_moe"
FLUX = "mflux.models.flux.model.flux_transformer"


def imported(name: str) -> Any:
    """Skips the package's own `__init__`, which would import PyTorch, Numba or OpenCV."""
    package = name.partition(".")[0]
    if package not in sys.modules:
        if (spec := importlib.util.find_spec(package)) is None:
            raise ImportError(f"{package} is needed: pip install --no-deps -r bench/packages.txt")
        sys.modules[package] = importlib.util.module_from_spec(spec)
    return importlib.import_module(name)
