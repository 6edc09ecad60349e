// Finds one head's keys and values for `kTileKeys` positions of a sequence, whichever blocks they lie in.
#pragma once

#include "attention/codes.h"

namespace tensorsmith::attention {
namespace {

// Only keys `first` to `last` of the tile are meant. The others may be read, and may hold anything.
template <class V, Format kFormat>
struct Tile {
  using C = Codes<V, kFormat>;
  static constexpr int kVectors = kTileKeys / V::kLanes;

  int64_t start, first, last;
  // Channel 0 of each vector of keys, and the bytes from one channel to the next.
  const uint8_t* keys[kVectors];
  int64_t key_stride;
  const uint8_t* values[kTileKeys];
  alignas(kCacheLine) float key_scales[kTileKeys], value_scales[kTileKeys];

  // `begin` and `end` bound the positions that the task sees.
  void place(int64_t tile_start, int64_t begin, int64_t end) {
    start = tile_start;
    first = std::max<int64_t>(begin - start, 0);
    last = std::min(end - start, kTileKeys);
  }

  // Points into the pool, where each vector lies within a block.
  void locate(const Job& job, const int64_t* table, int64_t head) {
    const int64_t slots = job.block_size, value_bytes = job.value_size * C::kBytes;
    const int64_t first_vector = first / V::kLanes, last_vector = divide_up(last, V::kLanes);
    const int64_t position = start + first_vector * V::kLanes;
    key_stride = slots * C::kBytes;
    for (int64_t v = first_vector, entry = position / slots, slot = position % slots; v < last_vector; ++v) {
      const uint8_t* codes = job.codes[table[entry] * job.kv_heads + head];
      keys[v] = codes + slot * C::kBytes;
      const uint8_t* value = codes + job.head_size * key_stride + slot * value_bytes;
      for (int lane = 0; lane < V::kLanes; ++lane) values[v * V::kLanes + lane] = value + lane * value_bytes;
      if constexpr (C::kScaled) {
        scales_[v] = job.scales[table[entry] * job.kv_heads + head] + slot * C::kScaleBytes;
        prefetch(scales_[v], 0);
      }
      if ((slot += V::kLanes) == slots) slot = 0, ++entry;
    }
    std::fill(keys, keys + first_vector, keys[first_vector]);
    std::fill(keys + last_vector, keys + kVectors, keys[first_vector]);
  }

  // Apart from `locate`, so that a tile can be located while the one before it is in use.
  void read_scales(const Job& job) {
    if constexpr (C::kScaled) {
      for (int64_t v = first / V::kLanes; v * V::kLanes < last; ++v) {
        store(key_scales + v * V::kLanes, C::load_scales(scales_[v]));
        store(value_scales + v * V::kLanes, C::load_scales(scales_[v] + job.block_size * C::kScaleBytes));
      }
    }
  }

  // Copies the codes to `stage`, as one block of `kTileKeys` slots whose values fill whole vectors.
  void copy(const Job& job, const int64_t* table, int64_t head, uint8_t* stage) {
    const int64_t slots = job.block_size, value_bytes = job.value_size * C::kBytes;
    const int64_t padded_bytes = round_up(job.value_size, V::kLanes) * C::kBytes;
    key_stride = kTileKeys * C::kBytes;
    uint8_t scales[2][kTileKeys * C::kScaleBytes] = {};
    for (int64_t key = first, count; key < last; key += count) {
      const int64_t slot = (start + key) % slots, page = table[(start + key) / slots] * job.kv_heads + head;
      count = std::min(slots - slot, last - key);
      for (int64_t channel = 0; channel < job.head_size; ++channel) {
        std::memcpy(stage + channel * key_stride + key * C::kBytes,
                    job.codes[page] + (channel * slots + slot) * C::kBytes, count * C::kBytes);
      }
      for (int64_t i = 0; i < count; ++i) {
        uint8_t* to = stage + job.head_size * key_stride + (key + i) * padded_bytes;
        std::memcpy(to, job.codes[page] + job.key_bytes() + (slot + i) * value_bytes, value_bytes);
        values[key + i] = to;
      }
      for (int side = 0; C::kScaled && side < 2; ++side) {
        std::memcpy(scales[side] + key * C::kScaleBytes,
                    job.scales[page] + (side * slots + slot) * C::kScaleBytes, count * C::kScaleBytes);
      }
    }
    for (int key = 0; key < kTileKeys; key += V::kLanes) {
      keys[key / V::kLanes] = stage + key * C::kBytes;
      store(key_scales + key, C::load_scales(scales[0] + key * C::kScaleBytes));
      store(value_scales + key, C::load_scales(scales[1] + key * C::kScaleBytes));
    }
  }

 private:
  const uint8_t* scales_[kVectors];
};

}  // namespace
}  // namespace tensorsmith::attention
