// Scalar types, and the macros that every Metal source can rely on.

#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#pragma OPENCL EXTENSION __cl_clang_bitfields : enable

#define METAL_FUNC inline __attribute__((always_inline))
#define __HAVE_BFLOAT__ 1
#if __METAL_VERSION__ >= 400
#define __HAVE_TENSOR__ 1
#endif

typedef __bf16 bfloat;
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t, ptrdiff_t, intptr_t;
typedef unsigned char uchar, uint8_t;
typedef unsigned short ushort, uint16_t;
typedef unsigned int uint, uint32_t;
typedef unsigned long ulong, uint64_t, size_t, uintptr_t;

template <typename To, typename From>
constexpr To as_type(From value) {
  static_assert(sizeof(To) == sizeof(From), "as_type needs two types of the same size");
  return __builtin_bit_cast(To, value);
}

// Faults in a checked launch, with a string literal as the message.
#if __SIM_CHECKED
#define __SIM_REQUIRE(condition, message) \
  if (!(condition)) __sim_fault(ulong(message))
#else
#define __SIM_REQUIRE(condition, message)
#endif
