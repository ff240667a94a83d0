#include <steelkit/core/math.h>
#include <steelkit/core/operands.h>

// out = gelu(y + bias) + residual, while each sum y is a float in a register.
template <typename T>
struct GeluResidual {
  steelkit::PerColumn<T> bias;
  steelkit::Tensor<T, 0> residual;

  // `at` is always inside the result, so these reads need no bounds checks.
  float apply(float y, steelkit::Position<0> at) const thread {
    const float x = y + float(bias.get(at));
    return 0.5f * x * steelkit::math::one_plus_erf(x * 0.70710678f) + float(residual.get(at));
  }
};
