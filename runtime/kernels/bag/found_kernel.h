// Pools rows that lie anywhere and have any format. Each column sees the operations of bag/kernel.h, in
// order.
#pragma once

#include "bag/row.h"

namespace tensorsmith::bag {
namespace {

template <class V, bool kMax>
class FoundPooler {
 public:
  static void run(const Job& job, const Found& found, Progress& progress) {
    FoundPooler(job, found).pool(progress);
  }

 private:
  using Floats = typename V::Floats;
  static constexpr int64_t kRowsAhead = 6, kMostBytesAhead = 512;

  TENSORSMITH_INLINE FoundPooler(const Job& job, const Found& found)
      : job_(job), found_(found), whole_(job.dim / V::kLanes * V::kLanes) {
    for (int kind = 0; kind < kInterleaved; ++kind) bytes_[kind] = row_bytes_of(Format(kind), job.dim);
  }

  TENSORSMITH_INLINE void pool(Progress& progress) {
    const int64_t base = progress.position;
    int64_t index = 0, bag = progress.bag;
    count_ = progress.count;
    biases_ = progress.biases;
    tail_ = load<Floats>(progress.tail);
    for (; bag < found_.last_bag; ++bag) {
      float* output = job_.output + bag * job_.output_stride;
      if (base + index == job_.start(bag)) begin(output);
      const int64_t stop = job_.start(bag + 1) - base;
      for (const int64_t end = std::min(stop, found_.count); index < end; ++index) {
        if (found_.distant) fetch_ahead(index);
        add_any(index, base + index, output);
      }
      if (index < stop) break;
      finish(output);
    }
    progress.bag = bag;
    progress.position = base + index;
    progress.count = count_;
    progress.biases = biases_;
    store(progress.tail, tail_);
  }

  TENSORSMITH_INLINE void fetch_ahead(int64_t index) const {
    if (index + 2 * kRowsAhead < found_.count) prefetch(found_.rows[index + 2 * kRowsAhead], 0);
    if (index + kRowsAhead >= found_.count) return;
    const uint8_t kind = found_.kinds[index + kRowsAhead];
    if (kind >= kPadding) return;
    const uint8_t* row = found_.rows[index + kRowsAhead];
    const bool strips = kind >= kInterleaved;
    const int64_t bytes = std::min(bytes_[strips ? kind - kInterleaved : kind], kMostBytesAhead);
    for (int64_t byte = kCacheLine; byte < bytes; byte += kCacheLine)
      prefetch(row, strips ? byte * kStripRows : byte);
    if (!strips) prefetch(row, bytes - 1);
  }

  TENSORSMITH_INLINE void begin(float* output) {
    tail_ = V::splat(kMax ? -std::numeric_limits<float>::infinity() : 0.0f);
    for (int64_t column = 0; column < whole_; column += V::kLanes) store(output + column, tail_);
    count_ = 0;
    biases_ = 0;
  }

  TENSORSMITH_INLINE void add_any(int64_t index, int64_t position, float* output) {
    const uint8_t* row = found_.rows[index];
    const uint8_t kind = found_.kinds[index];
    count_ += kind != kPadding;
    add_one_of(kind, row, position, output, std::make_integer_sequence<int, 2 * kInterleaved>());
  }

  template <int... kKinds>
  TENSORSMITH_INLINE void add_one_of(uint8_t kind, const uint8_t* row, int64_t position, float* output,
                                     std::integer_sequence<int, kKinds...>) {
    static_cast<void>(((kind == kKinds && add<kKinds>(row, position, output)) || ...));
  }

  template <int kKind>
  TENSORSMITH_INLINE bool add(const uint8_t* start, int64_t position, float* output) {
    constexpr bool kStrips = kKind >= kInterleaved;
    using Decoder = Row<V, Format(kKind % kInterleaved), false, kStrips>;
    constexpr bool kAffine = Decoder::kAffine;
    const Decoder row(start, job_.dim, bytes_[kKind % kInterleaved], nullptr);
    float scale = row.scale(), bias = row.bias();
    if (!kMax && job_.weights) {
      scale *= job_.weights[position];
      if (kAffine) bias *= job_.weights[position];
    }
    if (kAffine) biases_ += bias;
    for (int64_t column = 0; column < whole_; column += V::kLanes) {
      store(output + column, join<kAffine>(load<Floats>(output + column), row.codes(column), scale, bias));
    }
    // Only rows of whole vectors are interleaved.
    if (!kStrips && whole_ < job_.dim) tail_ = join<kAffine>(tail_, row.codes(whole_), scale, bias);
    return true;
  }

  template <bool kAffine>
  static TENSORSMITH_INLINE Floats join(Floats pooled, Floats codes, float scale, float bias) {
    if constexpr (kMax) {
      const Floats value = kAffine ? codes * scale + bias : codes;
      return ((value > pooled) | (value != value)) ? value : pooled;
    } else {
      return V::multiply_add(codes, V::splat(scale), pooled);
    }
  }

  TENSORSMITH_INLINE void finish(float* output) const {
    for (int64_t column = 0; column < whole_; column += V::kLanes)
      store(output + column, result_of(load<Floats>(output + column)));
    if (whole_ < job_.dim) store_up_to(output + whole_, result_of(tail_), job_.dim - whole_);
  }

  TENSORSMITH_INLINE Floats result_of(Floats pooled) const {
    if constexpr (kMax) return count_ == 0 ? Floats{} : pooled;
    const Floats sum = pooled + biases_;
    return job_.pooling == Pooling::kMean && count_ > 1 ? sum / static_cast<float>(count_) : sum;
  }

  // Copies, so that the compiler knows that stores to the output leave them alone.
  const Job job_;
  const Found found_;
  const int64_t whole_;
  int64_t bytes_[kInterleaved];
  int64_t count_;
  float biases_;
  Floats tail_;
};

template <class V>
void pool_found(const Job& job, const Found& found, Progress& progress) {
  if (job.pooling == Pooling::kMax) return FoundPooler<V, true>::run(job, found, progress);
  FoundPooler<V, false>::run(job, found, progress);
}

}  // namespace
}  // namespace tensorsmith::bag
