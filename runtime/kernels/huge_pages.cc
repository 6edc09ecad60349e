// Cuts weights from regions of huge pages. A region is unmapped with the last of its weights.
#include "huge_pages.h"

#include <sys/mman.h>

#include <algorithm>

#include "buffer.h"

namespace tensorsmith {
namespace {

constexpr int64_t kHugePage = 2 << 20, kRegionBytes = 16 * kHugePage;
#ifdef __SANITIZE_ADDRESS__
// AddressSanitizer sees the ends of ordinary allocations only.
constexpr int64_t kSmallest = INT64_MAX;
#else
// A model with nothing larger fits the address cache, and should not pay for a whole huge page.
constexpr int64_t kSmallest = 16 << 10;
#endif

class Region {
 public:
  explicit Region(int64_t bytes) : mapped_(round_up(bytes, kHugePage) + kHugePage) {
    start_ = mmap(nullptr, mapped_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start_ == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
    // A system that refuses gives small pages, which are only slower.
    madvise(start_, mapped_, MADV_HUGEPAGE);
#endif
    used_ = -reinterpret_cast<uintptr_t>(start_) % kHugePage;
  }
  Region(const Region&) = delete;
  ~Region() { munmap(start_, mapped_); }

  bool holds(int64_t bytes) const { return bytes <= mapped_ - used_; }

  uint8_t* take(int64_t bytes) {
    uint8_t* taken = static_cast<uint8_t*>(start_) + used_;
    used_ += round_up(bytes, kCacheLine);
    return taken;
  }

 private:
  void* start_;
  int64_t mapped_, used_;
};

}  // namespace

std::shared_ptr<uint8_t> allocate_weights(int64_t bytes) {
  if (bytes < kSmallest) {
    const auto buffer = std::make_shared<Buffer<uint8_t>>(Buffer<uint8_t>::zeros(bytes));
    return {buffer, buffer->get()};
  }
  // One thread loads a whole model, so its layers lie in the order in which a step reads them.
  thread_local std::weak_ptr<Region> latest;
  std::shared_ptr<Region> region = latest.lock();
  if (!region || !region->holds(bytes))
    latest = region = std::make_shared<Region>(std::max(bytes, kRegionBytes));
  return {region, region->take(bytes)};
}

}  // namespace tensorsmith
