"""What each of the kernels says about itself, and the problem that a call of one poses."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import mlx.core as mx

from mlx_steelkit.codegen.source import Draft
from mlx_steelkit.core.derivatives import Function, with_rules_of
from mlx_steelkit.core.operands import Operand
from mlx_steelkit.runtime.calls import prepared
from mlx_steelkit.runtime.context import current_route

# With more, the work would begin to outweigh the launches, and the kernels would need timing.
MAX_TOKENS = 32
GROUP = "threadgroup_position_in_grid"


class Form(ABC):
    """An op with its options. Calling it runs it on arrays, in the order of its `roles`."""

    op: ClassVar[str]

    def __call__(self, *arrays: mx.array) -> list[mx.array]:
        function = prepared(Call(self), current_route(), arrays).function
        assert function is not None
        return function(*arrays)

    @property
    @abstractmethod
    def roles(self) -> tuple[str, ...]: ...

    @abstractmethod
    def results(self, *operands: Operand) -> dict[str, Operand]: ...

    @abstractmethod
    def small(self, *dtypes: str) -> list[Operand]:
        """Operands that take every path through the kernel."""

    @abstractmethod
    def declare(self, draft: Draft[Any]) -> None:
        """Names the type `Loop`, and writes the body."""

    @abstractmethod
    def grid(self, *operands: Operand) -> tuple[int, int]: ...

    @abstractmethod
    def stock(self, *arrays: mx.array) -> list[mx.array]: ...

    def reference(self, *arrays: mx.array) -> list[mx.array]:
        """As `stock`, but alike on every device, and with every derivative."""
        return self.stock(*arrays)

    def differentiable(self, kernel: Function) -> Function:
        return with_rules_of(self.reference, kernel)


def strided(role: str) -> str:
    """What initialises a `Strided`."""
    return f"{{{role}, &{role}_strides[0]}}"


class Call(NamedTuple):
    form: Form

    @property
    def op(self) -> str:
        return self.form.op

    @property
    def roles(self) -> tuple[str, ...]:
        return self.form.roles

    def name(self, role: str) -> str:
        return role


@dataclass(frozen=True)
class Rowwise:
    split_axis: ClassVar[str] = ""
    is_empty: ClassVar[bool] = False
    shape_class: ClassVar[str] = "small"
    size_class: ClassVar[str] = "small"

    form: Form
    given: Sequence[Operand]

    @property
    def op(self) -> str:
        return self.form.op

    @property
    def dtype(self) -> str:
        return self.given[0].dtype

    @property
    def half(self) -> bool:
        return self.dtype != "float32"

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.given[0].shape)

    @property
    def touched(self) -> "Rowwise":
        return self

    @property
    def extras(self) -> list[str]:
        return []

    @property
    def label(self) -> str:
        return f"{self.op} {self}"

    @property
    def slug(self) -> str:
        return str(self).replace(" ", "-")

    @property
    def scalars(self) -> frozenset[str]:
        """The roles that have no axes. A kernel is written for them."""
        return frozenset(role for role, each in self.operands().items() if not each.shape)

    def with_scalars(self, roles: Collection[str]) -> "Rowwise":
        named = self.operands().items()
        return Rowwise(
            self.form, tuple(Operand((), x.dtype) if r in roles else x for r, x in named)
        )

    def operands(self) -> dict[str, Operand]:
        return dict(zip(self.form.roles, self.given, strict=True))

    def results(self) -> dict[str, Operand]:
        return self.form.results(*self.given)

    def kernel_name(self, loop: str, parts: int) -> str:
        return self.op

    def __str__(self) -> str:
        return f"{'x'.join(map(str, self.given[0].shape))} {self.dtype}"
