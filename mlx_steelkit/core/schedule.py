"""How a kernel is laid out on a GPU: its layer, its main loop and its tile."""

from typing import Literal, NamedTuple

Layer = Literal["steel", "nax", "hopper", "stock"]
KIT_LAYERS: tuple[Layer, ...] = ("steel", "nax", "hopper")
Loop = str  # each family names its own


class Tile(NamedTuple):
    """A threadgroup computes bm x bn results, bk steps at a time, on wm x wn simdgroups."""

    bm: int
    bn: int
    bk: int
    wm: int
    wn: int

    def __str__(self) -> str:
        return "{}x{}x{}/{}x{}".format(*self)


class Schedule(NamedTuple):
    """Everything about a kernel that a table or the tuner chooses."""

    layer: Layer
    loop: Loop
    tile: Tile
    parts: int = 1  # that the summed axis is split into

    def describe(self, axis: str = "K") -> str:
        parts = f", {axis} in {self.parts} parts" if self.parts > 1 else ""
        return f"{self.layer} {self.loop} {self.tile}{parts}"

    def __str__(self) -> str:
        return self.describe()
