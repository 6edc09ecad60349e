// Multiplies each word of a page by an odd factor of its own, so a change in one word always changes the sum.
#include "tables/checksum.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace tensorsmith::tables {
namespace {

constexpr auto kFactors = [] {
  std::array<uint32_t, kPage / 4> factors{};
  for (size_t index = 0; index < factors.size(); ++index)
    factors[index] = static_cast<uint32_t>(mix((index + 1) * kGolden)) | 1;
  return factors;
}();

uint32_t word_at(const uint8_t* from) {
  uint32_t word;
  std::memcpy(&word, from, sizeof word);
  return word;
}

}  // namespace

uint64_t digest(const uint8_t* data, int64_t size, int64_t first_page) {
  uint64_t total = 0;
  for (int64_t start = 0, page = first_page; start < size; start += kPage) {
    uint64_t sum = 0;
    for (int64_t index = 0, words = std::min(kPage, size - start) / 4; index < words; ++index)
      sum += uint64_t{word_at(data + start + 4 * index)} * kFactors[index];
    total += mix(sum + ++page * kGolden);
  }
  return total;
}

bool is_intact(const uint8_t* block, int64_t size, int64_t offset, uint32_t key) {
  const uint64_t placed = mix(digest(block, size - 4) + offset * kGolden);
  return word_at(block + size - 4) == static_cast<uint32_t>(mix(placed + key));
}

}  // namespace tensorsmith::tables
