"""Tells valid Metal that the simulator lacks from a mistake in the kernel."""

import re

_HEADERS = (
    "metal_(?:assert|command_buffer|functional|graphics|imageblocks|initializer_list|interpolate"
    "|mesh|numeric|pack|packed_vector|pixel|raytracing|tessellation|texture|uniform|utility"
    r"|visible_function_table)|simd/(?:matrix_types|packed|vector_types)\.h"
    r"|MetalPerformancePrimitives/MPPTensorOpsConvolution2d\.h"
)
_NAMES = (
    r"(?:texture|depth)(?:[123]d|cube|_buffer)(?:_ms)?(?:_array)?|sampler|imageblock|raytracing"
    r"|(?:visible|intersection)_function_table|(?:compute|render)_command|command_buffer|array_ref"
    r"|pack_(?:float|half)_to_\w+|unpack_[su]norm\w+_to_(?:float|half)"
    r"|madsat|reflect|refract|faceforward|(?:de)?interleave|(?:simd|quad)_is_helper_thread"
    r"|atomic_(?:store|load|exchange|compare_exchange_weak|fetch_(?:add|sub|min|max|and|or|xor))"
    r"|convolution2d\w*"
)
_UNKNOWN = "(?:undeclared identifier|unknown type name|no (?:template|type|member) named)"
_KNOWN_GAPS = re.compile(rf"'({_HEADERS})' file not found|{_UNKNOWN} '({_NAMES})'")
_LIBRARY_MEMBER = re.compile(rf"{_UNKNOWN} '\w+' in (?:namespace )?'(?:metal|mpp|simd)\b")
_DESCRIPTOR_PARAMETER = re.compile(r"non-type template parameter .*matmul2d_descriptor")


def explained(message: str) -> str:
    """One of clang's errors, reworded if the fault may be the simulator's or has a usual cause."""
    if found := _KNOWN_GAPS.search(message):
        return f"the simulator lacks '{found[1] or found[2]}', which Metal has"
    if _DESCRIPTOR_PARAMETER.search(message):
        return "the simulator lacks templates of your own that take a matmul2d_descriptor"
    if _LIBRARY_MEMBER.search(message):
        return f"{message}. If Apple's specification has it, the simulator lacks it"
    if message == "function definition is not allowed here":
        return f"{message}. `source` is only the kernel's body, and functions go in `header`"
    return message
