"""A custom kernel's source, and the draft that a family adds its parts to."""

import functools
import re
import textwrap
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from mlx_steelkit.codegen.includes import flatten
from mlx_steelkit.core.layers import METAL_BUFFERS
from mlx_steelkit.core.quantized import Format
from mlx_steelkit.core.schedule import Layer

_FLOATS = {"float32": "float", "float16": "half", "bfloat16": "bfloat"}
_CUDA_FLOATS = {"float32": "float", "float16": "__half", "bfloat16": "__nv_bfloat16"}
PRODUCER_THREADS = 128  # as in hopper/copy.h
_HOPPER_SHARED_BYTES = 227 * 1024
_INDENT_AND_COMMENT = re.compile(r"^ *(//.*)?", re.MULTILINE)

_WORKER = """\
const auto worker = steelkit::make_worker(
    threadgroup_position_in_grid, threadgroups_per_grid,
    simdgroup_index_in_threadgroup, thread_index_in_simdgroup){};"""


def type_name(dtype: str, cuda: bool = False) -> str:
    """Inside namespace steelkit, Metal's names serve CUDA too."""
    return (_CUDA_FLOATS if cuda else _FLOATS).get(
        dtype, "bool" if dtype == "bool" else f"{dtype}_t"
    )


def format_name(format: Format) -> str:
    """As in quant/formats.h, for a config that has named `T`."""
    mode, bits, group = format
    return f"Affine<T, {bits}, {group}>" if format.is_affine else mode.capitalize()


def _injected(array: str, body: str) -> list[str]:
    return [part for part in ("shape", "strides", "ndim") if f"{array}_{part}" in body]


@dataclass(frozen=True, eq=False)
class KernelSource:
    """The arguments of `mx.fast.metal_kernel` or `cuda_kernel`. Arrays are name to dtype."""

    name: str
    inputs: dict[str, str]
    outputs: dict[str, str]
    includes: tuple[str, ...]
    config: str  # the types that the body uses
    body: str
    threads: int
    shared_bytes: int
    is_cuda: bool
    packed: frozenset[str]  # inputs that must be contiguous
    constants: frozenset[str]  # inputs that are small enough for Metal's constant address space
    scalars: frozenset[str]  # those with no axes, which Metal passes by reference
    maps: int  # tensor maps that each threadgroup writes to the output "maps"

    @functools.cached_property
    def header(self) -> str:
        """Lines keep their numbers but not their comments, since MLX copies this at every call."""
        code = _INDENT_AND_COMMENT.sub("", flatten(self.includes))
        return f'{code}#line 1 "{self.name}"\n{self.config}'

    def injected(self, array: str) -> list[str]:
        """The extra arguments that MLX binds for an input, because the body mentions them."""
        return _injected(array, self.body)


class Variant(Protocol):
    """All that a plan's source depends on. Sizes are not part of it."""

    @property
    def layer(self) -> Layer: ...
    @property
    def form(self) -> Any:
        """The problem, without its sizes."""

    @property
    def one_tile(self) -> bool:
        """The grid has a threadgroup for every tile, whatever the strides."""


AnyVariant = TypeVar("AnyVariant", bound=Variant)


@dataclass
class Draft(Generic[AnyVariant]):
    variant: AnyVariant
    name: str
    outputs: dict[str, str]
    inputs: dict[str, str] = field(default_factory=dict)
    includes: list[str] = field(default_factory=list)
    config: list[str] = field(default_factory=list)
    body: list[str] = field(default_factory=list)
    packed: set[str] = field(default_factory=set)
    constants: set[str] = field(default_factory=set)
    scalars: set[str] = field(default_factory=set)
    maps: int = 0

    @property
    def is_cuda(self) -> bool:
        return self.variant.layer == "hopper"

    def alias(self, **types: str) -> None:
        self.config += [f"using {name} = {text};" for name, text in types.items()]

    def take(self, role: str) -> str:
        """Makes an operand an input, and returns its element type."""
        self.inputs[role] = self.variant.form.operands()[role].dtype
        return type_name(self.inputs[role])

    def take_constant(self, name: str, dtype: str) -> None:
        self.inputs[name] = dtype
        self.constants.add(name)

    def scalar(self, name: str) -> str:
        """The value of an input that has no axes."""
        return f"*{name}" if self.is_cuda else name

    def reserve_maps(self, count: int) -> None:
        self.outputs["maps"], self.maps = "uint8", count

    @property
    def buffers(self) -> int:
        body = "\n".join(self.body)
        return len(self.outputs) + sum(1 + len(_injected(each, body)) for each in self.inputs)

    def finish(
        self, threads: int, resident: int = 0, is_persistent: bool = False, spared_bytes: int = 0
    ) -> KernelSource:
        """The config must have named a `Loop`, which has the kernel's `Storage`.

        On CUDA, registers are limited so that a multiprocessor holds `resident` threadgroups. A
        persistent one has it to itself, with all of its shared memory but `spared_bytes`, which
        go to the L1 cache.
        """
        assert self.buffers <= METAL_BUFFERS, f"{self.name} would bind {self.buffers} buffers"
        # Named after the kernel, so that a plan's two kernels can share a translation unit.
        config = [
            f"namespace steelkit {{ namespace {self.name} {{",
            *self.config,
            f'static_assert(Loop::kThreads == {threads}, "launched with the wrong thread count");',
            "} }",
        ]
        includes, storage = self.includes, "threadgroup config::Loop::Storage storage;"
        if self.is_cuda:
            includes = ["hopper/msl.h", *includes]
            storage = "auto& storage = steelkit::shared_storage<config::Loop::Storage>();"
            # MLX writes the signature. This is the only way to give it launch bounds.
            resident = 1 if is_persistent else resident
            bounds = f"{threads}, {resident}" if resident else f"{threads}"
            config += [
                "#undef __global__",
                f"#define __global__ __attribute__((global)) __launch_bounds__({bounds})",
            ]
        worker = _WORKER.format(".for_one_tile()" * self.variant.one_tile)
        lines = [f"namespace config = steelkit::{self.name};", storage, worker, *self.body]
        return KernelSource(
            name=f"steelkit_{self.name}",
            inputs=self.inputs,
            outputs=self.outputs,
            includes=tuple(includes),
            config="\n".join(config) + "\n",
            body=textwrap.indent("\n".join(lines), "  ") + "\n",
            threads=threads,
            shared_bytes=_HOPPER_SHARED_BYTES - spared_bytes if is_persistent else 0,
            is_cuda=self.is_cuda,
            packed=frozenset(self.packed),
            constants=frozenset(self.constants | self.scalars),
            scalars=frozenset(self.scalars),
            maps=self.maps,
        )
