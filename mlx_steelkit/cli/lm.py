"""Run any of mlx-lm's commands, on a patched model if it runs one.

Everything after the command's name goes to mlx-lm, --help included. Commands that write or move
models run unpatched, so that they write exactly what mlx-lm would.
"""

import contextlib
import difflib
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from mlx_steelkit.core.dtypes import dtype_name, is_floating
from mlx_steelkit.core.layers import why_not_dtype
from mlx_steelkit.integrations.patching import patch
from mlx_steelkit.integrations.training import with_fused_loss
from mlx_steelkit.runtime.context import current_route

PATCHED = (
    *("generate", "chat", "server", "lora"),
    *("benchmark", "evaluate", "perplexity", "cache_prompt"),
)
_QUANTIZERS = ("awq", "dwq", "dynamic_quant", "gptq")
COMMANDS = (*PATCHED, "convert", "fuse", *_QUANTIZERS, "manage", "upload", "share")
# What the commands call to get a model, and to give the one that they pass new layers.
_LOADERS = ("load", "sharded_load")
_CONVERTERS = ("linear_to_lora_layers", "load_adapters")


def main(argv: Sequence[str]) -> int:
    usage = f"usage: steelkit lm {{{','.join(COMMANDS)}}} ..."
    if argv[:1] in (["-h"], ["--help"]):
        print(f"{usage}\n\n{__doc__}")
        return 0
    verb = argv[0].replace("-", "_").removeprefix("mlx_lm.") if argv else ""
    if verb not in COMMANDS:
        print(f"{usage}\nsteelkit lm: {_complaint(argv)}", file=sys.stderr)
        return 2
    try:
        command = _module(verb)
        current_route()  # a bad STEELKIT_POLICY is refused before any download
    except (ImportError, ValueError) as error:
        print(f"steelkit lm {verb}: {error}", file=sys.stderr)
        return 1
    if verb not in PATCHED:
        print(f"mlx_steelkit: {verb} runs unpatched, exactly as in mlx-lm", file=sys.stderr)
    changes = {
        name: _patching(getattr(command, name), name in _LOADERS)
        for name in (*_LOADERS, *_CONVERTERS)
        if verb in PATCHED and hasattr(command, name)
    }
    if verb == "lora":
        changes |= {name: with_fused_loss(getattr(command, name)) for name in ("train", "evaluate")}
    with _having(command, changes), _having(sys, {"argv": [f"steelkit lm {verb}", *argv[1:]]}):
        command.main()
    return 0


def _complaint(argv: Sequence[str]) -> str:
    if not argv or argv[0].startswith("-"):
        return "name one of mlx-lm's commands first, as in `steelkit lm chat --model NAME`"
    guesses = difflib.get_close_matches(argv[0].lower(), COMMANDS, n=1)
    return f"mlx-lm has no command {argv[0]!r}." + "".join(f" Did you mean {x}?" for x in guesses)


def _module(verb: str) -> Any:
    if importlib.util.find_spec("mlx_lm") is None:
        raise ImportError("it needs mlx-lm: install mlx_steelkit's [lm] extra")
    try:
        return importlib.import_module(f"mlx_lm.{'quant.' * (verb in _QUANTIZERS)}{verb}")
    except ModuleNotFoundError as error:
        raise ImportError(f"mlx-lm needs {error.name} for this, which is not installed") from error


def _patching(function: Callable[..., Any], returns_it: bool) -> Callable[..., Any]:
    @functools.wraps(function)
    def patching(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        model = result[0] if returns_it else args[0]
        report, obstacle = patch(model), _obstacle(model)
        text = f"nothing will run on the kit, because {obstacle}" if obstacle else report
        print(f"mlx_steelkit: {text}", file=sys.stderr)
        return result

    return patching


def _obstacle(model: nn.Module) -> str | None:
    """What sends every one of the model's calls to stock MLX."""
    route = current_route()
    if route.policy == "stock":
        return 'the policy is "stock"'
    if (chip := route.chip) is None:
        return "this machine has no Apple or Hopper GPU"
    if not (route.session and route.session.chip) and mx.default_device().type is not mx.gpu:
        return "MLX's default device is the CPU"
    floats = filter(is_floating, dict(tree_flatten(model.parameters())).values())
    reasons = [why_not_dtype(name, chip) for name in sorted({dtype_name(x.dtype) for x in floats})]
    return reasons[0] if reasons and all(reasons) else None


@contextlib.contextmanager
def _having(module: Any, attributes: dict[str, Any]) -> Iterator[None]:
    before = {name: getattr(module, name) for name in attributes}
    vars(module).update(attributes)
    try:
        yield
    finally:
        vars(module).update(before)
