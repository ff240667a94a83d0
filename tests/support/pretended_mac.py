"""A hosted Mac, for a whole test run on a machine with no GPU. The simulator is its Metal.

It shows which GPU tests assume another GPU, or more memory than such a Mac has.
"""

import math

import mlx.core as mx
import pytest

from mlx_steelkit import sim
from mlx_steelkit.core import chips
from mlx_steelkit.sim.buffers import View
from mlx_steelkit.sim.kernel import Kernel

MAX_BUFFER_BYTES = 3_758_096_384
# A launch with a larger array would take the simulator many seconds.
_MAX_ELEMENTS = 2**18


def install(patch: pytest.MonkeyPatch, chip: str) -> None:
    device = {"device_name": chip, "max_buffer_length": MAX_BUFFER_BYTES, "memory_size": 7 * 2**30}
    has_nax = chips.parse_chip(chip).why_no_nax is None
    patch.setattr(mx, "gpu", mx.cpu)
    patch.setattr(mx, "device_info", lambda *_: device)
    patch.setattr(mx.metal, "is_available", lambda: True)
    patch.setattr(mx.metal, "is_nax_available", lambda: has_nax)
    patch.setattr(mx.fast, "metal_kernel", sim.metal_kernel)
    patch.setattr(chips, "_local_macos", lambda: chips.DEFAULT_MACOS)
    patch.setattr(Kernel, "__call__", _launch)
    chips.local_chip.cache_clear()


def _launch(kernel, *, simulated=Kernel.__call__, **arguments):
    """Refuses what Metal could not allocate, and skips the test where a simulator cannot go on."""
    if sim.run.current() is not None:  # the test asked for the simulator itself
        return simulated(kernel, **arguments)
    inputs, outputs = arguments["inputs"], list(map(math.prod, arguments["output_shapes"]))
    spans = [n * dtype.size for n, dtype in zip(outputs, arguments["output_dtypes"], strict=True)]
    spans += [_span(x) for x in inputs if x.nbytes > MAX_BUFFER_BYTES]
    if max(spans) > MAX_BUFFER_BYTES:
        pytest.fail(f"a hosted Mac cannot allocate {max(spans)} bytes: call require_buffer first")
    if max(*outputs, *(x.size for x in inputs)) > _MAX_ELEMENTS:
        pytest.skip("too large to simulate")
    try:
        return simulated(kernel, **arguments)
    except RuntimeError as error:
        if "mx.compile and mx.vmap do not allow" not in str(error):
            raise
    pytest.skip("the simulator cannot run under mx.compile or mx.vmap")


def _span(x):
    buffer = View.of(x).buffer()
    return buffer.end - buffer.begin
