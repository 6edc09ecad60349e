// Reads a table file's header.
#include "tables/store.h"

#include <algorithm>
#include <cstddef>
#include <iterator>

namespace tensorsmith::tables {
namespace {

using bag::Format;

struct Header {
  char magic[8];
  int64_t version, rows, dim, listed, position_bits, bitmap_at, positions_at, sections;
};

constexpr int64_t kVersion = 1;
constexpr int64_t kSectionBytes = offsetof(Section, first);
// By tag.
constexpr Format kFormats[] = {Format::kFp32, Format::kFp16Int8, Format::kFp16,
                               Format::kInt8, Format::kInt4,     Format::kInt2};
// So much stays in the CPU's cache, where prefetching only costs time.
constexpr int64_t kNearBytes = 256 << 10;

}  // namespace

Store::Store(const Source& source) : image_(source.image), file_(source.descriptor, source.path) {
  const auto header = read_as<Header>(image_);
  if (std::memcmp(header.magic, "tsmtable", 8) != 0 || header.version != kVersion)
    file_.refuse("is not a table file of version " + std::to_string(kVersion) + ", which this release reads");
  rows_ = header.rows;
  dim_ = header.dim;
  sections_.resize(header.sections);
  map_ = {image_ + header.bitmap_at,
          image_ + header.positions_at,
          static_cast<uint64_t>(header.listed),
          static_cast<uint64_t>(header.position_bits),
          sections_.data(),
          header.sections,
          header.positions_at - header.bitmap_at > kNearBytes};

  const uint8_t* next = image_ + sizeof header;
  int64_t first = 0;
  for (Section& section : sections_) {
    std::memcpy(&section, next, kSectionBytes);
    next += kSectionBytes;
    if (static_cast<size_t>(section.tag) >= std::size(kFormats))
      file_.refuse("has rows of an unknown format");
    section.format = kFormats[section.tag];
    section.pinned_kind = static_cast<uint8_t>(section.format) + section.interleaved * bag::kInterleaved;
    section.pool = image_ + section.pool_at;
    section.near = std::min(section.pinned, kNearBytes / section.row_bytes);
    section.first = first;
    first += section.rows;
    if (section.pinned < section.rows) widest_cold_ = std::max(widest_cold_, section.row_bytes);
  }
  cache_ = Cache(source.shards, widest_cold_);
}

}  // namespace tensorsmith::tables
