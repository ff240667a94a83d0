"""The disk cache: one folder per kind of entry, and entries that appear whole or not at all."""

import atexit
import contextlib
import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


def root() -> Path:
    """Where the cache lives: STEELKIT_CACHE_DIR, or the platform's cache folder."""
    if chosen := os.environ.get("STEELKIT_CACHE_DIR"):
        # Unlike Path's, this leaves a leading ~ alone if it names no user.
        return Path(os.path.expanduser(chosen)).absolute()
    import platformdirs

    return platformdirs.user_cache_path("mlx_steelkit")


def folder(kind: str) -> Path:
    """A writable folder for `kind`. Under a read-only home it lasts as long as the process."""
    path = root() / kind
    with contextlib.suppress(OSError):
        path.mkdir(parents=True, exist_ok=True)
    if not (path.is_dir() and os.access(path, os.W_OK)):
        path = _process_root() / kind
        path.mkdir(exist_ok=True)
    return path


def digest(*parts: object) -> str:
    """A file name for everything that an entry depends on."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@contextlib.contextmanager
def publishing(path: Path) -> Iterator[Path]:
    """Yields a scratch file, and renames it to `path` if the block ends normally."""
    handle, name = tempfile.mkstemp(dir=path.parent, prefix=".", suffix=".tmp")
    os.close(handle)
    scratch = Path(name)
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def loadable(library: Path) -> str:
    """A name for the dynamic loader, which would expand $LIB or $ORIGIN in a path."""
    if "$" not in str(library):
        return str(library)
    link = _process_root() / library.name
    with contextlib.suppress(FileExistsError):
        link.symlink_to(library)
    return str(link)


@functools.cache
def _process_root() -> Path:
    path = Path(tempfile.mkdtemp(prefix="steelkit-"))
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    return path
