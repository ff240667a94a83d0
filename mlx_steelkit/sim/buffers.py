"""The memory behind MLX arrays, uncopied, and fresh outputs for a kernel to fill."""

import ctypes
import functools
import math
import mmap
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx

from mlx_steelkit.core.quirks.tracers import evaluate

from . import abi
from .run import Run

# When only some threadgroups run, a larger output is not poisoned, so that its pages stay unused.
POISON_LIMIT = 2**28

# All that malloc promises, and so all that an address says about a view's offset.
_KNOWN_ALIGNMENT = 16

_kept_forever: list[object] = []


class _PyBuffer(ctypes.Structure):
    _fields_ = (
        ("buf", ctypes.c_void_p),
        ("obj", ctypes.c_void_p),
        ("len", ctypes.c_ssize_t),
        ("itemsize", ctypes.c_ssize_t),
        ("readonly", ctypes.c_int),
        ("ndim", ctypes.c_int),
        ("format", ctypes.c_char_p),
        ("shape", ctypes.POINTER(ctypes.c_ssize_t)),
        ("strides", ctypes.POINTER(ctypes.c_ssize_t)),
        ("suboffsets", ctypes.c_void_p),
        ("internal", ctypes.c_void_p),
    )


_WITH_STRIDES = 0x1C
_get_buffer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int)(
    ("PyObject_GetBuffer", ctypes.pythonapi)
)
_release_buffer = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyBuffer_Release", ctypes.pythonapi))


@dataclass
class View:
    """An evaluated array, the address of its first element, and its strides in elements."""

    array: mx.array
    address: int
    strides: tuple[int, ...]
    initialised: bool = True

    @classmethod
    def of(cls, array: mx.array) -> "View":
        buffer = _PyBuffer()
        _get_buffer(array, ctypes.byref(buffer), _WITH_STRIDES)
        strides = tuple(buffer.strides[axis] // array.itemsize for axis in range(array.ndim))
        address = buffer.buf or 0
        _release_buffer(ctypes.byref(buffer))
        return cls(array, address, strides)

    @property
    def row_contiguous(self) -> bool:
        shape = self.array.shape
        return all(
            size == 1 or stride == math.prod(shape[axis + 1 :])
            for axis, (size, stride) in enumerate(zip(shape, self.strides, strict=True))
        )

    def buffer(self) -> abi.Buffer:
        """Spans from the lowest element to the highest."""
        item = self.array.itemsize
        if self.array.size == 0:
            return abi.Buffer(item_size=item)
        shape = self.array.shape
        reaches = [(size - 1) * stride for size, stride in zip(shape, self.strides, strict=True)]
        lowest = sum(reach for reach in reaches if reach < 0)
        highest = sum(reach for reach in reaches if reach > 0)
        begin, end = lowest * item, (highest + 1) * item
        phase = (self.address - _allocator_skew()) % _KNOWN_ALIGNMENT
        return abi.Buffer(self.address, begin, end, None, None, item, self.initialised, phase)


@functools.cache
def _allocator_skew() -> int:
    """Metal aligns its buffers, but MLX's CPU allocator puts a header before each."""
    return _evaluated(mx.zeros(1024, stream=mx.cpu)).address % _KNOWN_ALIGNMENT


def bind_inputs(kernel: str, arrays: Sequence[mx.array], row_contiguous: bool) -> list[View]:
    try:
        evaluate(*arrays)
    except ValueError as error:
        if "function transformations" not in str(error):
            raise
        raise RuntimeError(
            f"kernel '{kernel}' is simulated, and the simulator has to evaluate its inputs, which "
            "mx.compile and mx.vmap do not allow. Call it outside them. For mx.compile, it is "
            "enough to call mx.disable_compile() first; for mx.vmap, loop over the axis."
        ) from None
    views = [View.of(array) for array in arrays]
    if row_contiguous:
        views = [view if view.row_contiguous else _compacted(view.array) for view in views]
    return views


def allocate_outputs(
    shapes: Sequence[tuple[int, ...]],
    dtypes: Sequence[mx.Dtype],
    init_value: float | None,
    run: Run,
) -> list[View]:
    """Filled with `init_value`, or else with ones in every bit: NaN, -1 or the largest value."""
    views = []
    for shape, dtype in zip(shapes, dtypes, strict=True):
        if init_value is not None:
            value = mx.array(float(init_value)).astype(dtype, stream=mx.cpu)
            views.append(_compacted(mx.full(shape, value, stream=mx.cpu)))
            continue
        if run.threadgroups is not None and math.prod(shape) * dtype.size > POISON_LIMIT:
            view = _evaluated(_sparse_zeros(shape, dtype))
        else:
            view = _evaluated(mx.zeros(shape, dtype, stream=mx.cpu))
            ctypes.memset(view.address, 1 if dtype == mx.bool_ else 0xFF, view.array.nbytes)
        view.initialised = False
        views.append(view)
    return views


def shadow(buffer: abi.Buffer) -> mmap.mmap:
    """Gives an output its cells, which take memory only where they are written. Keep the result."""
    elements = buffer.end // buffer.item_size
    size = 24 * elements + elements // abi.CELLS_PER_PAGE + 1
    memory, buffer.readers = _sparse_memory(size)
    buffer.cells = buffer.readers + 16 * elements
    buffer.touched = buffer.cells + 8 * elements
    return memory


def _sparse_memory(size: int) -> tuple[mmap.mmap, int]:
    no_reserve = 0x4000 if sys.platform == "linux" else 0  # Python names it only from 3.13
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | no_reserve)
    return memory, ctypes.addressof(ctypes.c_char.from_buffer(memory))


def _sparse_zeros(shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
    """Zeros that take memory only where they are written, on a machine with no GPU.

    MLX fills whatever it allocates, and adopts no foreign memory on a CPU. So this is a view of
    a tiny array, at the offset of a mapping of ours, which has to last as long as the process.
    """
    if mx.is_available(mx.Device(mx.DeviceType.gpu)):
        return mx.zeros(shape, dtype, stream=mx.cpu)
    memory, address = _sparse_memory(_allocator_skew() + math.prod(shape) * dtype.size)
    address += _allocator_skew()
    anchor = _evaluated(mx.zeros(1, dtype))
    _kept_forever.append((memory, anchor))
    return mx.as_strided(
        anchor.array, shape, offset=(address - anchor.address) % 2**64 // dtype.size
    )


def _compacted(array: mx.array) -> View:
    return _evaluated(mx.contiguous(array, stream=mx.cpu))


def _evaluated(array: mx.array) -> View:
    evaluate(array)
    return View.of(array)
