// Activation functions on vectors, within about 1e-6. NaN stays NaN, and infinities give what PyTorch gives.
#pragma once

#include "vector_path.h"

namespace tensorsmith {
namespace {

// Adding this to a small float rounds it half to even, and leaves that integer in the low bits of the sum.
constexpr float kRounder = 0x1.8p23f;

template <class V>
struct Functions {
  using Floats = typename V::Floats;
  using Words = typename V::Words;

  static TENSORSMITH_INLINE Floats abs(Floats x) { return (Floats)((Words)x & 0x7fffffffu); }

  // The coefficients run from the highest power down.
  template <class... Rest>
  static TENSORSMITH_INLINE Floats polynomial(Floats x, float highest, Rest... rest) {
    Floats sum = V::splat(highest);
    ((sum = V::multiply_add(sum, x, V::splat(rest))), ...);
    return sum;
  }

  // 2^n * e^r, with |r| at most ln(2) / 2. At the two limits, the bits of 2^n are those of zero and infinity.
  static TENSORSMITH_INLINE Floats exp(Floats x) {
    x = x < -88.0f ? V::splat(-88.0f) : x;
    x = x > 89.0f ? V::splat(89.0f) : x;
    const Floats shifted = V::multiply_add(x, V::splat(1.44269504f), V::splat(kRounder + 127));
    const Floats n = shifted - (kRounder + 127);
    // ln(2) comes in two parts, the first of which n multiplies exactly.
    Floats r = V::multiply_add(n, V::splat(-0.693359375f), x);
    r = V::multiply_add(n, V::splat(2.12194440e-4f), r);
    const Floats series = polynomial(r, 1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f);
    return series * (Floats)((Words)shifted << 23);
  }

  static TENSORSMITH_INLINE Floats sigmoid(Floats x) { return 1.0f / (1.0f + exp(-x)); }
  static TENSORSMITH_INLINE Floats silu(Floats x) { return x / (1.0f + exp(-x)); }

  // Near zero the quotient cancels, so the series takes over.
  static TENSORSMITH_INLINE Floats tanh(Floats x) {
    const Floats series = x * polynomial(x * x, -17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f);
    return abs(x) < 0.25f ? series : 1.0f - 2.0f / (exp(x + x) + 1.0f);
  }

  // The normal distribution's tail is erfc(|x| / sqrt(2)) / 2, by Abramowitz and Stegun's formula 7.1.26.
  static TENSORSMITH_INLINE Floats gelu(Floats x) {
    const Floats t = 1.0f / V::multiply_add(abs(x), V::splat(0.3275911f * 0.70710678f), V::splat(1.0f));
    const Floats fit = polynomial(t, 1.061405429f / 2, -1.453152027f / 2, 1.421413741f / 2, -0.284496736f / 2,
                                  0.254829592f / 2);
    const Floats tail = t * fit * exp(x * x * -0.5f);
    return x * (x < 0.0f ? tail : 1.0f - tail);
  }

  // (1 + tanh(u)) / 2 is sigmoid(2u).
  static TENSORSMITH_INLINE Floats gelu_tanh(Floats x) {
    constexpr float kFactor = -2 * 0.79788456f;
    return x / (1.0f + exp(x * polynomial(x * x, kFactor * 0.044715f, kFactor)));
  }
};

}  // namespace
}  // namespace tensorsmith
