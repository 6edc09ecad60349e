// Finds the rows for as many ids as a fixed piece of memory has room for. They may be of several lookups.
#pragma once

#include "tables/misses.h"
#include "vector_path.h"

namespace tensorsmith::tables {

class Round {
 public:
  // `memory` starts on a cache line. With no `read_bytes`, it serves only tables that have no cold rows.
  Round(const Kernels& kernels, uint8_t* memory, int64_t bytes, int64_t read_bytes);

  // Takes ids from `position` up to `end` while there is room, which an empty round has for one at least.
  // Gives how many it took, or -1 if one is outside the table.
  int64_t add(const bag::Job& job, int64_t position, int64_t end);
  // After this, and until `clear`, every row that was added can be read.
  void fetch_misses();
  void clear() { count_ = miss_count_ = searched_ = staged_ = 0; }

  int64_t count() const { return count_; }
  const uint8_t* const* rows() const { return rows_; }
  const uint8_t* kinds() const { return kinds_; }

 private:
  int64_t room(const Store& store) const;
  // Gives how many of the ids are pinned, or -1 if one is outside the table.
  int64_t add_chunk(const bag::Job& job, int64_t position, int64_t size);
  // Gives where the row will be once the misses are fetched.
  const uint8_t* stage(Store& store, const Section& section, int64_t position);
  // As late as there is room for, by when the shards have come from memory.
  void search_caches();

  const Kernels& kernels_;
  const uint8_t** rows_;
  uint8_t *kinds_, *buffer_, *staging_;
  Miss* misses_;
  int64_t most_ids_, most_misses_, most_staged_;
  int64_t count_ = 0, miss_count_ = 0, staged_ = 0;
  int64_t searched_ = 0;  // This many of the misses are known to be in no cache.
};

}  // namespace tensorsmith::tables
