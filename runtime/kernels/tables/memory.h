// Memory that is resident from the start, so that a process that has loaded does not grow as it serves.
#pragma once

#include <sys/mman.h>

#include "buffer.h"

namespace tensorsmith::tables {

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

}  // namespace tensorsmith::tables
