// Threads that stay together for a whole program. One leads, and the others help with its loops.
//
// The leader never waits for a helper to arrive, only for tasks that a helper has begun. So any number may
// come.
#pragma once

#include <atomic>

#include "buffer.h"

namespace tensorsmith::program {

class Team {
 public:
  static constexpr int64_t kMostMembers = 128;
  using Body = void (*)(void* context, size_t index);

  // 0 for the leader.
  int64_t join() { return members_.fetch_add(1); }
  // Works on the leader's loops until it calls `dismiss`.
  void help(int64_t member);

  void run_loop(int64_t count, Body body, void* context);
  // Idle helpers fetch their shares of these weights, so that memory is busy while the leader works alone.
  void expect(const Bytes* weights) { expected_.store(weights, std::memory_order_release); }
  void dismiss() { dismissed_.store(true, std::memory_order_relaxed); }

 private:
  // A member's share of a loop: the end in the high half, and the next task in the low half.
  struct alignas(kCacheLine) Share {
    std::atomic<uint64_t> range{0};
    bool open() const;
  };

  // Takes the member's own tasks, and then what is left of the others'.
  void work(int64_t member);

  Share shares_[kMostMembers];
  // These two change only while no task is open or running.
  alignas(kCacheLine) Body body_ = nullptr;
  void* context_ = nullptr;
  alignas(kCacheLine) std::atomic<int64_t> unfinished_{0};
  alignas(kCacheLine) std::atomic<const Bytes*> expected_{nullptr};
  std::atomic<int64_t> members_{0};
  std::atomic<bool> dismissed_{false};
};

}  // namespace tensorsmith::program
