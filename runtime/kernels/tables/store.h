// One open table: the image of its file (map, keys and pinned rows), its cache, and its counters.
// tensorsmith/artifact/table_file/geometry.py lays the file out.
#pragma once

#include <atomic>
#include <vector>

#include "bag/found.h"
#include "tables/cache.h"
#include "tables/file.h"

namespace tensorsmith::tables {

// What the runtime hands over. It has checked the image, which it keeps for as long as the store is used.
struct Source {
  const char* path;
  int64_t descriptor;
  const uint8_t* image;
  int64_t image_bytes, shards;
};

enum Counter { kPinnedHits, kCacheHits, kMisses, kEvictions, kRejections, kReads, kBytesRead, kCounters };

// The rows of one format. The fields up to `first` are as the header has them.
struct Section {
  int64_t tag, rows, pinned, row_bytes, interleaved, pool_at;
  int64_t block_rows, block_bytes, page_blocks, page_bytes, pages_at, extent_blocks, keys_at;
  int64_t first;  // Positions count through all sections.
  bag::Format format;

  int64_t block_at(int64_t block) const {
    return pages_at + block / page_blocks * page_bytes + block % page_blocks * block_bytes;
  }
};

template <class T>
T read_as(const uint8_t* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// Takes a row to its position in two steps, so that a caller can have the memory of each fetched ahead.
// Only listed rows have a position of their own. The others follow them, in the order of ids.
struct Map {
  const uint8_t *bitmap, *positions;
  uint64_t listed, position_bits;

  void prefetch_row(uint64_t row) const { __builtin_prefetch(bitmap + (listed ? row / 64 * 16 : 0)); }

  // Below `listed`, the row's rank among the listed. Otherwise its position already.
  uint64_t step(uint64_t row) const {
    if (!listed) return row;
    const uint8_t* entry = bitmap + row / 64 * 16;
    const uint64_t bits = read_as<uint64_t>(entry), bit = uint64_t{1} << row % 64;
    const uint64_t rank = read_as<uint64_t>(entry + 8) + count_bits(bits & (bit - 1));
    return bits & bit ? rank : listed + row - rank;
  }

  void prefetch_step(uint64_t step) const { __builtin_prefetch(positions + first_bit(step) / 8); }

  uint64_t position(uint64_t step) const {
    const uint64_t bit = first_bit(step);
    const uint64_t own =
        read_as<uint64_t>(positions + bit / 8) >> bit % 8 & ((uint64_t{1} << position_bits) - 1);
    return step < listed ? own : step;
  }

 private:
  uint64_t first_bit(uint64_t step) const { return step < listed ? step * position_bits : 0; }

  // The builtin would be a call, in code that is compiled for any CPU.
  static uint64_t count_bits(uint64_t bits) {
    bits -= bits >> 1 & 0x5555555555555555;
    bits = (bits & 0x3333333333333333) + (bits >> 2 & 0x3333333333333333);
    return ((bits + (bits >> 4)) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101 >> 56;
  }
};

class Store {
 public:
  explicit Store(const Source& source);

  int64_t rows() const { return rows_; }
  int64_t dim() const { return dim_; }
  bool has_cold_rows() const { return widest_cold_ > 0; }
  int64_t widest_cold() const { return widest_cold_; }
  bool is_large() const { return large_; }
  const Map& map() const { return map_; }
  const File& file() const { return file_; }
  Cache& cache() { return cache_; }

  const Section& section_of(int64_t position) const {
    const Section* section = sections_.data();
    for (size_t later = 1; later < sections_.size(); ++later) section += position >= sections_[later].first;
    return *section;
  }

  // `index` counts within the section.
  const uint8_t* pinned_row(const Section& section, uint64_t index) const {
    const uint8_t* pool = image_ + section.pool_at;
    if (!section.interleaved) return pool + index * section.row_bytes;
    const uint64_t place = index % bag::kStripRows;
    return pool + (index - place) * round_up(section.row_bytes, bag::kStripBytes) + place * bag::kStripBytes;
  }

  uint32_t key_of(const Section& section, int64_t block) const {
    return read_as<uint32_t>(image_ + section.keys_at + 4 * (block / section.extent_blocks));
  }

  void count(Counter counter, int64_t more) {
    if (more) counters_[counter].fetch_add(more, std::memory_order_relaxed);
  }
  int64_t counted(Counter counter) const { return counters_[counter].load(std::memory_order_relaxed); }

 private:
  const uint8_t* image_;
  File file_;
  int64_t rows_, dim_, widest_cold_ = 0;
  bool large_;
  Map map_;
  std::vector<Section> sections_;
  Cache cache_;
  // On a line of their own. A thread adds to them once for each run of ids, not for each id.
  alignas(kCacheLine) std::atomic<int64_t> counters_[kCounters] = {};
};

}  // namespace tensorsmith::tables
