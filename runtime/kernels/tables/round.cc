// Takes ids through the map, the pool and the cache a chunk at a time, so that their waits for memory
// overlap.
#include "tables/round.h"

#include <algorithm>

#include "tables/memory.h"

namespace tensorsmith::tables {
namespace {

constexpr int64_t kChunk = Chunk::kMostIds, kSmallestChunk = 8;
constexpr int64_t kIdBytes = sizeof(const uint8_t*) + 1;

}  // namespace

Round::Round(const Kernels& kernels, uint8_t* memory, int64_t bytes, int64_t read_bytes)
    : kernels_(kernels), buffer_(memory) {
  // A vector may reach a line past the last staged row.
  const int64_t free = bytes - read_bytes - kCacheLine;
  most_ids_ = (read_bytes ? free / 5 : free) / kIdBytes;
  most_misses_ = read_bytes ? free / 7 / sizeof(Miss) : 0;
  misses_ = reinterpret_cast<Miss*>(memory + read_bytes);
  rows_ = reinterpret_cast<const uint8_t**>(misses_ + most_misses_);
  kinds_ = reinterpret_cast<uint8_t*>(rows_ + most_ids_);
  staging_ = memory + round_up(kinds_ + most_ids_ - memory, kCacheLine);
  most_staged_ = memory + bytes - kCacheLine - staging_;
}

int64_t Round::add(const bag::Job& job, int64_t position, int64_t end) {
  const int64_t before = count_;
  int64_t pinned = 0;
  while (position < end) {
    if (most_misses_ - miss_count_ < kChunk) search_caches();
    const int64_t most = std::min(room(*job.store), kChunk), size = std::min(most, end - position);
    if (count_ > 0 && most < std::min(kSmallestChunk, end - position)) break;
    const int64_t more = add_chunk(job, position, size);
    if (more < 0) return -1;
    pinned += more;
    position += size;
  }
  job.store->count(kPinnedHits, pinned);
  return count_ - before;
}

void Round::fetch_misses() {
  search_caches();
  fetch(misses_, misses_ + miss_count_, buffer_);
}

void Round::search_caches() {
  searched_ = miss_count_ = take_cached(misses_ + searched_, misses_ + miss_count_) - misses_;
}

// As if every id were a miss.
int64_t Round::room(const Store& store) const {
  const int64_t ids = most_ids_ - count_;
  if (!store.has_cold_rows()) return ids;
  return std::min({ids, most_misses_ - miss_count_, (most_staged_ - staged_) / store.widest_cold()});
}

int64_t Round::add_chunk(const bag::Job& job, int64_t position, int64_t size) {
  Store& store = *job.store;
  Chunk chunk;
  chunk.first = position;
  chunk.size = size;
  chunk.rows = rows_ + count_;
  chunk.kinds = kinds_ + count_;
  if (!kernels_.find_rows(job, store.map(), chunk)) return -1;

  const int64_t cold_before = miss_count_;
  for (const Chunk::Far* far = chunk.far; far < chunk.far + chunk.far_count; ++far) {
    const Section& section = store.section_of(far->position);
    if (const int64_t index = far->position - section.first; index < section.pinned) {
      chunk.rows[far->place] = section.pinned_row(index);
      prefetch_row(chunk.rows[far->place], section.row_bytes, section.interleaved);
    } else {
      chunk.rows[far->place] = stage(store, section, far->position);
      chunk.kinds[far->place] = static_cast<uint8_t>(section.format);
    }
  }
  count_ += size;
  return chunk.held - (miss_count_ - cold_before);
}

const uint8_t* Round::stage(Store& store, const Section& section, int64_t position) {
  uint8_t* to = staging_ + staged_;
  staged_ += section.row_bytes;
  store.cache().prefetch_shard(position);
  const int64_t block = (position - section.first) / section.block_rows;
  misses_[miss_count_++] = {&store, position, section.block_at(block), to};
  return to;
}

}  // namespace tensorsmith::tables
