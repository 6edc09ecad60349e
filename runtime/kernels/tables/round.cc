// Takes ids through the map, the pool and the cache a chunk at a time, so that their waits for memory
// overlap.
#include "tables/round.h"

#include <algorithm>

namespace tensorsmith::tables {
namespace {

constexpr int64_t kChunk = 128, kSmallestChunk = 8;
constexpr int64_t kIdBytes = sizeof(const uint8_t*) + 1;

}  // namespace

Round::Round(uint8_t* memory, int64_t bytes, int64_t read_bytes) : buffer_(memory) {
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
  Counts counts;
  while (position < end) {
    const int64_t most = std::min(room(*job.store), kChunk), size = std::min(most, end - position);
    if (count_ > 0 && most < std::min(kSmallestChunk, end - position)) break;
    if (!add_chunk(job, position, size, counts)) return -1;
    position += size;
  }
  job.store->count(kPinnedHits, counts.held - counts.cold);
  job.store->count(kCacheHits, counts.cold - counts.missed);
  job.store->count(kMisses, counts.missed);
  return count_ - before;
}

// As if every id were a miss.
int64_t Round::room(const Store& store) const {
  const int64_t ids = most_ids_ - count_;
  if (!store.has_cold_rows()) return ids;
  return std::min({ids, most_misses_ - miss_count_, (most_staged_ - staged_) / store.widest_cold()});
}

bool Round::add_chunk(const bag::Job& given, int64_t position, int64_t size, Counts& counts) {
  // Copies, so that the compiler knows that stores of bytes leave them alone.
  const bag::Job job = given;
  Store& store = *job.store;
  const Map map = store.map();
  const uint8_t** rows = rows_ + count_;
  uint8_t* kinds = kinds_ + count_;

  // For each id that the table holds: its place in the chunk, and its row, which becomes its position.
  uint32_t places[kChunk];
  uint64_t values[kChunk];
  int64_t held = 0, cold = 0;
  for (int64_t place = 0; place < size; ++place) {
    const int64_t id = job.id(position + place);
    if (!job.holds(id) || id == job.padding) {
      if (!job.is_valid(id)) return false;
      rows[place] = buffer_;
      kinds[place] = id == job.padding ? bag::kPadding : bag::kElsewhere;
      continue;
    }
    map.prefetch_row(job.row_of(id));
    places[held] = place;
    values[held++] = job.row_of(id);
  }
  for (int64_t n = 0; n < held; ++n) map.prefetch_step(values[n] = map.step(values[n]));
  for (int64_t n = 0; n < held; ++n) {
    const uint32_t place = places[n];
    const int64_t found = map.position(values[n]);
    const Section& section = store.section_of(found);
    if (found - section.first < section.pinned) {
      rows[place] = store.pinned_row(section, found - section.first);
      kinds[place] = static_cast<uint8_t>(section.format) + section.interleaved * bag::kInterleaved;
    } else {
      store.cache().prefetch(found);
      kinds[place] = static_cast<uint8_t>(section.format);
      places[cold] = place;
      values[cold++] = found;
    }
  }
  const int64_t missed_before = miss_count_;
  for (int64_t n = 0; n < cold; ++n) rows[places[n]] = stage(store, values[n]);

  counts.held += held;
  counts.cold += cold;
  counts.missed += miss_count_ - missed_before;
  count_ += size;
  return true;
}

const uint8_t* Round::stage(Store& store, int64_t position) {
  const Section& section = store.section_of(position);
  uint8_t* to = staging_ + staged_;
  staged_ += section.row_bytes;
  if (!store.cache().take(position, to, section.row_bytes)) {
    const int64_t block = (position - section.first) / section.block_rows;
    misses_[miss_count_++] = {&store, position, section.block_at(block), to};
  }
  return to;
}

}  // namespace tensorsmith::tables
