// One open table: the image of its file (map, keys and pinned rows), its cache, and its counters.
#pragma once

#include <atomic>
#include <vector>

#include "tables/cache.h"
#include "tables/file.h"
#include "tables/map.h"

namespace tensorsmith::tables {

// What the runtime hands over. It has checked the image, which it keeps for as long as the store is used.
struct Source {
  const char* path;
  int64_t descriptor;
  const uint8_t* image;
  int64_t image_bytes, shards;
};

enum Counter { kPinnedHits, kCacheHits, kMisses, kEvictions, kRejections, kReads, kBytesRead, kCounters };

class Store {
 public:
  explicit Store(const Source& source);

  int64_t rows() const { return rows_; }
  int64_t dim() const { return dim_; }
  bool has_cold_rows() const { return widest_cold_ > 0; }
  int64_t widest_cold() const { return widest_cold_; }
  const Map& map() const { return map_; }
  const File& file() const { return file_; }
  Cache& cache() { return cache_; }

  const Section& section_of(int64_t position) const { return map_.section_of(position); }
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
  Map map_;
  std::vector<Section> sections_;
  Cache cache_;
  // On a line of their own. A thread adds to them once for each run of ids, not for each id.
  alignas(kCacheLine) std::atomic<int64_t> counters_[kCounters] = {};
};

}  // namespace tensorsmith::tables
