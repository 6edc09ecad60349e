// One lookup of one call, as the pooling kernel takes it. All but the ids' values has been checked.
#pragma once

#include <cstdint>

#include "buffer.h"

namespace tensorsmith::tables {
class Store;
}

namespace tensorsmith::bag {

enum class Format { kFp32, kFp16, kFp16Int8, kInt8, kInt4, kInt2 };
enum class Pooling { kNone, kSum, kMean, kMax };

constexpr int64_t row_bytes_of(Format format, int64_t dim) {
  switch (format) {
    case Format::kFp32:
      return 4 * dim;
    case Format::kFp16:
      return 2 * dim;
    case Format::kFp16Int8:
      return 3 * dim + 4;
    case Format::kInt8:
      return dim + 8;
    case Format::kInt4:
      return divide_up(dim, 2) + 4;
    case Format::kInt2:
      return divide_up(dim, 4) + 4;
  }
  __builtin_unreachable();
}

struct Job {
  Format format;
  Pooling pooling;
  const uint8_t* table;
  tables::Store* store;  // If not null, it holds the rows, and `table`, `format` and `row_bytes` are unset.
  int64_t rows, row_bytes, dim;
  int64_t first_row, total_rows;  // `table` may be a slice of the table in which ids count.

  const void* ids;
  bool wide_ids;
  const float* weights;  // Null, or one for each id.
  int64_t padding;       // An id to leave out, or -1.

  // A lookup that is not pooled has bags of one id.
  int64_t bags;
  const int64_t* starts;  // `bags + 1` positions, or null if every bag holds `bag_size` ids.
  int64_t bag_size;
  float* output;
  int64_t output_stride;  // More than `dim` where lookups stand side by side in one output.

  int64_t start(int64_t bag) const { return starts ? starts[bag] : bag * bag_size; }
  int64_t id(int64_t position) const {
    return wide_ids ? static_cast<const int64_t*>(ids)[position] : static_cast<const int32_t*>(ids)[position];
  }
  bool is_valid(int64_t id) const { return static_cast<uint64_t>(id) < static_cast<uint64_t>(total_rows); }
  // Below `rows` only for an id that `table` holds.
  uint64_t row_of(int64_t id) const { return static_cast<uint64_t>(id) - static_cast<uint64_t>(first_row); }
  bool holds(int64_t id) const { return row_of(id) < static_cast<uint64_t>(rows); }
};

}  // namespace tensorsmith::bag
