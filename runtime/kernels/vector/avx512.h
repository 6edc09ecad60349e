// The operations of vector/portable.h in AVX-512 F, BW, DQ and VL.
#pragma once

#include <immintrin.h>

#include "vector_path.h"

namespace tensorsmith {
namespace {

struct Avx512 {
  using Floats = float __attribute__((vector_size(64)));
  using Ints = int32_t __attribute__((vector_size(64)));
  using Words = uint32_t __attribute__((vector_size(64)));

  static constexpr int kLanes = 16;
  static constexpr int kFloatRows = 8;
  static constexpr int kIntegerRows = 6;
  static constexpr bool kWideProducts = false;
  // The conversions below are masked with this because GCC 12 warns, wrongly, about their plain forms.
  static constexpr uint16_t kAll = 0xffff;

  static Floats splat(float value) { return _mm512_set1_ps(value); }
  static Ints splat(int32_t value) { return (Ints)_mm512_set1_epi32(value); }
  static Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

  static Ints load_uint8(const uint8_t* from) {
    return (Ints)_mm512_maskz_cvtepu8_epi32(kAll, _mm_loadu_si128((const __m128i*)from));
  }
  static Ints load_int8(const uint8_t* from) {
    return (Ints)_mm512_maskz_cvtepi8_epi32(kAll, _mm_loadu_si128((const __m128i*)from));
  }
  static float load_half(const uint8_t* from) {
    return _mm_cvtss_f32(_mm_cvtph_ps(_mm_cvtsi32_si128(from[0] | from[1] << 8)));
  }
  static Floats load_halves(const uint8_t* from) {
    return _mm512_maskz_cvtph_ps(kAll, _mm256_loadu_si256((const __m256i*)from));
  }
  static Floats load_e4m3_as_halves(const uint8_t* from) {
    const __m256i moved = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)from)), 7);
    return _mm512_maskz_cvtph_ps(kAll, _mm256_andnot_si256(_mm256_set1_epi16(0x4000), moved));
  }

  static void store_codes(uint8_t* row, int64_t first, Ints codes) {
    const __m128i order = _mm_setr_epi8(0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15);
    const __m128i bytes = _mm512_maskz_cvtepi32_epi8(kAll, (__m512i)codes);
    _mm_storeu_si128((__m128i*)(row + first), _mm_shuffle_epi8(bytes, order));
  }

  static Ints products(Ints u, Ints s) { return (Ints)_mm512_maddubs_epi16((__m512i)u, (__m512i)s); }
  static Ints add_products(Ints sums, Ints u, Ints s) {
    return (Ints)_mm512_add_epi16((__m512i)sums, (__m512i)products(u, s));
  }
  static Ints widen(Ints sums) { return (Ints)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi16(1)); }
  static void pin(Ints& sums) { asm volatile("" : "+v"(sums)); }
};

}  // namespace
}  // namespace tensorsmith
