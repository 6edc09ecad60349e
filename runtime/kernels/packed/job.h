// One call of PackedAttention, as the vector paths see it.
#pragma once

#include <cstdint>

namespace tensorsmith::packed {

// Queries, keys or values: a row for each token, with its heads side by side.
struct Rows {
  const float* data;
  int64_t stride;
};

// Over [sequence, head, query, key]. The stride of an axis that is broadcast is 0.
struct Mask {
  const uint8_t* flags = nullptr;
  const float* addends = nullptr;
  int64_t strides[4] = {};
};

struct Job {
  Rows queries, keys, values;
  const int64_t *query_places, *key_places;
  Mask mask;
  int64_t length, heads, kv_heads, head_size, value_size;
  float scale;
  float* output;
};

// Some heads of a tile of one sequence's queries, against all of its keys. A tile is at most two vectors wide.
struct Task {
  int64_t sequence, first_query, queries, first_key, keys, first_head, heads;
};

// Products are taken for up to this many rows at once, so a task's scores have room for a whole last group.
constexpr int64_t kMostRows = 8;

constexpr int64_t tile_queries(int64_t lanes) { return 2 * lanes; }

// In floats: the turned queries, then the mask's addends and the scores.
constexpr int64_t scratch_size(const Job& job, const Task& task, int64_t lanes) {
  return (job.head_size + 2 * task.keys + kMostRows) * tile_queries(lanes);
}

}  // namespace tensorsmith::packed
