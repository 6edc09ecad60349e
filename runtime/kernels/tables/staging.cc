// Sizes the slots, and hands them out without a lock.
#include "tables/staging.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <thread>

#include "tables/checksum.h"
#include "tables/memory.h"

namespace tensorsmith::tables {
namespace {

// A slot holds the misses that the disk sees at once, so a few large slots are better than many small ones.
constexpr int64_t kGoodSlot = 64 << 10, kLargestSlot = 512 << 10;
// Threads that wait for the disk leave their CPUs to others.
constexpr int64_t kSlotsPerCpu = 2, kSpareSlots = 8;
constexpr int kYields = 50;
constexpr std::chrono::microseconds kNap{50};

}  // namespace

Staging::Staging(int64_t bytes, int64_t widest) {
  if (widest == 0) return;
  const int64_t wanted = kSlotsPerCpu * std::max(1u, std::thread::hardware_concurrency());
  const int64_t good = std::clamp(bytes / wanted, kGoodSlot, kLargestSlot) + 4 * widest;
  slot_bytes_ = std::min(bytes, good) / kCacheLine * kCacheLine;
  read_bytes_ = round_up(std::max(kPage, widest + 8), kCacheLine);
  holders_ = std::vector<Holder>(std::min(bytes / slot_bytes_, wanted + kSpareSlots));
  memory_ = resident_zeros(holders_.size() * slot_bytes_);
}

Staging::Lease::Lease(Staging& staging) {
  const int process = getpid();
  for (int64_t round = 0;; ++round) {
    for (size_t index = 0; index < staging.holders_.size(); ++index) {
      holder_ = &staging.holders_[index].process;
      if (holder_->load(std::memory_order_relaxed) != process &&
          holder_->exchange(process, std::memory_order_acquire) != process) {
        memory_ = staging.memory_.get() + index * staging.slot_bytes_;
        return;
      }
    }
    if (round < kYields) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(kNap);
    }
  }
}

}  // namespace tensorsmith::tables
