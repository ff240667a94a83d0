// mpp::tensor_ops::matmul2d, and the reductions of its results.

#ifndef __SIM_MPP_MATMUL2D
#define __SIM_MPP_MATMUL2D

#include <metal_tensor>

#if __METAL_VERSION__ >= 400
#include "tensor/descriptor.h"
#include "tensor/matmul.h"
#include "tensor/reductions.h"
#endif

#endif
