// Finds which vector paths this CPU has, and chooses one.
#include "vector_path.h"

#include <cstdlib>
#include <stdexcept>
#include <string>

#ifdef __x86_64__
#include <cpuid.h>
#endif

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "tables and weights are stored little-endian");

namespace tensorsmith {
namespace {

struct Path {
  const char* name;
  bool supported;
  Kernels (*kernels)();
};

#ifdef __x86_64__
// Not every compiler's __builtin_cpu_supports knows F16C and AVX-VNNI, so those two are read directly.
bool has_avx2() {
  unsigned a, b, c, d;
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  return f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

bool has_avx_vnni() {
  unsigned a, b, c, d;
  return has_avx2() && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & bit_AVXVNNI);
}

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}
#endif

const Path* nth_supported(size_t index) {
  static const Path paths[] = {
      {"portable", true, portable_kernels},
#ifdef __x86_64__
      {"avx2", has_avx2(), avx2_kernels},
      {"avx_vnni", has_avx_vnni(), avx_vnni_kernels},
      {"avx512", has_avx512(), avx512_kernels},
      {"avx512_vnni", has_avx512() && __builtin_cpu_supports("avx512vnni"), avx512_vnni_kernels},
#endif
  };
  for (const Path& path : paths) {
    if (path.supported && index-- == 0) return &path;
  }
  return nullptr;
}

}  // namespace

const char* supported_path(size_t index) {
  const Path* path = nth_supported(index);
  return path ? path->name : nullptr;
}

Kernels choose_kernels() {
  const char* variable = std::getenv("TENSORSMITH_ISA");
  const std::string forced = variable ? variable : "";
  const Path* chosen = nullptr;
  std::string known;
  for (size_t index = 0; const Path* path = nth_supported(index); ++index) {
    if (forced.empty() || forced == path->name) chosen = path;
    known += std::string(index == 0 ? "" : ", ") + path->name;
  }
  if (chosen == nullptr) {
    throw std::runtime_error("TENSORSMITH_ISA is '" + forced +
                             "', which is not a vector path of this CPU. Unset it, or use one of: " + known);
  }
  return chosen->kernels();
}

}  // namespace tensorsmith
