// What precedes every kernel: the standard library, and the installed MLX's own preamble.
//
// With no debug lines of their own and inlined, their accesses get the caller's line.

#pragma clang attribute push(__attribute__((always_inline)), apply_to = function)
#pragma clang attribute push(__attribute__((nodebug)), apply_to = hasType(functionType))
#include <metal_stdlib>
#include <mlx/backend/metal/kernels/utils.h>
#pragma clang attribute pop
#pragma clang attribute pop
