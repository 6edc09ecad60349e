// Turns one head of a token's queries or keys by that token's angles.
#pragma once

#include "vector/memory.h"

namespace tensorsmith::attention {
namespace {

// The compiler vectorizes these loops for each path. Nothing in them is fused, so all give the same bits.
template <class V>
TENSORSMITH_INLINE void turn(const Job& job, int64_t token, const float* __restrict x, float factor,
                             float* __restrict to) {
  const int64_t angles = job.rotary_size / 2;
  const float* __restrict cos = job.cos[token], * __restrict sin = job.sin[token];
  const auto turn_pair = [&](int64_t angle, int64_t a, int64_t b) __attribute__((always_inline)) {
    to[a] = (x[a] * cos[angle] - x[b] * sin[angle]) * factor;
    to[b] = (x[b] * cos[angle] + x[a] * sin[angle]) * factor;
  };
  if (job.rotary == Rotary::kHalves) {
    for (int64_t i = 0; i < angles; ++i) turn_pair(i, i, i + angles);
  } else {
    for (int64_t i = 0; i < angles; ++i) turn_pair(i, 2 * i, 2 * i + 1);
  }
  for (int64_t i = job.rotary_size; i < job.head_size; ++i) to[i] = x[i] * factor;
}

}  // namespace
}  // namespace tensorsmith::attention
