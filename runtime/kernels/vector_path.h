// A vector path is every kernel, compiled for one instruction set. One is chosen when an operator is created.
#pragma once

// The files in paths/ include this before they enable their instructions. Whatever the kernels take from
// other headers is therefore included here, so that no function shared between files holds such instructions.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "attention/job.h"
#include "bag/found.h"
#include "bag/job.h"
#include "buffer.h"
#include "linear/job.h"
#include "packed/job.h"
#include "tables/map.h"

namespace tensorsmith {

struct Kernels {
  int64_t lanes;
  // These two give false if an id is outside the table.
  bool (*pool_bags)(const bag::Job&, int64_t first, int64_t last);
  bool (*find_rows)(const bag::Job&, const tables::Map&, tables::Chunk&);
  void (*pool_found)(const bag::Job&, const bag::Found&, bag::Progress&);
  void (*round_rows)(const linear::Job&, int64_t first, int64_t last);
  void (*multiply_floats)(const linear::Job&, const linear::Tile&);
  void (*multiply_integers)(const linear::Job&, const linear::Tile&);
  // `turned` has room for one head of keys.
  void (*store_tokens)(const attention::Job&, const attention::Task&, float* turned);
  void (*attend)(const attention::Job&, const attention::Task&, float* scratch);
  void (*project_adapters)(const lora::Job&, int64_t first, int64_t last, int64_t count);
  void (*attend_packed)(const packed::Job&, const packed::Task&, float* scratch);
};

// Each may be called only on a CPU that has its instructions.
Kernels portable_kernels();
Kernels avx2_kernels();
Kernels avx_vnni_kernels();
Kernels avx512_kernels();
Kernels avx512_vnni_kernels();

// The names of the paths that this CPU has, from worst to best, and then null.
const char* supported_path(size_t index);

// The best path, or the one that TENSORSMITH_ISA names. Throws if the CPU lacks that one.
Kernels choose_kernels();

}  // namespace tensorsmith

// Code between these two may use the named instructions, whatever the compiler's flags are.
#define TENSORSMITH_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define TENSORSMITH_BEGIN_TARGET(features) \
  TENSORSMITH_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define TENSORSMITH_END_TARGET TENSORSMITH_PRAGMA(clang attribute pop)
#else
#define TENSORSMITH_BEGIN_TARGET(features) \
  TENSORSMITH_PRAGMA(GCC push_options) TENSORSMITH_PRAGMA(GCC target(features))
#define TENSORSMITH_END_TARGET TENSORSMITH_PRAGMA(GCC pop_options)
#endif

// Loops over registers must be unrolled and their bodies inlined, or the registers become arrays in memory.
#define TENSORSMITH_UNROLL _Pragma("GCC unroll 16")
#define TENSORSMITH_INLINE inline __attribute__((always_inline))
