#include <MetalPerformancePrimitives/MPPTensorOpsMatMul2d.h>
