// Attention for one task. Queries lie across the lanes, so the softmax needs no step between lanes.
// Each sum adds its terms one by one in order, so a token's bits depend on neither padding nor other sequences.
#pragma once

#include "vector/functions.h"
#include "vector/memory.h"

namespace tensorsmith::packed {
namespace {

constexpr float kHidden = -std::numeric_limits<float>::infinity();

// A tile's queries fill `kVectors` vectors.
template <class V, int kVectors>
class Tile {
 public:
  Tile(const Job& job, const Task& task, float* scratch)
      : job_(job),
        task_(task),
        turned_(scratch),
        addends_(turned_ + job.head_size * kWidth),
        scores_(addends_ + task.keys * kWidth) {}

  void run() {
    std::fill_n(turned_, job_.head_size * kWidth, 0.0f);
    for (int64_t head = task_.first_head; head < task_.first_head + task_.heads; ++head) {
      if (head == task_.first_head || job_.mask.strides[1] != 0) read_mask(head);
      const int64_t kv_head = head / (job_.heads / job_.kv_heads);
      turn_queries(head);
      score(row(job_.keys, task_.first_key) + kv_head * job_.head_size);
      soften();
      const float* values = row(job_.values, task_.first_key) + kv_head * job_.value_size;
      float* output = job_.output + (task_.first_query * job_.heads + head) * job_.value_size;
      int64_t column = 0;
      for (; column + kSpan <= job_.value_size; column += kSpan) mix<true>(values + column, output + column, kSpan);
      if (column < job_.value_size) mix<false>(values + column, output + column, job_.value_size - column);
    }
  }

 private:
  using Floats = typename V::Floats;
  static constexpr int64_t kLanes = V::kLanes, kWidth = kVectors * kLanes, kSpan = 2 * kLanes;
  // Twice as many sums take half of the registers.
  static constexpr int kRows = kLanes == 16 ? kMostRows : 4;

  static const float* row(const Rows& rows, int64_t token) { return rows.data + token * rows.stride; }

  void read_mask(int64_t head) {
    std::fill_n(addends_, task_.keys * kWidth, 0.0f);
    const Mask& mask = job_.mask;
    if (!mask.flags && !mask.addends) return;
    const int64_t start = task_.sequence * job_.length;
    const int64_t* keys = job_.key_places + task_.first_key;
    for (int64_t query = 0; query < task_.queries; ++query) {
      const int64_t line = task_.sequence * mask.strides[0] + head * mask.strides[1] +
                           (job_.query_places[task_.first_query + query] - start) * mask.strides[2];
      for (int64_t key = 0; key < task_.keys; ++key) {
        const int64_t at = line + (keys[key] - start) * mask.strides[3];
        const float addend = mask.addends ? mask.addends[at] : mask.flags[at] ? 0.0f : kHidden;
        // ONNX Runtime's Attention, whose place this takes, reads the lowest float as minus infinity.
        addends_[key * kWidth + query] = addend == std::numeric_limits<float>::lowest() ? kHidden : addend;
      }
    }
  }

  void turn_queries(int64_t head) {
    for (int64_t query = 0; query < task_.queries; ++query) {
      const float* from = row(job_.queries, task_.first_query + query) + head * job_.head_size;
      for (int64_t channel = 0; channel < job_.head_size; ++channel)
        turned_[channel * kWidth + query] = from[channel];
    }
  }

  void score(const float* keys) {
    for (int64_t first = 0; first < task_.keys; first += kRows) {
      const float* rows[kRows];
      TENSORSMITH_UNROLL
      for (int r = 0; r < kRows; ++r) rows[r] = keys + std::min(first + r, task_.keys - 1) * job_.keys.stride;
      Floats sums[kRows][kVectors] = {};
      for (int64_t channel = 0; channel < job_.head_size; ++channel) {
        TENSORSMITH_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Floats key = V::splat(rows[r][channel]);
          TENSORSMITH_UNROLL
          for (int v = 0; v < kVectors; ++v)
            sums[r][v] = V::multiply_add(key, load<Floats>(turned_ + channel * kWidth + v * kLanes), sums[r][v]);
        }
      }
      TENSORSMITH_UNROLL
      for (int r = 0; r < kRows; ++r) {
        TENSORSMITH_UNROLL
        for (int v = 0; v < kVectors; ++v) store(scores_ + (first + r) * kWidth + v * kLanes, sums[r][v]);
      }
    }
  }

  // Turns the scores into weights that `shares_` makes add up to 1. A query that sees no key gets zeros.
  void soften() {
    const Floats zero{};
    for (int64_t lane = 0; lane < kWidth; lane += kLanes) {
      Floats peak = V::splat(kHidden), total{};
      for (int64_t at = lane; at < task_.keys * kWidth; at += kWidth) {
        const Floats score = load<Floats>(scores_ + at) * job_.scale + load<Floats>(addends_ + at);
        store(scores_ + at, score);
        peak = score > peak ? score : peak;
      }
      peak = peak == kHidden ? zero : peak;
      for (int64_t at = lane; at < task_.keys * kWidth; at += kWidth) {
        const Floats weight = Functions<V>::exp(load<Floats>(scores_ + at) - peak);
        store(scores_ + at, weight);
        total += weight;
      }
      store(shares_ + lane, total == 0.0f ? zero : 1.0f / total);
    }
  }

  // Weighs `columns` channels of the values, which are two whole vectors if `kWhole`.
  template <bool kWhole>
  void mix(const float* values, float* output, int64_t columns) const {
    const int64_t counts[2] = {kWhole ? kLanes : std::min(columns, kLanes),
                               kWhole ? kLanes : std::max<int64_t>(columns - kLanes, 0)};
    const int64_t stride = job_.heads * job_.value_size;
    for (int64_t first = 0; first < task_.queries; first += kRows) {
      Floats sums[kRows][2] = {};
      for (int64_t key = 0; key < task_.keys; ++key) {
        const float* from = values + key * job_.values.stride;
        const Floats halves[2] = {load_up_to<Floats>(from, counts[0]),
                                  load_up_to<Floats>(from + counts[0], counts[1])};
        TENSORSMITH_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Floats weight = V::splat(scores_[key * kWidth + first + r]);
          TENSORSMITH_UNROLL
          for (int v = 0; v < 2; ++v) sums[r][v] = V::multiply_add(weight, halves[v], sums[r][v]);
        }
      }
      TENSORSMITH_UNROLL
      for (int r = 0; r < kRows; ++r) {
        if (first + r >= task_.queries) break;
        float* to = output + (first + r) * stride;
        store_up_to(to, sums[r][0] * shares_[first + r], counts[0]);
        store_up_to(to + counts[0], sums[r][1] * shares_[first + r], counts[1]);
      }
    }
  }

  const Job& job_;
  const Task& task_;
  // [channel, query], [key, query] and [key, query].
  float *const turned_, *const addends_, *const scores_;
  float shares_[kWidth];
};

template <class V>
void attend(const Job& job, const Task& task, float* scratch) {
  if (task.queries <= V::kLanes) return Tile<V, 1>(job, task, scratch).run();
  Tile<V, 2>(job, task, scratch).run();
}

}  // namespace
}  // namespace tensorsmith::packed
