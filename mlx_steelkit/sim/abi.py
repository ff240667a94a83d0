"""The structures of runtime/job.h."""

import ctypes
import enum
from ctypes import c_char_p, c_int64, c_uint32, c_uint64, c_void_p

MAX_BUFFERS = 31
MAX_VARIABLES = 224
CELLS_PER_PAGE = 512
GRANULE = 16
MAX_THREADS = 1024
UNKNOWN = 2**32 - 1


class Buffer(ctypes.Structure):
    _fields_ = (
        ("address", c_uint64),
        ("begin", c_int64),
        ("end", c_int64),
        ("cells", c_void_p),
        ("touched", c_void_p),
        ("item_size", c_uint32),
        ("initialised", c_uint32),
        ("phase", c_uint64),
        ("readers", c_void_p),
        ("read_back", c_uint32),
        ("marks", c_void_p),
    )


class Variable(ctypes.Structure):
    _fields_ = (("offset", c_uint32), ("size", c_uint32))


class Region(ctypes.Structure):
    _fields_ = (("address", c_uint64), ("size", c_uint64))


class Job(ctypes.Structure):
    _fields_ = (
        ("entry", c_void_p),
        ("grid", c_uint32 * 3),
        ("group", c_uint32 * 3),
        ("checked", c_uint32),
        ("m5_layout", c_uint32),
        ("buffer_count", c_uint32),
        ("variable_count", c_uint32),
        ("threadgroup_bytes", c_uint32),
        ("chosen", ctypes.POINTER(c_uint64)),
        ("group_count", c_uint64),
        ("next", c_uint64),
        ("stop", c_uint32),
        ("entries", c_void_p),
        ("writable", ctypes.POINTER(Region)),
        ("writable_count", c_uint32),
        ("buffers", Buffer * MAX_BUFFERS),
        ("variables", Variable * MAX_VARIABLES),
    )


class FaultKind(enum.IntEnum):
    NONE = 0
    OUT_OF_BOUNDS = enum.auto()
    ARRAY_INDEX = enum.auto()
    LOCAL_OVERRUN = enum.auto()
    MISALIGNED = enum.auto()
    READ_ONLY = enum.auto()
    RACE = enum.auto()
    UNINITIALISED = enum.auto()
    DIVERGENT_BARRIER = enum.auto()
    DIVERGENT_COLLECTIVE = enum.auto()
    NOT_UNIFORM = enum.auto()
    DIVISION_BY_ZERO = enum.auto()
    WILD_POINTER = enum.auto()
    STACK_OVERFLOW = enum.auto()
    TRAP = enum.auto()
    LIBRARY = enum.auto()
    INTERRUPTED = enum.auto()


class Party(ctypes.Structure):
    _fields_ = (("group", c_uint64), ("thread", c_uint32), ("line", c_uint32), ("writes", c_uint32))


class Fault(ctypes.Structure):
    _fields_ = (
        ("kind", c_uint32),
        ("slot", c_uint32),
        ("offset", c_int64),
        ("size", c_uint64),
        ("alignment", c_uint32),
        ("column", c_uint32),
        ("text", c_char_p),
        ("party", Party),
        ("other", Party),
    )


class Report(ctypes.Structure):
    _fields_ = (
        ("read", c_uint64 * MAX_BUFFERS),
        ("written", c_uint64 * MAX_BUFFERS),
        ("threadgroup_read", c_uint64),
        ("threadgroup_written", c_uint64),
        ("mma_flops", c_uint64),
        ("barriers", c_uint64),
        ("tensor_read", c_uint64),
        ("groups_begun", c_uint64),
        ("fault", Fault),
    )
