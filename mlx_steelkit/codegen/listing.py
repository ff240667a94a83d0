"""A plan's kernels as one translation unit, under the signatures that MLX gives them."""

import re
from collections.abc import Sequence

from mlx_steelkit.codegen.includes import flatten
from mlx_steelkit.codegen.source import KernelSource, type_name

# Stands in for the preamble of mx.fast.cuda_kernel.
CUDA_PREAMBLE = """\
#include <cuda_bf16.h>
#include <cuda_fp16.h>
using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned int;
using uint64_t = unsigned long long;
template <typename Int>
struct PerDimension {
  Int values[10];
  const Int& operator[](int axis) const { return values[axis]; }
};
"""
_CUDA_INJECTED = {"shape": "PerDimension<int>", "strides": "PerDimension<int64_t>", "ndim": "int"}
_METAL_INJECTED = {"shape": "int*", "strides": "int64_t*", "ndim": "int&"}
_METAL_ATTRIBUTES = {
    "threadgroup_position_in_grid": "uint3",
    "threadgroups_per_grid": "uint3",
    "simdgroup_index_in_threadgroup": "uint",
    "thread_index_in_simdgroup": "uint",
}


def listing(sources: Sequence[KernelSource]) -> str:
    is_cuda = sources[0].is_cuda
    headers = flatten(name for source in sources for name in source.includes)
    parts = [CUDA_PREAMBLE if is_cuda else "", headers]
    for source in sources:
        signature = _cuda_signature(source) if is_cuda else _metal_signature(source)
        parts.append(f"\n{source.config}{signature} {{\n{source.body}}}\n")
    # Errors in a listing should point into the listing.
    return re.sub(r'(?m)^#line \d+ "(.*)"$', r"// \1", "".join(parts))


def _declare(head: str, parameters: list[str]) -> str:
    return head + "(\n" + ",\n".join(f"    {parameter}" for parameter in parameters) + ")"


def _cuda_signature(source: KernelSource) -> str:
    parameters = []
    for name, dtype in source.inputs.items():
        parameters.append(f"const {type_name(dtype, cuda=True)}* {name}")
        for part in source.injected(name):
            parameters.append(f"const __grid_constant__ {_CUDA_INJECTED[part]} {name}_{part}")
    for name, dtype in source.outputs.items():
        parameters.append(f"{type_name(dtype, cuda=True)}* {name}")
    return _declare(f'extern "C" __global__ void {source.name}', parameters)


def _metal_signature(source: KernelSource) -> str:
    buffers = []
    for name, dtype in source.inputs.items():
        space = "constant" if name in source.constants else "device"
        passing = "&" if name in source.scalars else "*"
        buffers.append(f"const {space} {type_name(dtype, cuda=False)}{passing} {name}")
        for part in source.injected(name):
            buffers.append(f"const constant {_METAL_INJECTED[part]} {name}_{part}")
    for name, dtype in source.outputs.items():
        buffers.append(f"device {type_name(dtype, cuda=False)}* {name}")
    parameters = [f"{buffer} [[buffer({index})]]" for index, buffer in enumerate(buffers)]
    parameters += [f"{kind} {name} [[{name}]]" for name, kind in _METAL_ATTRIBUTES.items()]
    return _declare(f"[[kernel]] void {source.name}", parameters)
