"""Joins a wiring, a main loop and an epilogue into the header and body of a custom kernel."""

import functools
import textwrap
from dataclasses import dataclass
from typing import NamedTuple

from mlx_steelkit.codegen.includes import flatten
from mlx_steelkit.dispatch.plan import Addend, Layer, Loop, Plan, Tile

_METAL_TYPES = {"float32": "float", "float16": "half", "bfloat16": "bfloat"}
_CUDA_TYPES = {"float32": "float", "float16": "__half", "bfloat16": "__nv_bfloat16"}

# Each main loop's header and type.
_LOOPS: dict[Loop, tuple[str, str]] = {
    "gemv": ("gemm/gemv.h", "GemvLoop<T, Shape, Expected>"),
    "staged": ("gemm/mainloop.h", "SteelLoop<T, Shape, Expected, Whole>"),
    "fragments": ("nax/fragment_loop.h", "nax::FragmentLoop<T, Shape, Expected, Whole>"),
    "whole_tile": ("nax/tile_loop.h", "nax::TileLoop<T, Shape, Expected, Whole>"),
    "tma": ("hopper/mainloop.h", "hopper::PipelinedLoop<T, Shape, Expected, true>"),
    "cp_async": ("hopper/mainloop.h", "hopper::PipelinedLoop<T, Shape, Expected, false>"),
}
_PIPELINED = ("tma", "cp_async")
_PRODUCER_THREADS = 128
_HOPPER_SHARED_BYTES = 227 * 1024
_METAL_BUFFERS = 31

REDUCER_THREADS = 256

_WORKER = """\
const auto worker = steelkit::make_worker(
    threadgroup_position_in_grid, threadgroups_per_grid,
    simdgroup_index_in_threadgroup, thread_index_in_simdgroup);"""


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
    shared_bytes: int = 0

    @property
    def header(self) -> str:
        return f'{flatten(self.includes)}#line 1 "{self.name}"\n{self.config}'

    def injected(self, array: str) -> list[str]:
        """The extra arguments that MLX binds for an input, because the body mentions them."""
        return [part for part in ("shape", "strides", "ndim") if f"{array}_{part}" in self.body]


class Variant(NamedTuple):
    """All that a plan's source depends on. Sizes are not part of it."""

    layer: Layer
    loop: Loop
    tile: Tile
    dtype: str
    axes: int
    weight: bool
    whole: tuple[bool, bool, bool]
    addend: Addend | None
    scaled: bool
    ways: int  # threads that share one split-K sum; 0 without split-K

    @property
    def is_cuda(self) -> bool:
        return self.layer == "hopper"

    @property
    def is_persistent(self) -> bool:
        return self.loop in _PIPELINED


def variant_of(plan: Plan) -> Variant:
    assert plan.schedule is not None
    layer, loop, tile, parts = plan.schedule
    problem = plan.problem
    whole = (problem.m % tile.bm == 0, problem.n % tile.bn == 0, problem.k % tile.bk == 0)
    return Variant(
        layer,
        loop,
        tile,
        problem.dtype,
        # One and two batch axes, the common cases, share a kernel.
        axes=0 if problem.matrices == 1 else max(2, len(problem.batch)),
        weight=problem.weight,
        whole=whole if "Whole" in _LOOPS[loop][1] else (False, False, False),
        addend=problem.addend,
        scaled=problem.scaled,
        ways=0 if parts == 1 else 8 if parts >= 16 else 1,
    )


@functools.lru_cache(maxsize=512)
def kernels(variant: Variant) -> tuple[KernelSource, ...]:
    """The product kernel, then the reducer if K is split."""
    if not variant.ways:
        return (_product(variant),)
    return _product(variant._replace(addend=None, scaled=False, ways=1)), _reducer(variant)


@functools.lru_cache(maxsize=512)
def _product(variant: Variant) -> KernelSource:
    tile, split = variant.tile, variant.ways > 0
    loop_header, loop_type = _LOOPS[variant.loop]
    layouts = ("RowMajor", "ColumnMajor") if variant.weight else ("Any", "Any")
    band = 16 if variant.is_cuda else 4
    wiring = f"SplitK<Operands, Shape, {band}>" if split else f"Fused<Operands, T, Shape, {band}>"
    types = {
        "Shape": "TileShape<{}, {}, {}, {}, {}>".format(*tile),
        "Expected": "Layouts<Layout::{}, Layout::{}>".format(*layouts),
        "Whole": "Aligned<{}, {}, {}>".format(*map(_bool, variant.whole)),
        "Operands": f"Product<T, {variant.axes}>",
        "Wiring": wiring,
        "Loop": loop_type,
    }
    outputs = {"result": "float32" if split else variant.dtype}
    if variant.loop == "tma":
        outputs["maps"] = "uint8"
    # The grid's y axis counts split-K's parts, so that no parameter array is needed.
    wiring_fields = "product, result" + (", int(threadgroups_per_grid.y)" if split else "")
    body = [
        f"auto product = config::Operands::of<{_bool(variant.weight)}>(",
        "    a, {&a_shape[0], a_ndim}, {&a_strides[0], a_ndim},",
        "    b, {&b_shape[0], b_ndim}, {&b_strides[0], b_ndim});",
        *_epilogue(variant, "product.batch", "product.M(), product.N()"),
        "product.stack_rows({});".format(
            "epilogue.c.stacks(product.batch)" if variant.addend == "full" else "true"
        ),
        f"const config::Wiring wiring = {{{wiring_fields}}};",
        "config::Loop::run(wiring, epilogue, storage, worker{});".format(
            ", maps" if "maps" in outputs else ""
        ),
    ]
    return _assemble(
        variant,
        name="{}_{}_{}x{}x{}".format("split_k" if split else "fused", variant.loop, *tile[:3]),
        headers=["kernels/split_k.h" if split else "kernels/fused.h", loop_header],
        types=types,
        inputs={"a": variant.dtype, "b": variant.dtype},
        outputs=outputs,
        body=body,
        threads=32 * tile.wm * tile.wn + (_PRODUCER_THREADS if variant.is_persistent else 0),
        shared_bytes=_HOPPER_SHARED_BYTES if variant.is_persistent else 0,
    )


def _reducer(variant: Variant) -> KernelSource:
    body = [
        "const steelkit::Extents shape = {&partials_shape[0], partials_ndim};",
        *_epilogue(
            variant,
            f"steelkit::Batch<{variant.axes}>::of(shape)",
            "shape.from_last(1, 1), shape.from_last(0, 1)",
        ),
        f"config::Loop::run<{variant.axes}>(partials, shape, result, epilogue, storage, worker);",
    ]
    return _assemble(
        variant,
        name="reduce",
        headers=["kernels/reduce.h"],
        types={"Loop": f"Reducer<{REDUCER_THREADS}, {variant.ways}>"},
        inputs={"partials": "float32"},
        outputs={"result": variant.dtype},
        body=body,
        threads=REDUCER_THREADS,
    )


def _epilogue_types(variant: Variant) -> dict[str, str]:
    if variant.addend is None:
        return {"Epilogue": "TransformNone"}
    return {
        "Addend": "PerColumn<T>" if variant.addend == "column" else f"Tensor<T, {variant.axes}>",
        "Epilogue": "TransformAxpby<Addend>" if variant.scaled else "TransformAdd<Addend>",
    }


def _epilogue(variant: Variant, batch: str, extents: str) -> list[str]:
    if variant.addend is None:
        return ["const config::Epilogue epilogue = {};"]
    addend = "{c, c_strides[c_ndim - 1]}"
    if variant.addend == "full":
        addend = f"config::Addend::of(c, {{&c_strides[0], c_ndim}}, {batch}, {extents})"
    scales = ", scales[0], scales[1]" if variant.scaled else ""
    return ["const config::Epilogue epilogue = {", f"    {addend}{scales}}};"]


def _assemble(
    variant: Variant,
    *,
    name: str,
    headers: list[str],
    types: dict[str, str],
    inputs: dict[str, str],
    outputs: dict[str, str],
    body: list[str],
    threads: int,
    shared_bytes: int = 0,
) -> KernelSource:
    if variant.addend:
        inputs = inputs | {"c": variant.dtype} | ({"scales": "float32"} if variant.scaled else {})
    types = {"T": type_name(variant.dtype, variant.is_cuda)} | types | _epilogue_types(variant)
    # Named after the kernel, so that a plan's two kernels can share a translation unit.
    config = [
        f"namespace steelkit {{ namespace {name} {{",
        *(f"using {alias} = {text};" for alias, text in types.items()),
        f'static_assert(Loop::kThreads == {threads}, "launched with the wrong thread count");',
        "} }",
    ]
    storage = "threadgroup config::Loop::Storage storage;"
    if variant.is_cuda:
        headers = ["hopper/msl.h", *headers]
        storage = "auto& storage = steelkit::shared_storage<config::Loop::Storage>();"
        # MLX writes the signature. This is the only way to give it launch bounds.
        bounds = f"{threads}, 1" if shared_bytes else f"{threads}"
        config += [
            "#undef __global__",
            f"#define __global__ __attribute__((global)) __launch_bounds__({bounds})",
        ]
    lines = "\n".join([f"namespace config = steelkit::{name};", storage, _WORKER, *body])
    source = KernelSource(
        f"steelkit_{name}",
        inputs,
        outputs,
        (*headers, "gemm/transforms.h"),
        "\n".join(config) + "\n",
        textwrap.indent(lines, "  ") + "\n",
        threads,
        shared_bytes,
    )
    buffers = len(outputs) + sum(1 + len(source.injected(array)) for array in inputs)
    assert buffers <= _METAL_BUFFERS, f"{name} would bind {buffers} buffers"
    return source


def type_name(dtype: str, cuda: bool) -> str:
    return "unsigned char" if dtype == "uint8" else (_CUDA_TYPES if cuda else _METAL_TYPES)[dtype]


def _bool(value: bool) -> str:
    return "true" if value else "false"
