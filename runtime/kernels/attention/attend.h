// Attends through the pool with an online softmax, one tile of keys at a time.
#pragma once

#include "attention/products.h"
#include "attention/rotary.h"
#include "attention/tile.h"
#include "vector/lanes.h"

namespace tensorsmith::attention {
namespace {

// A row is one query head of one token. It keeps its highest score so far, and the sums of its weights and of
// its weighted values, both relative to that peak. A key that it does not see adds an exact zero to each.
template <class V, Format kFormat>
class Attender {
 public:
  Attender(const Job& job, const Task& task, float* memory)
      : job_(job),
        task_(task),
        group_(job.group()),
        rows_(task.count * group_),
        position_(job.positions[task.first]),
        at_(job, rows_, V::kLanes),
        memory_(memory) {}

  void run() const {
    const int64_t first = job_.first_seen(position_), end = position_ + task_.count;
    const int64_t* table = job_.table(task_.first);
    const bool staged = Scratch::staged(job_, V::kLanes);
    Keys tiles[2];
    Keys *tile = tiles, *next = tiles + 1;
    place_first(*tile, task_);
    // Every pointer is given a value, since all may be prefetched.
    for (Keys& each : tiles) {
      std::fill_n(each.keys, Keys::kVectors, job_.codes.data);
      std::fill_n(each.values, kTileKeys, job_.codes.data);
    }
    if (!staged) tile->locate(job_, table, task_.kv_head);
    begin();
    for (bool more = true; more; std::swap(tile, next)) {
      next->place(tile->start + kTileKeys, first, end);
      more = next->start < end;
      if (staged) {
        tile->copy(job_, table, task_.kv_head, reinterpret_cast<uint8_t*>(memory_ + at_.stage));
      } else {
        if (more) {
          next->locate(job_, table, task_.kv_head);
        } else if (const Task* following = task_.following) {
          place_first(*next, *following);
          next->locate(job_, job_.table(following->first), following->kv_head);
        }
        tile->read_scales(job_);
      }
      add_tile(*tile, *next);
    }
    finish();
  }

 private:
  using Floats = typename V::Floats;
  using Keys = Tile<V, kFormat>;
  using F = Functions<V>;
  static constexpr int kLanes = V::kLanes;
  static constexpr float kUnseen = -std::numeric_limits<float>::infinity();

  // Keys of a tile, from `first` up to `last`.
  struct Range {
    int64_t first, last;
  };

  void place_first(Keys& tile, const Task& task) const {
    const int64_t position = job_.positions[task.first], first = job_.first_seen(position);
    tile.place(first - first % kTileKeys, first, position + task.count);
  }

  void begin() const {
    std::fill(memory_ + at_.mixed, memory_ + at_.peaks, 0.0f);
    std::fill_n(memory_ + at_.peaks, rows_, std::numeric_limits<float>::lowest());
    if (Scratch::staged(job_, kLanes)) std::fill(memory_ + at_.stage, memory_ + at_.size, 0.0f);
    const float factor = job_.softcap ? job_.scale / job_.softcap : job_.scale;
    float* to = memory_ + at_.queries;
    for (int64_t token = task_.first; token < task_.first + task_.count; ++token) {
      for (int64_t head = task_.kv_head * group_; head < (task_.kv_head + 1) * group_; ++head) {
        turn<V>(job_, token, job_.query[token] + head * job_.head_size, factor, to);
        to += job_.head_size;
      }
    }
  }

  void finish() const {
    const int64_t size = job_.value_size;
    for (int64_t token = 0, row = 0; token < task_.count; ++token) {
      float* to = job_.output + ((task_.first + token) * job_.heads + task_.kv_head * group_) * size;
      for (int64_t head = 0; head < group_; ++head, ++row, to += size) {
        const float share = 1 / sum_of_lanes<V>(load<Floats>(memory_ + at_.totals + row * kLanes));
        const float* mixed = memory_ + at_.mixed + row * at_.padded_values;
        for (int64_t i = 0; i < size; i += kLanes)
          store_up_to(to + i, load<Floats>(mixed + i) * share, size - i);
      }
    }
  }

  void add_tile(const Keys& tile, const Keys& next) const {
    int64_t position = position_, head = 0;
    for (int64_t row = 0, count; row < rows_; row += count) {
      // Two pairs keep the multipliers busier than three rows and one.
      count = rows_ - row == kRows + 1 ? 2 : std::min<int64_t>(kRows, rows_ - row);
      Range seen[kRows];
      for (int64_t r = 0; r < count; ++r) {
        seen[r] = {std::clamp<int64_t>(job_.first_seen(position) - tile.start, 0, kTileKeys),
                   std::clamp<int64_t>(position + 1 - tile.start, 0, kTileKeys)};
        if (++head == group_) head = 0, ++position;
      }
      if (count == 3) add_rows<3>(tile, next, row, seen);
      if (count == 2) add_rows<2>(tile, next, row, seen);
      if (count == 1) add_rows<1>(tile, next, row, seen);
    }
  }

  template <int kCount>
  void add_rows(const Keys& tile, const Keys& next, int64_t row, const Range* seen) const {
    const Range any{seen[0].first, seen[kCount - 1].last};
    if (any.first >= any.last) return;
    alignas(kCacheLine) float weights[kCount * kTileKeys];
    constexpr int64_t kKeys = kSpan * kLanes;
    for (int64_t key = any.first - any.first % kKeys; key < any.last; key += kKeys) {
      score<V, kFormat, kCount>(memory_ + at_.queries + row * job_.head_size, job_.head_size,
                                tile.keys + key / kLanes, tile.key_stride, next.keys + key / kLanes,
                                weights + key);
    }

    float fades[kCount];
    const bool whole = seen[kCount - 1].first == 0 && seen[0].last == kTileKeys;
    if (whole) {
      weigh<kCount, false>(tile, row, {0, kTileKeys}, seen, weights, fades);
    } else {
      weigh<kCount, true>(tile, row, any, seen, weights, fades);
    }

    const Terms terms{weights, fades, tile.values, any.first, any.last, next.values};
    const int64_t width = at_.padded_values;
    float* mixed = memory_ + at_.mixed + row * width;
    int64_t column = 0;
    for (; column + kKeys <= width; column += kKeys)
      mix<V, kFormat, kCount, kSpan>(terms, column, mixed, width);
    if (column + 2 * kLanes <= width) {
      mix<V, kFormat, kCount, 2>(terms, column, mixed, width);
      column += 2 * kLanes;
    }
    if (column < width) mix<V, kFormat, kCount, 1>(terms, column, mixed, width);
  }

  // Turns scores into the weights of the values' codes. `fades` bring earlier sums down to the new peaks.
  template <int kCount, bool kMasked>
  TENSORSMITH_INLINE void weigh(const Keys& tile, int64_t row, Range any, const Range* seen, float* weights,
                                float* fades) const {
    constexpr bool kScaled = Codes<V, kFormat>::kScaled;
    const int64_t first = any.first - any.first % kLanes;
    const auto masked = [&](int r, int64_t key, Floats x, float otherwise) __attribute__((always_inline)) {
      if constexpr (!kMasked) return x;
      const auto keys = lane_numbers<V>() + static_cast<int32_t>(key);
      const auto inside =
          (keys >= static_cast<int32_t>(seen[r].first)) & (keys < static_cast<int32_t>(seen[r].last));
      return inside ? x : V::splat(otherwise);
    };

    const float softcap = job_.softcap;
    float* peaks = memory_ + at_.peaks + row;
    Floats highest[kCount], totals[kCount];
    TENSORSMITH_UNROLL
    for (int r = 0; r < kCount; ++r) highest[r] = V::splat(peaks[r]);
    for (int64_t key = first; key < any.last; key += kLanes) {
      TENSORSMITH_UNROLL
      for (int r = 0; r < kCount; ++r) {
        Floats x = load<Floats>(weights + r * kTileKeys + key);
        if constexpr (kScaled) x *= load<Floats>(tile.key_scales + key);
        if (__builtin_expect(softcap != 0, 0)) x = F::tanh(x) * softcap;
        x = masked(r, key, x, kUnseen);
        store(weights + r * kTileKeys + key, x);
        highest[r] = x > highest[r] ? x : highest[r];
      }
    }
    TENSORSMITH_UNROLL
    for (int r = 0; r < kCount; ++r) {
      highest[r] = V::splat(largest_lane<V>(highest[r]));
      const Floats fade = F::exp(peaks[r] - highest[r]);
      totals[r] = load<Floats>(memory_ + at_.totals + (row + r) * kLanes) * fade;
      fades[r] = fade[0];
      peaks[r] = highest[r][0];
    }
    for (int64_t key = first; key < any.last; key += kLanes) {
      TENSORSMITH_UNROLL
      for (int r = 0; r < kCount; ++r) {
        Floats weight = F::exp(load<Floats>(weights + r * kTileKeys + key) - highest[r]);
        totals[r] += weight;
        if constexpr (kScaled) weight = masked(r, key, weight * load<Floats>(tile.value_scales + key), 0);
        store(weights + r * kTileKeys + key, weight);
      }
    }
    TENSORSMITH_UNROLL
    for (int r = 0; r < kCount; ++r) store(memory_ + at_.totals + (row + r) * kLanes, totals[r]);
  }

  const Job& job_;
  const Task& task_;
  const int64_t group_, rows_, position_;
  const Scratch at_;
  float* const memory_;
};

template <class V>
void attend(const Job& job, const Task& task, float* scratch) {
  switch (job.format) {
    case Format::kFp32:
      return Attender<V, Format::kFp32>(job, task, scratch).run();
    case Format::kFp16:
      return Attender<V, Format::kFp16>(job, task, scratch).run();
    case Format::kInt8:
      return Attender<V, Format::kInt8>(job, task, scratch).run();
    case Format::kFp8:
      return Attender<V, Format::kFp8>(job, task, scratch).run();
  }
}

}  // namespace
}  // namespace tensorsmith::attention
