// Cold rows that are in use. A row's hash picks a shard, which evicts by LRU and admits by frequency
// (TinyLFU).
#pragma once

#include "buffer.h"
#include "tables/checksum.h"

namespace tensorsmith::tables {

// Safe under many threads. Rows are copied in and out, so no caller ever holds a slot.
class Cache {
 public:
  enum class Outcome { kKept, kEvicted, kRejected };

  Cache() = default;
  Cache(int64_t shards, int64_t slot_bytes);

  // Two steps ahead of `take`.
  void prefetch_shard(uint64_t position) const {
    const uint8_t* shard = shard_at(mix(position));
    __builtin_prefetch(shard, 1);
    __builtin_prefetch(shard + kCacheLine, 1);
  }
  // One step ahead. It takes no lock, since a wrong guess only costs time.
  void prefetch_slot(uint64_t position, int64_t bytes) const;
  // Counts a use of the row, whether it is there or not.
  bool take(uint64_t position, uint8_t* to, int64_t bytes);
  // A full shard takes it only if it has lately been used more often than the least recently used row.
  Outcome offer(uint64_t position, const uint8_t* row, int64_t bytes);

 private:
  uint8_t* shard_at(uint64_t hash) const { return memory_.get() + ((hash >> 32) * shards_ >> 32) * stride_; }

  Buffer<uint8_t> memory_;
  uint64_t shards_ = 0;
  int64_t slot_bytes_ = 0, stride_ = 0;
};

}  // namespace tensorsmith::tables
