// Takes ids through a table's map. Whether a row is listed or near is too hard to predict, so neither is a
// branch.
#pragma once

#include "vector/memory.h"

namespace tensorsmith::tables {
namespace {

TENSORSMITH_INLINE uint64_t position_of(const Map& map, uint64_t row) {
  if (!map.listed) return row;
  const uint8_t* entry = map.bitmap + row / 64 * 16;
  // The row's own bit becomes the top one, and those of later rows go.
  const uint64_t bits = load<uint64_t>(entry) << (~row % 64);
  const uint64_t if_listed = static_cast<int64_t>(bits) >> 63;
  const uint64_t through = load<uint64_t>(entry + 8) + __builtin_popcountll(bits);
  const uint64_t bit = ((through - 1) & if_listed) * map.position_bits;
  const uint64_t own = load<uint64_t>(map.positions + bit / 8) >> bit % 8;
  const uint64_t other = map.listed + row - through;
  return other ^ ((other ^ (own & ((uint64_t{1} << map.position_bits) - 1))) & if_listed);
}

// It takes copies, so that the compiler knows that stores of bytes leave them alone.
template <bool kOneSection>
TENSORSMITH_INLINE bool find_in(const bag::Job job, const Map map, const Section only, Chunk& chunk) {
  const int64_t first = chunk.first, size = chunk.size;
  const uint8_t** const rows = chunk.rows;
  uint8_t* const kinds = chunk.kinds;
  Chunk::Far* far = chunk.far;
  chunk.held = size;
  for (int64_t place = 0; place < size; ++place) {
    const int64_t id = job.id(first + place);
    if (__builtin_expect(!job.holds(id) || id == job.padding, 0)) {
      if (!job.is_valid(id)) return false;
      kinds[place] = id == job.padding ? bag::kPadding : bag::kElsewhere;
      --chunk.held;
      continue;
    }
    const int64_t position = position_of(map, job.row_of(id));
    const Section& section = kOneSection ? only : map.section_of(position);
    const int64_t index = kOneSection ? position : position - section.first;
    const bool near = index < section.near;
    rows[place] = section.pinned_row(index & -int64_t{near});
    kinds[place] = section.pinned_kind;
    *far = {place, position};
    far += !near;
  }
  chunk.far_count = far - chunk.far;
  return true;
}

// Each path has its own, for the instruction that counts bits.
template <class V>
bool find_rows(const bag::Job& job, const Map& map, Chunk& chunk) {
  if (map.distant) {
    for (int64_t position = chunk.first; position < chunk.first + chunk.size; ++position) {
      if (const int64_t id = job.id(position); job.holds(id)) prefetch(map.bitmap, job.row_of(id) / 64 * 16);
    }
  }
  if (map.section_count == 1) return find_in<true>(job, map, map.sections[0], chunk);
  return find_in<false>(job, map, {}, chunk);
}

}  // namespace
}  // namespace tensorsmith::tables
