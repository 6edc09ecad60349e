// The operations of vector/portable.h in AVX2, with FMA and F16C.
#pragma once

#include <immintrin.h>

#include "vector_path.h"

namespace tensorsmith {
namespace {

struct Avx2 {
  using Floats = float __attribute__((vector_size(32)));
  using Ints = int32_t __attribute__((vector_size(32)));
  using Words = uint32_t __attribute__((vector_size(32)));

  static constexpr int kLanes = 8;
  static constexpr int kFloatRows = 6;
  // Six sums, four vectors of weights, the ones for `widen` and four temporaries fill the sixteen registers.
  static constexpr int kIntegerRows = 3;
  static constexpr bool kWideProducts = false;

  static Floats splat(float value) { return _mm256_set1_ps(value); }
  static Ints splat(int32_t value) { return (Ints)_mm256_set1_epi32(value); }
  static Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

  static Ints load_uint8(const uint8_t* from) { return (Ints)_mm256_cvtepu8_epi32(_mm_loadu_si64(from)); }
  static Ints load_int8(const uint8_t* from) { return (Ints)_mm256_cvtepi8_epi32(_mm_loadu_si64(from)); }
  static float load_half(const uint8_t* from) {
    return _mm_cvtss_f32(_mm_cvtph_ps(_mm_cvtsi32_si128(from[0] | from[1] << 8)));
  }
  static Floats load_halves(const uint8_t* from) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)from));
  }
  static Floats load_e4m3_as_halves(const uint8_t* from) {
    const __m128i moved = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadu_si64(from)), 7);
    return _mm256_cvtph_ps(_mm_andnot_si128(_mm_set1_epi16(0x4000), moved));
  }

  static void store_codes(uint8_t* row, int64_t first, Ints codes) {
    const __m256i order = _mm256_setr_epi8(0, 4, -1, -1, 8, 12, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1,  //
                                           -1, -1, 0, 4, -1, -1, 8, 12, -1, -1, -1, -1, -1, -1, -1, -1);
    const __m256i placed = _mm256_shuffle_epi8((__m256i)codes, order);
    const __m128i step = _mm_or_si128(_mm256_castsi256_si128(placed), _mm256_extracti128_si256(placed, 1));
    std::memcpy(row + first, &step, kLanes);
  }

  static Ints products(Ints u, Ints s) { return (Ints)_mm256_maddubs_epi16((__m256i)u, (__m256i)s); }
  static Ints add_products(Ints sums, Ints u, Ints s) {
    return (Ints)_mm256_add_epi16((__m256i)sums, (__m256i)products(u, s));
  }
  static Ints widen(Ints sums) { return (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1)); }
  static void pin(Ints& sums) { asm volatile("" : "+x"(sums)); }
};

}  // namespace
}  // namespace tensorsmith
