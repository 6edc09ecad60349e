// The quick checksums of a table file, as tensorsmith/artifact/table_file/checksums.py writes them.
#pragma once

#include <cstdint>

namespace tensorsmith::tables {

constexpr int64_t kPage = 4096;
constexpr uint64_t kGolden = 0x9E3779B97F4A7C15;

// A bijection in which every bit of the result depends on every bit of the argument.
constexpr uint64_t mix(uint64_t value) {
  value = (value ^ (value >> 30)) * 0xBF58476D1CE4E5B9;
  value = (value ^ (value >> 27)) * 0x94D049BB133111EB;
  return value ^ (value >> 31);
}

// `size` is a multiple of 4. The digests of consecutive runs of whole pages add up to that of all of them.
uint64_t digest(const uint8_t* data, int64_t size, int64_t first_page = 0);

// Whether a block, which ends with its checksum, is the one that was written at `offset` under `key`.
bool is_intact(const uint8_t* block, int64_t size, int64_t offset, uint32_t key);

}  // namespace tensorsmith::tables
