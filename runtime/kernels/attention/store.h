// Writes a step's keys and values to their slots in the pool.
#pragma once

#include "attention/codes.h"
#include "attention/rotary.h"
#include "vector/lanes.h"

namespace tensorsmith::attention {
namespace {

// Stores one key or value, with `stride` codes from one channel to the next.
template <class V, Format kFormat>
TENSORSMITH_INLINE void store_head(const float* x, int64_t size, uint8_t* codes, int64_t stride,
                                   uint8_t* scale_to) {
  using C = Codes<V, kFormat>;
  using Floats = typename V::Floats;
  float scale = 1;
  if constexpr (C::kScaled) {
    Floats largest{}, poison{};
    for (int64_t i = 0; i < size; i += V::kLanes) {
      const Floats magnitude = Functions<V>::abs(load_up_to<Floats>(x + i, size - i));
      largest = magnitude > largest ? magnitude : largest;
      poison += magnitude * 0.0f;
    }
    scale = C::store_scale(scale_to, largest_lane<V>(largest), sum_of_lanes<V>(poison));
  }
  using Code =
      std::conditional_t<C::kBytes == 4, int32_t, std::conditional_t<C::kBytes == 2, int16_t, int8_t>>;
  // Encoding a run before placing it lets both loops be plain ones, which the compiler vectorizes or unrolls.
  constexpr int64_t kRun = 64;
  for (int64_t first = 0; first < size; first += kRun) {
    const int64_t count = std::min(kRun, size - first);
    int32_t run[kRun];
    for (int64_t i = 0; i < count; i += V::kLanes) {
      store(run + i, C::encode(load_up_to<Floats>(x + first + i, count - i), scale));
    }
    Code* to = reinterpret_cast<Code*>(codes) + first * stride;
    TENSORSMITH_UNROLL
    for (int64_t i = 0; i < count; ++i) to[i * stride] = static_cast<Code>(run[i]);
  }
}

template <class V, Format kFormat>
void store_as(const Job& job, const Task& task, float* turned) {
  using C = Codes<V, kFormat>;
  const int64_t slots = job.block_size, head = task.kv_head;
  for (int64_t token = task.first; token < task.first + task.count; ++token) {
    const int64_t position = job.positions[token], slot = position % slots;
    const int64_t page = job.table(token)[position / slots] * job.kv_heads + head;
    uint8_t *keys = job.codes[page], *values = keys + job.key_bytes();
    const auto scale = [&](int64_t index) {
      return C::kScaled ? job.scales[page] + index * C::kScaleBytes : nullptr;
    };
    turn<V>(job, token, job.key[token] + head * job.head_size, 1, turned);
    store_head<V, kFormat>(turned, job.head_size, keys + slot * C::kBytes, slots, scale(slot));
    store_head<V, kFormat>(job.value[token] + head * job.value_size, job.value_size,
                           values + slot * job.value_size * C::kBytes, 1, scale(slots + slot));
  }
}

template <class V>
void store_tokens(const Job& job, const Task& task, float* turned) {
  switch (job.format) {
    case Format::kFp32:
      return store_as<V, Format::kFp32>(job, task, turned);
    case Format::kFp16:
      return store_as<V, Format::kFp16>(job, task, turned);
    case Format::kInt8:
      return store_as<V, Format::kInt8>(job, task, turned);
    case Format::kFp8:
      return store_as<V, Format::kFp8>(job, task, turned);
  }
}

}  // namespace
}  // namespace tensorsmith::attention
