"""What a launch for several layers is asked for, and the problem that it poses."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, TypeVar

from mlx_steelkit.core.operands import Operand, Shape
from mlx_steelkit.families.gemm.call import Call
from mlx_steelkit.families.gemm.problem import Gemm

Item = TypeVar("Item")


def numbered(role: str, member: int) -> str:
    """Members share A and the norm. Their other roles are such as "b0", "b0_scales" and "c1"."""
    side, joint, part = role.partition("_")
    return role if role in ("a", "norm") else f"{side}{member}{joint}{part}"


def joined(members: Iterable[Mapping[str, Item]]) -> dict[str, Item]:
    """From each member's own roles. What they share comes from the first."""
    found: dict[str, Item] = {}
    for index, member in enumerate(members):
        for role, item in member.items():
            found.setdefault(numbered(role, index), item)
    return found


def split(roles: Sequence[Iterable[str]], items: Sequence[Item]) -> list[tuple[Item, ...]]:
    """The other way: given each member's roles, and items in the joined order."""
    named = dict(zip(joined(dict.fromkeys(own) for own in roles), items, strict=True))
    return [tuple(named[numbered(role, i)] for role in own) for i, own in enumerate(roles)]


class Calls(NamedTuple):
    members: tuple[Call, ...]
    shapes: tuple[Shape, ...] = ()  # to give the results, in place of their own

    @property
    def op(self) -> str:
        return "linears"

    @property
    def roles(self) -> tuple[str, ...]:
        return tuple(joined(dict.fromkeys(each.roles) for each in self.members))

    def name(self, role: str) -> str:
        return role

    def split(self, items: Sequence[Item]) -> list[tuple[Item, ...]]:
        return split([each.roles for each in self.members], items)


@dataclass(frozen=True)
class Linears:
    """Products that differ only in their widths, their biases and their global scales."""

    split_axis: ClassVar[str] = "K"
    op: ClassVar[str] = "linears"

    members: tuple[Gemm, ...]

    @property
    def whole(self) -> Gemm:
        """As if the weights were one. The plan is this product's."""
        return replace(self.members[0], op=self.op, n=sum(each.n for each in self.members))

    @property
    def dtype(self) -> str:
        return self.members[0].dtype

    @property
    def half(self) -> bool:
        return self.members[0].half

    @property
    def is_empty(self) -> bool:
        return self.whole.is_empty

    @property
    def flops(self) -> int:
        return self.whole.flops

    @property
    def touched(self) -> "Linears":
        return self

    @property
    def shape_class(self) -> str:
        return self.whole.shape_class

    @property
    def size_class(self) -> str:
        return f"{self.whole.size_class}-{len(self.members)}weights"

    @property
    def extras(self) -> list[str]:
        return self.whole.extras

    @property
    def label(self) -> str:
        return ", ".join([f"{self.op} {self}", *self.extras])

    @property
    def slug(self) -> str:
        return self.whole.slug

    @property
    def buffers(self) -> int:
        """Besides arrays: a shape for A and each B, and strides for those and B's groups."""
        own = [role for each in self.members for role in each.operands()]
        strided = sum(role in ("b", "b_scales", "b_biases") for role in own)
        return len(self.operands()) + len(self.results()) + 2 + len(self.members) + strided

    def operands(self) -> dict[str, Operand]:
        return joined(each.operands() for each in self.members)

    def results(self) -> dict[str, Operand]:
        return joined(each.results() for each in self.members)

    def split(self, items: Sequence[Item]) -> list[tuple[Item, ...]]:
        return split([each.operands() for each in self.members], items)

    def kernel_name(self, loop: str, parts: int) -> str:
        return "linears_gemv" if loop == "gemv" else "linears"

    def __str__(self) -> str:
        whole, widths = self.whole, "+".join(str(each.n) for each in self.members)
        return str(whole).replace(f"x{whole.n}x", f"x({widths})x")
