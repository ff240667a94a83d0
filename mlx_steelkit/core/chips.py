"""Chips: what a name or an architecture string says about a GPU."""

import functools
import os
import platform
import re
from dataclasses import dataclass
from typing import Literal

import mlx.core as mx

Size = Literal["phone", "base", "pro", "max", "ultra", "unknown", "hopper"]

DEFAULT_MACOS = "26.2"
MLX_VERSION: str = vars(mx)["__version__"]  # MLX's type stubs leave it out

# GPU cores of a typical part. They only set how far a small problem is split.
_CORES: dict[Size, int] = {
    "phone": 6,
    "base": 10,
    "pro": 20,
    "max": 40,
    "ultra": 80,
    "unknown": 10,
    "hopper": 132,
}
_SIZE_BY_SUFFIX: dict[str, Size] = {"": "base", "-pro": "pro", "-max": "max", "-ultra": "ultra"}
# Pro and Max parts share the letter s.
_SIZE_BY_LETTER: dict[str, Size] = {"p": "phone", "g": "base", "s": "pro", "c": "max", "d": "ultra"}
_M1_GENERATION = 13


@dataclass(frozen=True)
class Chip:
    name: str
    size: Size
    cores: int
    generation: int = 0
    macos: tuple[int, int] = (0, 0)
    tf32: bool = True  # float32 operands may lose precision in neural accelerators
    # A Metal grid counts threads in int32. Past this many, threadgroups take several tiles each.
    max_threadgroups: int = 2**20

    @property
    def is_hopper(self) -> bool:
        return self.size == "hopper"

    @property
    def why_no_nax(self) -> str | None:
        """None where the neural accelerators can be used."""
        first = 18 if self.size == "phone" else 17
        if self.size in ("hopper", "unknown") or self.generation < first:
            return f"{self.name} is not known to have neural accelerators"
        if self.macos < (26, 2):
            return "neural accelerators need macOS 26.2, not {}.{}".format(*self.macos)
        return None


def parse_chip(name: str, macos: str | None = None) -> Chip:
    """A chip from "m3-max", "Apple M3 Max", "H100", or an architecture such as "applegpu_g16s"."""
    text = _canonical(name) if isinstance(name, str) else ""
    version = parse_macos(DEFAULT_MACOS if macos is None else macos)
    if text in ("h100", "h200", "sm_90"):
        return Chip(text, "hopper", _CORES["hopper"])
    size: Size
    if found := re.fullmatch(r"m([1-9]\d?)(|-pro|-max|-ultra)", text):
        size, generation = _SIZE_BY_SUFFIX[found[2]], _M1_GENERATION + int(found[1]) - 1
    elif found := re.fullmatch(r"a(1[4-9]|[2-9]\d)(|-pro)", text):
        size, generation = "phone", int(found[1]) - 1
    elif found := re.fullmatch(r"applegpu_g(\d+)([a-z])", text):
        size, generation = _SIZE_BY_LETTER.get(found[2], "unknown"), int(found[1])
    elif re.fullmatch(r"unknown|(applegpu|air64)_\w+", text):
        size, generation = "unknown", 0
    else:
        raise ValueError(
            f"chip must be m1 to m5 (alone or with -pro, -max or -ultra), a14 to a19, h100, h200 "
            f"or an architecture such as applegpu_g16s, not {name!r}"
        )
    return Chip(text, size, _CORES[size], generation, version, _mlx_allows_tf32())


def _canonical(name: str) -> str:
    """Without a maker's name or a card's variant, and with one hyphen before a size."""
    text = name.strip().lower()
    if found := re.fullmatch(r"(?:apple[-_ ]*)?([ma]\d+)[-_ ]*(pro|max|ultra)?", text):
        return "-".join(filter(None, found.groups()))
    found = re.fullmatch(r"(?:nvidia[-_ ]*)?g?(h[12]00)(?:[-_ ][-\w ]*)?", text)
    return found[1] if found else text


@functools.cache
def _mlx_allows_tf32() -> bool:
    """MLX reads the variable once, with C's atoi: "true" and "" are 0."""
    number = re.match(r"\s*[-+]?\d+", os.environ.get("MLX_ENABLE_TF32", "1"), re.ASCII)
    return number is not None and int(number[0]) != 0


def parse_macos(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d+)(?:\.(\d+))?(?:\.\d+)?", text) if isinstance(text, str) else None
    if not found or int(found[1]) < 14:
        raise ValueError(f'macos must be a version from 14 on, such as "26.2", not {text!r}')
    return int(found[1]), int(found[2] or 0)


@functools.cache
def local_chip() -> Chip | None:
    """This machine's GPU, if the kit has a layer for it."""
    if not mx.is_available(mx.gpu):
        return None
    return chip_from_device(mx.device_info(mx.gpu), _local_macos())


def _local_macos() -> str:
    """Empty without Metal. `platform.mac_ver()` can be empty too, or name an older system."""
    if not mx.metal.is_available():
        return ""
    darwin = (
        re.match(r"(\d+)\.(\d+)", platform.release()) if platform.system() == "Darwin" else None
    )
    major, minor = map(int, darwin.groups()) if darwin else (0, 0)
    # Darwin 23 is macOS 14, 24 is 15 and 25 is 26. From 27 on, the numbers agree.
    version = (
        ({23: 14, 24: 15, 25: 26}.get(major, max(major, 27)), minor) if major >= 23 else (14, 0)
    )
    return "{}.{}".format(*max(version, (26, 2) if mx.metal.is_nax_available() else (0, 0)))


def chip_from_device(info: dict[str, str | int], macos: str) -> Chip | None:
    """Reads `mx.device_info()`. `macos` is empty on other systems."""
    name, architecture = str(info.get("device_name", "")), str(info.get("architecture", ""))
    if not macos:
        if architecture != "sm_90":
            return None
        # MLX does not report the multiprocessor count. The PCIe card is the one with fewer.
        cores = 114 if "pcie" in name.lower() else _CORES["hopper"]
        return Chip("h200" if "H200" in name else "h100", "hopper", cores)
    for candidate in (name, architecture):
        try:
            return parse_chip(candidate, macos)
        except ValueError:
            continue
    return parse_chip("unknown", macos)
