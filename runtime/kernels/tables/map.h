// Where a table file's rows lie: the map from a row to its position, and the sections that positions fall in.
// tensorsmith/artifact/table_file/geometry.py lays the file out.
#pragma once

#include "bag/found.h"

namespace tensorsmith::tables {

template <class T>
T read_as(const uint8_t* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// The rows of one format. The fields up to `first` are as the header has them.
struct Section {
  int64_t tag, rows, pinned, row_bytes, interleaved, pool_at;
  int64_t block_rows, block_bytes, page_blocks, page_bytes, pages_at, extent_blocks, keys_at;
  int64_t first;  // Positions count through all sections.
  int64_t near;   // So many of its first rows are pinned, and hot enough to be in the CPU's cache.
  const uint8_t* pool;
  bag::Format format;
  uint8_t pinned_kind;

  // `index` counts within the section.
  const uint8_t* pinned_row(uint64_t index) const {
    if (!interleaved) return pool + index * row_bytes;
    const uint64_t place = index % bag::kStripRows;
    return pool + (index - place) * round_up(row_bytes, bag::kStripBytes) + place * bag::kStripBytes;
  }

  int64_t block_at(int64_t block) const {
    return pages_at + block / page_blocks * page_bytes + block % page_blocks * block_bytes;
  }
};

// Only listed rows have a position of their own. The others follow them, in the order of ids.
struct Map {
  const uint8_t *bitmap, *positions;
  uint64_t listed, position_bits;
  const Section* sections;
  int64_t section_count;
  bool distant;  // Whether the bitmap is too large to stay in the CPU's cache.

  const Section& section_of(int64_t position) const {
    const Section* section = sections;
    for (int64_t later = 1; later < section_count; ++later) section += position >= sections[later].first;
    return *section;
  }
};

// A run of a lookup's ids, and what the map says of them.
struct Chunk {
  static constexpr int64_t kMostIds = 128;

  int64_t first, size;
  // As in `bag::Found`. An id whose row is not near gets some other row, and an entry in `far`.
  const uint8_t** rows;
  uint8_t* kinds;

  int64_t held, far_count;
  struct Far {
    int64_t place, position;
  } far[kMostIds];
};

}  // namespace tensorsmith::tables
