// Turns floats into each cache format's codes, and back.
#pragma once

#include "vector/functions.h"
#include "vector/memory.h"

namespace tensorsmith::attention {
namespace {

template <class V, Format kFormat>
struct Codes {
  using Floats = typename V::Floats;
  using Ints = typename V::Ints;

  static constexpr int64_t kBytes = code_bytes(kFormat);
  static constexpr int64_t kScaleBytes = kFormat == Format::kFp16 ? 2 : 4;
  static constexpr bool kScaled = kFormat != Format::kFp32;
  static constexpr float kLargestHalf = 65504;

  // A number is this times the result of `load_scales`.
  static TENSORSMITH_INLINE Floats load_codes(const uint8_t* from) {
    if constexpr (kFormat == Format::kFp32) return load<Floats>(from);
    if constexpr (kFormat == Format::kFp16) return V::load_halves(from);
    if constexpr (kFormat == Format::kInt8) return to_floats<V>(V::load_int8(from));
    if constexpr (kFormat == Format::kFp8) return V::load_e4m3_as_halves(from);
  }

  static TENSORSMITH_INLINE Floats load_scales(const uint8_t* from) {
    if constexpr (kFormat == Format::kFp16) return V::load_halves(from);
    return kFormat == Format::kFp8 ? load<Floats>(from) * 256.0f : load<Floats>(from);
  }

  // Stores the scale for numbers up to `largest`, and returns it as stored. `poison` is zero or NaN.
  static TENSORSMITH_INLINE float store_scale(uint8_t* to, float largest, float poison) {
    if constexpr (kFormat == Format::kFp16) {
      const float whole = largest <= 32768 ? 1 : std::min(__builtin_ceilf(largest / 32768), kLargestHalf);
      store(to, static_cast<uint16_t>(poison == 0 ? small_float<5, 10>(V::splat(whole))[0] : 0x7e00));
      return V::load_half(to);
    }
    const float scale = std::max(largest / (kFormat == Format::kInt8 ? 127 : 448), 0x1p-100f) + poison;
    store(to, scale);
    return scale;
  }

  // Each lane's low bytes are the code of `x / scale`.
  static TENSORSMITH_INLINE Ints encode(Floats x, float scale) {
    if constexpr (kFormat == Format::kFp32) return (Ints)x;
    if (scale != 1) x = x / scale;
    // The scale keeps a NaN. In a code it would also reach the tokens that give this one no weight.
    x = x == x ? x : Floats{};
    if constexpr (kFormat == Format::kInt8) return (Ints)(x + kRounder);
    if constexpr (kFormat == Format::kFp8) return small_float<4, 3>(x);
    x = x > kLargestHalf ? V::splat(kLargestHalf) : x;
    return small_float<5, 10>(x < -kLargestHalf ? V::splat(-kLargestHalf) : x);
  }

 private:
  // The bits of the nearest such float, which must be finite. Adding a number whose last place is that
  // float's rounds half to even, and leaves the count of such places in the low bits of the sum.
  template <int kExponent, int kFraction>
  static TENSORSMITH_INLINE Ints small_float(Floats x) {
    constexpr int32_t kLowest = 127 + 2 - (1 << (kExponent - 1));
    const Floats magnitude = Functions<V>::abs(x);
    Ints exponent = (Ints)magnitude >> 23;
    exponent = exponent < kLowest ? V::splat(kLowest) : exponent;
    const Ints rounder = (exponent + (23 - kFraction)) << 23;
    const Ints places = (Ints)(magnitude + (Floats)rounder) - rounder;
    return (places + ((exponent - kLowest) << kFraction)) | ((x < 0.0f) & (1 << (kExponent + kFraction)));
  }
};

}  // namespace
}  // namespace tensorsmith::attention
