"""Step 3: step 2's kernel on an M5's neural accelerators. Only the loop and its tile change."""

from common import accelerators
from epilogue import FusedLayer, check_layer

import mlx_steelkit as sk


def main() -> None:
    # Each simdgroup needs a multiple of 16 rows and of 32 columns.
    layer = FusedLayer("nax.h", sk.Tile(bm=32, bn=64, bk=32, wm=2, wn=2))
    with accelerators():
        check_layer(layer)


if __name__ == "__main__":
    main()
