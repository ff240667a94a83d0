// <simd/simd.h>: the names by which a shader shares vectors and matrices with host code.

#ifndef __SIM_SIMD_H
#define __SIM_SIMD_H

#include <metal_stdlib>

#define __SIM_SIMD_VECTOR(name)                \
  typedef name simd_##name, vector_##name;     \
  typedef packed_##name simd_packed_##name;    \
  namespace simd { using ::name; }
#define __SIM_SIMD_VECTORS(T) __SIM_SIMD_VECTOR(T##2) __SIM_SIMD_VECTOR(T##3) __SIM_SIMD_VECTOR(T##4)

__SIM_SIMD_VECTORS(char) __SIM_SIMD_VECTORS(short) __SIM_SIMD_VECTORS(int) __SIM_SIMD_VECTORS(long)
__SIM_SIMD_VECTORS(uchar) __SIM_SIMD_VECTORS(ushort) __SIM_SIMD_VECTORS(uint)
__SIM_SIMD_VECTORS(ulong) __SIM_SIMD_VECTORS(half) __SIM_SIMD_VECTORS(float)

#define __SIM_SIMD_MATRIX(name)                   \
  typedef metal::name simd_##name, matrix_##name; \
  namespace simd { using metal::name; }
#define __SIM_SIMD_MATRICES(T) __SIM_SIMD_MATRIX(T##x2) __SIM_SIMD_MATRIX(T##x3) __SIM_SIMD_MATRIX(T##x4)

__SIM_SIMD_MATRICES(half2) __SIM_SIMD_MATRICES(half3) __SIM_SIMD_MATRICES(half4)
__SIM_SIMD_MATRICES(float2) __SIM_SIMD_MATRICES(float3) __SIM_SIMD_MATRICES(float4)

#endif
