"""Print the folder in which <steelkit/...> resolves, for a compiler's -I or for Xcode."""

import argparse
import contextlib
import os
import sys
from pathlib import Path

from mlx_steelkit.cli.terminal import Report, Terminal
from mlx_steelkit.codegen import includes
from mlx_steelkit.core import cache


def configure(parser: argparse.ArgumentParser) -> None:
    """It takes no arguments of its own."""


def run(arguments: argparse.Namespace, terminal: Terminal) -> Report:
    folder = includes.installed_folder() or _linked_checkout()
    if not arguments.json:
        # The very bytes of the path, since a shell will substitute them.
        sys.stdout.buffer.write(os.fsencode(folder) + b"\n")
        sys.stdout.flush()
    return {"include_dir": str(folder)}


def _linked_checkout() -> Path:
    """A checkout has no folder named steelkit, so the cache gets one, made of links."""
    families = {name.partition("/")[0] for name in includes.metal_headers()} | {"hopper"}
    targets = {family: includes.header_path(f"{family}/") for family in families}
    # Not cache.folder(): under a read-only home that one vanishes with the process.
    folder = cache.root().absolute() / "include" / cache.digest(str(targets["core"]))
    (folder / "steelkit").mkdir(parents=True, exist_ok=True)
    for family, target in targets.items():
        with contextlib.suppress(FileExistsError):
            (folder / "steelkit" / family).symlink_to(target, target_is_directory=True)
    return folder
