// The avx512 path, with one instruction that adds four byte products into 32 bits.
#ifdef __x86_64__
#include <immintrin.h>

#include "vector_path.h"

TENSORSMITH_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
#include "linear/integers.h"
#include "vector/avx512.h"

namespace tensorsmith {
namespace {

struct Avx512Vnni : Avx512 {
  static constexpr int kIntegerRows = 8;
  static constexpr bool kWideProducts = true;

  static Ints add_products(Ints sums, Ints u, Ints s) {
    return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)u, (__m512i)s);
  }
};

}  // namespace
}  // namespace tensorsmith
TENSORSMITH_END_TARGET

tensorsmith::Kernels tensorsmith::avx512_vnni_kernels() {
  Kernels kernels = avx512_kernels();
  kernels.multiply_integers = linear::multiply_integers<Avx512Vnni>;
  return kernels;
}
#endif
