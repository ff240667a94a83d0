"""Run mlx-lm's generate, chat, server or lora command on a patched model.

Everything after the command's name goes to mlx-lm, --help included.
"""

import contextlib
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mlx_steelkit.integrations.patching import patch
from mlx_steelkit.integrations.training import with_fused_loss

COMMANDS = ("generate", "chat", "server", "lora")
# What the commands call to get a model, and to give the one that they pass new layers.
_LOADERS = ("load", "sharded_load")
_CONVERTERS = ("linear_to_lora_layers", "load_adapters")


def main(argv: Sequence[str]) -> int:
    if not argv or argv[0] not in COMMANDS:
        wants_help = argv[:1] in (["-h"], ["--help"])
        usage = f"usage: steelkit lm {{{','.join(COMMANDS)}}} ...\n\n{__doc__}"
        print(usage, file=sys.stdout if wants_help else sys.stderr)
        return 0 if wants_help else 2
    if importlib.util.find_spec("mlx_lm") is None:
        print("steelkit lm: it needs mlx-lm: install mlx_steelkit's [lm] extra", file=sys.stderr)
        return 1
    command = importlib.import_module(f"mlx_lm.{argv[0]}")
    changes = {
        name: _patching(getattr(command, name), name in _LOADERS)
        for name in (*_LOADERS, *_CONVERTERS)
        if hasattr(command, name)
    }
    if command.__name__ == "mlx_lm.lora":
        changes |= {name: with_fused_loss(getattr(command, name)) for name in ("train", "evaluate")}
    with _having(command, changes), _having(sys, {"argv": [f"steelkit lm {argv[0]}", *argv[1:]]}):
        command.main()
    return 0


def _patching(function: Callable[..., Any], returns_it: bool) -> Callable[..., Any]:
    @functools.wraps(function)
    def patching(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        print(f"mlx_steelkit: {patch(result[0] if returns_it else args[0])}", file=sys.stderr)
        return result

    return patching


@contextlib.contextmanager
def _having(module: Any, attributes: dict[str, Any]) -> Iterator[None]:
    before = {name: getattr(module, name) for name in attributes}
    vars(module).update(attributes)
    try:
        yield
    finally:
        vars(module).update(before)
