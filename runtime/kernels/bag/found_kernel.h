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
    FoundPooler(job, found, progress).pool();
  }

 private:
  using Floats = typename V::Floats;

  // The ids of one bag that are among those found.
  struct Part {
    float* output;
    int64_t first, last;
    bool begins, ends;
  };

  template <int kVectors>
  struct Strip {
    Floats pooled[kVectors];
    float biases;
    int64_t count, column;
  };

  TENSORSMITH_INLINE FoundPooler(const Job& job, const Found& found, Progress& progress)
      : job_(job), found_(found), base_(progress.position), progress_(progress) {}

  TENSORSMITH_INLINE void pool() {
    int64_t index = 0, bag = progress_.bag;
    for (; bag < found_.last_bag; ++bag) {
      const int64_t stop = job_.start(bag + 1) - base_;
      const Part part{job_.output + bag * job_.output_stride, index, std::min(stop, found_.count),
                      base_ + index == job_.start(bag), stop <= found_.count};
      int64_t column = 0;
      strips<4>(part, column);
      strips<2>(part, column);
      strips<1>(part, column);
      if (column < job_.dim) strip<1, true>(part, column);
      index = part.last;
      if (!part.ends) break;
    }
    progress_.bag = bag;
    progress_.position = base_ + index;
  }

  template <int kVectors>
  TENSORSMITH_INLINE void strips(const Part& part, int64_t& column) {
    for (; column + kVectors * V::kLanes <= job_.dim; column += kVectors * V::kLanes)
      strip<kVectors, false>(part, column);
  }

  template <int kVectors, bool kPartial>
  TENSORSMITH_INLINE void strip(const Part& part, int64_t column) {
    float* const output = part.output + column;
    float* const waiting = kPartial ? progress_.tail : output;
    const Floats nothing = V::splat(kMax ? -std::numeric_limits<float>::infinity() : 0.0f);
    Strip<kVectors> sums{{}, part.begins ? 0 : progress_.biases, part.begins ? 0 : progress_.count, column};
    TENSORSMITH_UNROLL
    for (int v = 0; v < kVectors; ++v)
      sums.pooled[v] = part.begins ? nothing : load<Floats>(waiting + v * V::kLanes);

    // Only rows of whole vectors are interleaved.
    const std::make_integer_sequence<int, kPartial ? kInterleaved : kPadding> kinds{};
    sums.count += part.last - part.first;
    for (int64_t index = part.first; index < part.last;) {
      if (!add_any_run(sums, index, part.last, kinds)) sums.count -= found_.kinds[index++] == kPadding;
    }

    TENSORSMITH_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if (part.ends) {
        store_up_to(output + v * V::kLanes, result_of(sums, v), kPartial ? job_.dim - column : V::kLanes);
      } else {
        store(waiting + v * V::kLanes, sums.pooled[v]);
      }
    }
    // Every strip starts from the same two, so only the last may change them.
    if (!part.ends && column + kVectors * V::kLanes >= job_.dim) {
      progress_.count = sums.count;
      progress_.biases = sums.biases;
    }
  }

  // Adds the rows from `index` on that are of one kind, and moves it past them. False if that id has no row.
  template <int kVectors, int... kKinds>
  TENSORSMITH_INLINE bool add_any_run(Strip<kVectors>& sums, int64_t& index, int64_t last,
                                      std::integer_sequence<int, kKinds...>) const {
    const uint8_t kind = found_.kinds[index];
    return ((kind == kKinds && add_run<kKinds>(sums, index, last)) || ...);
  }

  template <int kKind, int kVectors>
  TENSORSMITH_INLINE bool add_run(Strip<kVectors>& sums, int64_t& index, int64_t last) const {
    do {
      add<Format(kKind % kInterleaved), kKind >= kInterleaved>(sums, index);
    } while (++index < last && found_.kinds[index] == kKind);
    return true;
  }

  template <Format kFormat, bool kStrips, int kVectors>
  TENSORSMITH_INLINE void add(Strip<kVectors>& sums, int64_t index) const {
    using Decoder = Row<V, kFormat, false, kStrips>;
    constexpr bool kAffine = Decoder::kAffine;
    const Decoder row(found_.rows[index], job_.dim, row_bytes_of(kFormat, job_.dim), nullptr);
    float scale = row.scale(), bias = row.bias();
    if (!kMax && job_.weights) {
      scale *= job_.weights[base_ + index];
      if (kAffine) bias *= job_.weights[base_ + index];
    }
    if (kAffine) sums.biases += bias;
    TENSORSMITH_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Floats codes = row.codes(sums.column + v * V::kLanes), pooled = sums.pooled[v];
      if constexpr (kMax) {
        const Floats value = kAffine ? codes * scale + bias : codes;
        sums.pooled[v] = ((value > pooled) | (value != value)) ? value : pooled;
      } else {
        sums.pooled[v] = V::multiply_add(codes, V::splat(scale), pooled);
      }
    }
  }

  template <int kVectors>
  TENSORSMITH_INLINE Floats result_of(const Strip<kVectors>& sums, int v) const {
    if constexpr (kMax) return sums.count == 0 ? Floats{} : sums.pooled[v];
    const Floats sum = sums.pooled[v] + sums.biases;
    return job_.pooling == Pooling::kMean && sums.count > 1 ? sum / static_cast<float>(sums.count) : sum;
  }

  // Copies, so that the compiler knows that stores to the output leave them alone.
  const Job job_;
  const Found found_;
  const int64_t base_;
  Progress& progress_;
};

template <class V>
void pool_found(const Job& job, const Found& found, Progress& progress) {
  if (job.pooling == Pooling::kMax) return FoundPooler<V, true>::run(job, found, progress);
  FoundPooler<V, false>::run(job, found, progress);
}

}  // namespace
}  // namespace tensorsmith::bag
