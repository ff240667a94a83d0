// What precedes every kernel: the standard library, and the installed MLX's own preamble.
// They get no debug lines, so a fault inside them is reported at the caller's line.

#pragma clang attribute push(__attribute__((nodebug)), apply_to = hasType(functionType))
#include <metal_stdlib>
#include <mlx/backend/metal/kernels/utils.h>
#pragma clang attribute pop
