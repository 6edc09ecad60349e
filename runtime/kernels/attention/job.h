// One call of PagedAttention, as its kernels take it. Everything in it has been checked.
// tensorsmith/dialect/cache_formats.py describes the pool.
#pragma once

#include <cstdint>

#include "buffer.h"

namespace tensorsmith::attention {

enum class Format { kFp32, kFp16, kInt8, kFp8 };
enum class Rotary { kNone, kHalves, kPairs };

// Keys are taken in tiles that start at multiples of this in their sequence. A token's sums therefore have
// the same order whichever tokens share its step.
constexpr int64_t kTileKeys = 64;

constexpr int64_t code_bytes(Format format) {
  return format == Format::kFp32 ? 4 : format == Format::kFp16 ? 2 : 1;
}

struct Layer {
  int64_t heads, kv_heads, head_size, value_size, window, rotary_size, block_size;
  float scale, softcap;
  Rotary rotary;
  Format format;

  int64_t group() const { return heads / kv_heads; }
  // The codes that one token has in one head, with fp16's two scales.
  int64_t width() const { return head_size + value_size + (format == Format::kFp16 ? 2 : 0); }
  int64_t key_bytes() const { return head_size * block_size * code_bytes(format); }
  int64_t first_seen(int64_t position) const {
    return window && position >= window ? position - window + 1 : 0;
  }
};

struct Rows {
  const float* data;
  int64_t stride;

  const float* operator[](int64_t token) const { return data + token * stride; }
};

// Where each head of each block starts.
struct Pages {
  uint8_t* data;
  int64_t stride;

  uint8_t* operator[](int64_t page) const { return data + page * stride; }
};

struct Job : Layer {
  Rows query, key, value, cos, sin;
  const int64_t *positions, *sequences, *tables;
  int64_t table_width;
  Pages codes, scales;
  float* output;

  const int64_t* table(int64_t token) const { return tables + sequences[token] * table_width; }
};

// Adjacent tokens of one sequence, with the query heads that read one head of keys and values.
struct Task {
  int64_t first, count, kv_head;
  // The task that the same thread is likely to run next, if any. Its first keys are prefetched.
  const Task* following;
};

// Where a task keeps things in its scratch memory, in floats. A row is one query head of one token.
struct Scratch {
  int64_t padded_values;
  int64_t mixed, totals, peaks, queries, stage, size;

  Scratch(const Layer& layer, int64_t rows, int64_t lanes)
      : padded_values(round_up(layer.value_size, lanes)),
        mixed(0),
        totals(mixed + rows * padded_values),
        peaks(totals + rows * lanes),
        queries(peaks + rows),
        stage(round_up(queries + rows * layer.head_size, lanes)),
        size(stage + (staged(layer, lanes) ? kTileKeys * (layer.head_size + padded_values) : 0)) {}

  // Whether a vector could reach past a block's tokens or a value's channels, so that tiles must be copied.
  static bool staged(const Layer& layer, int64_t lanes) {
    return layer.block_size % lanes != 0 || layer.value_size % lanes != 0;
  }
};

}  // namespace tensorsmith::attention
