// The memory in which threads gather cold rows: a fixed number of equal slots, for all tables of a session.
#pragma once

#include <atomic>
#include <vector>

#include "buffer.h"

namespace tensorsmith::tables {

class Staging {
 public:
  // Takes at most `bytes`, which are enough for one slot. `widest` is the widest cold row, or 0 for none.
  Staging(int64_t bytes, int64_t widest);

  int64_t slot_bytes() const { return slot_bytes_; }
  // The most that one read brings.
  int64_t read_bytes() const { return read_bytes_; }

  // Waits while every slot is in use.
  class Lease {
   public:
    explicit Lease(Staging& staging);
    Lease(const Lease&) = delete;
    ~Lease() { holder_->store(0, std::memory_order_release); }
    uint8_t* memory() const { return memory_; }

   private:
    std::atomic<int>* holder_;
    uint8_t* memory_;
  };

 private:
  // The id of the process that holds a slot, or 0. To a forked child, what its parent held is free.
  struct alignas(kCacheLine) Holder {
    std::atomic<int> process{0};
  };

  int64_t slot_bytes_ = 0, read_bytes_ = 0;
  std::vector<Holder> holders_;
  Buffer<uint8_t> memory_;
};

}  // namespace tensorsmith::tables
