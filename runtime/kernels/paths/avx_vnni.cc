// The avx2 path, with one instruction that adds four byte products into 32 bits.
#ifdef __x86_64__
#include <immintrin.h>

#include "vector_path.h"

TENSORSMITH_BEGIN_TARGET("avx2,fma,f16c,avxvnni")
#include "linear/integers.h"
#include "vector/avx2.h"

namespace tensorsmith {
namespace {

struct AvxVnni : Avx2 {
  static constexpr int kIntegerRows = 4;
  static constexpr bool kWideProducts = true;

  static Ints add_products(Ints sums, Ints u, Ints s) {
    return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)u, (__m256i)s);
  }
};

}  // namespace
}  // namespace tensorsmith
TENSORSMITH_END_TARGET

tensorsmith::Kernels tensorsmith::avx_vnni_kernels() {
  Kernels kernels = avx2_kernels();
  kernels.multiply_integers = linear::multiply_integers<AvxVnni>;
  return kernels;
}
#endif
