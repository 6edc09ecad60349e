// Pools bags of table rows. A strip of a bag's columns stays in registers until all its ids are in.
#pragma once

#include "bag/row.h"

namespace tensorsmith::bag {
namespace {

// A smaller table stays in the cache, where prefetching only costs time.
constexpr int64_t kCachedTableBytes = 256 << 10;
// How far prefetching whole rows runs ahead of pooling. A row's first line is asked for twice as early.
constexpr int64_t kBytesAhead = 1024, kFewestRowsAhead = 2, kMostRowsAhead = 12;

template <class V, Format kFormat, bool kMax>
class Pooler {
 public:
  static bool run(const Job& job, int64_t first, int64_t last) { return Pooler(job).pool(first, last); }

 private:
  using Floats = typename V::Floats;

  explicit Pooler(const Job& job) : job_(job) {}

  TENSORSMITH_INLINE bool pool(int64_t first, int64_t last) {
    if (job_.rows * job_.row_bytes > kCachedTableBytes) {
      ahead_ = std::clamp(kBytesAhead / job_.row_bytes, kFewestRowsAhead, kMostRowsAhead);
      next_fetch_ = job_.start(first);
      last_fetch_ = job_.start(last);
      for (int64_t row = 0; row < ahead_; ++row) fetch_next();
    }
    for (int64_t bag = first; bag < last; ++bag) {
      int64_t column = 0;
      const bool valid = strips<8>(bag, column) && strips<4>(bag, column) && strips<2>(bag, column) &&
                         strips<1>(bag, column) && (column == job_.dim || strip<1, true>(bag, column));
      if (!valid) return false;
    }
    return true;
  }

  // The first row stands in for one that is not here, whose address would cost a walk of the page tables.
  uint64_t row_at(int64_t position) const {
    const int64_t id = job_.id(position);
    return (job_.holds(id) ? job_.row_of(id) : 0) * job_.row_bytes;
  }

  // Runs on across bags.
  TENSORSMITH_INLINE void fetch_next() {
    if (next_fetch_ >= last_fetch_) return;
    if (next_fetch_ + ahead_ < last_fetch_) prefetch(job_.table, row_at(next_fetch_ + ahead_));
    const uint64_t row = row_at(next_fetch_++);
    for (int64_t byte = 0; byte < job_.row_bytes; byte += kCacheLine) prefetch(job_.table, row + byte);
    prefetch(job_.table, row + job_.row_bytes - 1);
  }

  template <int kVectors>
  TENSORSMITH_INLINE bool strips(int64_t bag, int64_t& column) {
    for (; column + kVectors * V::kLanes <= job_.dim; column += kVectors * V::kLanes) {
      if (!strip<kVectors, false>(bag, column)) return false;
    }
    return true;
  }

  template <int kVectors, bool kPartial>
  TENSORSMITH_INLINE bool strip(int64_t bag, int64_t column) {
    Floats pooled[kVectors];
    TENSORSMITH_UNROLL
    for (int v = 0; v < kVectors; ++v)
      pooled[v] = V::splat(kMax ? -std::numeric_limits<float>::infinity() : 0.0f);
    float biases = 0;
    int64_t count = 0;

    for (int64_t position = job_.start(bag), end = job_.start(bag + 1); position < end; ++position) {
      if (column == 0) fetch_next();
      const int64_t id = job_.id(position);
      if (!job_.holds(id)) {
        if (!job_.is_valid(id)) return false;
        count += id != job_.padding;
        continue;
      }
      if (id == job_.padding) continue;
      ++count;
      const Row<V, kFormat, kPartial> row(job_.table + job_.row_of(id) * job_.row_bytes, job_.dim,
                                          job_.row_bytes, job_.table + job_.rows * job_.row_bytes);
      float scale = row.scale(), bias = row.bias();
      if (!kMax && job_.weights) {
        scale *= job_.weights[position];
        if (row.kAffine) bias *= job_.weights[position];
      }
      if (row.kAffine) biases += bias;
      TENSORSMITH_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Floats codes = row.codes(column + v * V::kLanes);
        if constexpr (kMax) {
          const Floats value = row.kAffine ? codes * scale + bias : codes;
          pooled[v] = ((value > pooled[v]) | (value != value)) ? value : pooled[v];
        } else {
          pooled[v] = V::multiply_add(codes, V::splat(scale), pooled[v]);
        }
      }
    }

    float* output = job_.output + bag * job_.output_stride + column;
    TENSORSMITH_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      Floats result = kMax ? pooled[v] : pooled[v] + biases;
      if (kMax && count == 0) result = Floats{};
      if (!kMax && job_.pooling == Pooling::kMean && count > 1) result /= static_cast<float>(count);
      store_up_to(output + v * V::kLanes, result, kPartial ? job_.dim - column : V::kLanes);
    }
    return true;
  }

  // A copy, so that the compiler knows that stores to the output leave it alone.
  const Job job_;
  int64_t ahead_ = 0, next_fetch_ = 0, last_fetch_ = 0;
};

template <class V, Format kFormat>
bool pool_format(const Job& job, int64_t first, int64_t last) {
  return job.pooling == Pooling::kMax ? Pooler<V, kFormat, true>::run(job, first, last)
                                      : Pooler<V, kFormat, false>::run(job, first, last);
}

template <class V>
bool pool_bags(const Job& job, int64_t first, int64_t last) {
  switch (job.format) {
    case Format::kFp32:
      return pool_format<V, Format::kFp32>(job, first, last);
    case Format::kFp16:
      return pool_format<V, Format::kFp16>(job, first, last);
    case Format::kFp16Int8:
      return pool_format<V, Format::kFp16Int8>(job, first, last);
    case Format::kInt8:
      return pool_format<V, Format::kInt8>(job, first, last);
    case Format::kInt4:
      return pool_format<V, Format::kInt4>(job, first, last);
    case Format::kInt2:
      return pool_format<V, Format::kInt2>(job, first, last);
  }
  __builtin_unreachable();
}

}  // namespace
}  // namespace tensorsmith::bag
