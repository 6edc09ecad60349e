// Each member starts on a share of its own, so that it reads neighbouring weights and seldom meets another.
#include "program/team.h"

#include <algorithm>
#include <thread>

namespace tensorsmith::program {
namespace {

// Half of a small second-level cache, asked for in bursts between which a helper looks for work.
constexpr int64_t kFetchedBytes = 256 << 10, kBurstBytes = 16 * kCacheLine;

// With more threads than CPUs, the thread that is waited for may need this one's.
class Waiting {
 public:
  void turn() {
    if (++turns_ > kSpins) return std::this_thread::yield();
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }

 private:
  static constexpr int64_t kSpins = 2048;
  int64_t turns_ = 0;
};

bool holds_a_task(uint64_t range) { return static_cast<uint32_t>(range) < range >> 32; }

}  // namespace

bool Team::Share::open() const { return holds_a_task(range.load(std::memory_order_relaxed)); }

void Team::help(int64_t member) {
  const Bytes* fetching = nullptr;
  int64_t next = 0, end = 0;
  for (Waiting waiting; !dismissed_.load(std::memory_order_relaxed);) {
    if (shares_[member].open()) {
      work(member);
      waiting = {};
    } else if (const Bytes* expected = expected_.load(std::memory_order_acquire); expected != fetching) {
      fetching = expected;
      const int64_t share = expected->size / members_.load(std::memory_order_relaxed);
      next = member * share;
      end = next + std::min(share, kFetchedBytes);
    } else if (next < end) {
      for (const int64_t stop = std::min(end, next + kBurstBytes); next < stop; next += kCacheLine)
        __builtin_prefetch(fetching->data + next, 0, 2);
    } else {
      waiting.turn();
    }
  }
}

void Team::run_loop(int64_t count, Body body, void* context) {
  body_ = body;
  context_ = context;
  unfinished_.store(count, std::memory_order_relaxed);
  const int64_t members = members_.load(std::memory_order_relaxed);
  for (int64_t member = members - 1; member >= 0; --member) {
    const uint64_t first = count * member / members, end = count * (member + 1) / members;
    shares_[member].range.store(end << 32 | first, std::memory_order_release);
  }
  work(0);
  for (Waiting waiting; unfinished_.load(std::memory_order_acquire) > 0;) waiting.turn();
}

void Team::work(int64_t member) {
  const int64_t members = members_.load(std::memory_order_relaxed);
  int64_t done = 0;
  for (int64_t step = 0; step < members; ++step) {
    for (Share& share = shares_[(member + step) % members]; share.open(); ++done) {
      const uint64_t range = share.range.fetch_add(1, std::memory_order_acquire);
      if (!holds_a_task(range)) break;
      body_(context_, static_cast<uint32_t>(range));
    }
  }
  if (done > 0) unfinished_.fetch_sub(done, std::memory_order_release);
}

}  // namespace tensorsmith::program
