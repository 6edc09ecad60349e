// Decodes a table's row, in the layouts of tensorsmith/dialect/table_formats.py.
#pragma once

#include "vector/memory.h"

namespace tensorsmith::bag {
namespace {

// A row's values are `codes(column) * scale + bias`. With `kPartial`, a vector may reach past the last
// column. With `kStrips`, the row is one of an interleaved block.
template <class V, Format kFormat, bool kPartial, bool kStrips = false>
class Row {
 public:
  using Floats = typename V::Floats;
  using Ints = typename V::Ints;

  static constexpr bool kAffine =
      kFormat == Format::kInt8 || kFormat == Format::kInt4 || kFormat == Format::kInt2;

  // Nothing from `limit` on is read.
  TENSORSMITH_INLINE Row(const uint8_t* start, int64_t dim, int64_t bytes, const uint8_t* limit)
      : start_(start), limit_(limit), dim_(dim), bytes_(bytes) {}

  TENSORSMITH_INLINE float scale() const {
    if constexpr (!kAffine) return 1;
    return kFormat == Format::kInt8 ? load<float>(at(bytes_ - 8)) : V::load_half(at(bytes_ - 4));
  }

  TENSORSMITH_INLINE float bias() const {
    if constexpr (!kAffine) return 0;
    return kFormat == Format::kInt8 ? load<float>(at(bytes_ - 4)) : V::load_half(at(bytes_ - 2));
  }

  TENSORSMITH_INLINE Floats codes(uint64_t column) const {
    if constexpr (kFormat == Format::kFp32) {
      return read<4 * V::kLanes, load<Floats>>(4 * column);
    } else if constexpr (kFormat == Format::kFp16) {
      return read<2 * V::kLanes, V::load_halves>(2 * column);
    } else if constexpr (kFormat == Format::kFp16Int8) {
      const Floats residual = to_floats<V>(read<V::kLanes, V::load_int8>(2 * dim_ + column));
      return V::multiply_add(residual, V::splat(load<float>(at(bytes_ - 4))),
                             read<2 * V::kLanes, V::load_halves>(2 * column));
    } else if constexpr (kFormat == Format::kInt8) {
      return to_floats<V>(read<V::kLanes, V::load_uint8>(column));
    } else {
      constexpr int kBits = kFormat == Format::kInt4 ? 4 : 2;
      return to_floats<V>(read<V::kLanes * kBits / 8, unpack<kBits>>(column / (8 / kBits)));
    }
  }

 private:
  TENSORSMITH_INLINE const uint8_t* at(uint64_t offset) const {
    return start_ +
           (kStrips ? offset / kStripBytes * kStripBytes * kStripRows + offset % kStripBytes : offset);
  }

  // Lanes past the last column are never stored, so they may hold the next row.
  template <int kBytes, auto kLoad>
  TENSORSMITH_INLINE auto read(uint64_t offset) const {
    const uint8_t* from = at(offset);
    if constexpr (kPartial) {
      const int64_t left = limit_ - from;
      if (__builtin_expect(left < kBytes, 0)) {
        uint8_t copy[kBytes] = {};
        std::memcpy(copy, from, left);
        return kLoad(copy);
      }
    }
    return kLoad(from);
  }

  // Each lane takes the 32-bit word that holds its code, and shifts the code down.
  template <int kBits>
  static TENSORSMITH_INLINE Ints unpack(const uint8_t* from) {
    static constexpr int32_t kLaneNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    constexpr int kBytes = V::kLanes * kBits / 8;
    const Ints first_bit = load<Ints>(kLaneNumbers) * kBits;
    int32_t word = 0;
    std::memcpy(&word, from, std::min(kBytes, 4));
    Ints words = V::splat(word);
    if constexpr (kBytes > 4) words = first_bit < 32 ? words : V::splat(load<int32_t>(from + 4));
    return (words >> (first_bit & 31)) & ((1 << kBits) - 1);
  }

  const uint8_t *start_, *limit_;
  int64_t dim_, bytes_;
};

}  // namespace
}  // namespace tensorsmith::bag
