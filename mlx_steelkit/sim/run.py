"""The settings under which kernels are simulated, and the record of their launches."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from .errors import Triple

if TYPE_CHECKING:
    from .launcher import Dispatch

# The Metal version that MLX asks for, from each macOS on.
_METAL_VERSIONS = {14: 310, 15: 320, 26: 400, 27: 410}
# The releases that changed what a kernel may do, as 100 * major + minor.
_RELEASES = (1400, 1500, 2600, 2601, 2602, 2604, 2700)


class MacOS(NamedTuple):
    """All that compilation takes from a macOS version."""

    release: int
    metal: int  # the value of __METAL_VERSION__

    @classmethod
    def parse(cls, text: str) -> "MacOS":
        parts = text.split(".") if isinstance(text, str) else []
        if not parts or not all(part.isdecimal() for part in parts) or int(parts[0]) < 14:
            raise ValueError(f'macos must be a version from 14 on, such as "26.2", not {text!r}')
        version = (*map(int, parts), 0)
        release = max(each for each in _RELEASES if divmod(each, 100) <= version)
        return cls(release, _METAL_VERSIONS[release // 100])


@dataclass(frozen=True)
class Counters:
    """What one launch moved, in bytes, and computed.

    `buffers` holds (read, written) for each input and output. `device_read` leaves out inputs
    in the constant address space. `barriers` counts one per threadgroup barrier per threadgroup.
    """

    device_read: int
    device_written: int
    threadgroup_read: int
    threadgroup_written: int
    mma_flops: int
    barriers: int
    buffers: dict[str, tuple[int, int]]


@dataclass(frozen=True)
class Launch:
    """A finished launch. `grid` and `threadgroup` count threads.

    `unwritten` gives, for each output, the runs of flat indices that no thread wrote. Unchecked
    launches have no counters and an empty `unwritten`.
    """

    kernel: str
    plan: object
    grid: Triple
    threadgroup: Triple
    counters: Counters | None
    unwritten: dict[str, tuple[range, ...]]


@dataclass(kw_only=True, eq=False)
class Run:
    """Inside `with Run(...) as run`, simulated kernels use these settings and record launches.

    Args:
        chip: The chip that the dispatcher plans for. The simulator itself ignores it.
        checked: Check and count every access. Unchecked launches are several times faster.
        macos: Selects the Metal version, and the element types of tensor operations.
        fragment_layout: Where cooperative tensors keep their elements: as on an "m5", or as on
            the chips before it, "m1-m4". Right code works under both.
        threadgroups: Given the grid in threadgroups, returns the positions of those to run.
        timeout: The seconds that one threadgroup may take, or None for no limit.
        allow_unwritten: Record output elements that were never written, instead of raising.
    """

    chip: str = "m3-max"
    checked: bool = True
    macos: str = "26.2"
    fragment_layout: Literal["m5", "m1-m4"] = "m5"
    threadgroups: Callable[[Triple], Iterable[Triple]] | None = None
    timeout: float | None = 60.0
    allow_unwritten: bool = False
    launches: list[Launch] = field(default_factory=list, repr=False)

    def __post_init__(self) -> None:
        MacOS.parse(self.macos)
        if self.fragment_layout not in ("m5", "m1-m4"):
            raise ValueError(
                f'fragment_layout must be "m5" or "m1-m4", not {self.fragment_layout!r}'
            )
        if self.threadgroups is not None and not callable(self.threadgroups):
            raise TypeError(
                "threadgroups must be a function from the grid to the positions to run, "
                f"not {self.threadgroups!r}"
            )
        if self.timeout is not None and not self.timeout > 0:
            raise ValueError(f"timeout must be positive or None, not {self.timeout!r}")

    def __enter__(self) -> "Run":
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _entered.set(_entered.get()[:-1])


@dataclass(kw_only=True, eq=False)
class Diverted(Run):
    """Hands each launch to an instrument instead of running it. Outputs hold no results."""

    instrument: Callable[["Dispatch"], None]


_entered: ContextVar[tuple[Run, ...]] = ContextVar("steelkit_runs", default=())


def current() -> Run | None:
    """The innermost Run that this thread or task has entered."""
    entered = _entered.get()
    return entered[-1] if entered else None
