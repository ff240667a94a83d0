"""What the profiler says of one launch, and the time that follows from it."""

from dataclasses import asdict, dataclass, field
from typing import Any

from ..errors import Triple
from ..run import Counters
from . import rates


@dataclass(frozen=True)
class Profile:
    """A model of one launch on an Apple GPU. It is not a timing.

    Attributes:
        plan: The kit's Plan, for a kit kernel.
        grid: In threads, as is `threadgroup`.
        instructions: How many of each class the launch's simdgroups issue in all.
        longest_simdgroup: The most slots that one simdgroup takes.
        longest_threadgroup: The same for a threadgroup.
        code_bytes: An estimate of the kernel's size.
        threadgroup_memory: The bytes that a threadgroup declares.
        counters: The bytes that threads ask for, MMA work and barriers.
        memory_bytes: The distinct bytes among those, which is what bandwidth has to carry.
        sampled: How many threadgroups ran. The figures are scaled up to all of them.
    """

    kernel: str
    plan: object = field(repr=False)
    chip: str
    grid: Triple
    threadgroup: Triple
    instructions: dict[str, int]
    longest_simdgroup: int
    longest_threadgroup: int
    code_bytes: int
    threadgroup_memory: int
    counters: Counters
    memory_bytes: int
    sampled: int

    @property
    def slots_by_class(self) -> dict[str, int]:
        return {kind: count * rates.RATES[kind].slots for kind, count in self.instructions.items()}

    @property
    def slots(self) -> int:
        """Instructions weighted by their cost. Tensor operations take only their loads."""
        return sum(self.slots_by_class.values())

    @property
    def limits(self) -> dict[str, float]:
        """The seconds that each resource would need if it were the only one."""
        cores, hertz, bytes_per_second = rates.hardware(self.chip)
        tensor_flops = self.counters.mma_flops - 2 * 8**3 * self.instructions.get("mma", 0)
        alone = max(
            self.longest_simdgroup * rates.CYCLES_PER_LONE_SLOT,
            self.longest_threadgroup / rates.SCHEDULERS,
        )
        return {
            "bandwidth": self.memory_bytes / bytes_per_second,
            "issue": self.slots / (cores * rates.SCHEDULERS * hertz),
            "too few simdgroups": alone / hertz,
            "tensor units": max(0, tensor_flops) / (cores * rates.TENSOR_FLOPS_PER_CYCLE * hertz),
        }

    @property
    def seconds(self) -> float:
        """The estimated time, which is the largest of the limits."""
        return max(self.limits.values())

    @property
    def bound(self) -> str:
        """The limit that sets the time."""
        return max(self.limits, key=self.limits.__getitem__)

    def as_dict(self) -> dict[str, Any]:
        """For JSON."""
        names = (*vars(self), "slots", "slots_by_class", "limits", "seconds", "bound")
        found = {name: getattr(self, name) for name in names}
        return found | {"plan": self.plan and str(self.plan), "counters": asdict(self.counters)}

    def __str__(self) -> str:
        return (
            f"{self.kernel}: {self.slots:,} slots; about {1e6 * self.seconds:.1f} us on an "
            f"{self.chip} by the model, bound by {self.bound}"
        )
