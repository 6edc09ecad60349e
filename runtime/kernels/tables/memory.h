// Allocates the memory that holds rows, and has rows fetched from it ahead of their use.
#pragma once

#include <sys/mman.h>

#include <algorithm>

#include "bag/found.h"
#include "buffer.h"

namespace tensorsmith::tables {

// Resident from the start, so that a process that has loaded does not grow as it serves.
inline Buffer<uint8_t> resident_zeros(int64_t bytes) {
  Buffer<uint8_t> buffer(bytes);
#ifdef MADV_HUGEPAGE
  // Only the huge pages that lie wholly inside, since one more would pass the budget. A refusal does no harm.
  constexpr int64_t kHugePage = 2 << 20;
  const int64_t skipped = -reinterpret_cast<uintptr_t>(buffer.get()) % kHugePage;
  if (bytes - skipped >= kHugePage)
    madvise(buffer.get() + skipped, (bytes - skipped) / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
  std::memset(buffer.get(), 0, bytes);
  return buffer;
}

// Its first lines. The processor follows a wider row by itself.
inline void prefetch_row(const uint8_t* row, int64_t bytes, bool interleaved = false) {
  const int64_t asked = std::min(bytes, 8 * kCacheLine), stride = interleaved ? bag::kStripRows : 1;
  for (int64_t byte = 0; byte < asked; byte += kCacheLine) __builtin_prefetch(row + byte * stride);
  if (!interleaved) __builtin_prefetch(row + asked - 1);
}

}  // namespace tensorsmith::tables
