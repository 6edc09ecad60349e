// Operations across the lanes of one vector.
#pragma once

#include "vector/memory.h"

namespace tensorsmith {
namespace {

template <class V>
TENSORSMITH_INLINE typename V::Ints lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<typename V::Ints>(kNumbers);
}

// Compilers make one shuffle of this, and have no builtin for it in common.
template <class V, int kDistance, size_t... kLane>
TENSORSMITH_INLINE typename V::Floats swap_lanes(typename V::Floats x, std::index_sequence<kLane...>) {
  return typename V::Floats{x[kLane ^ kDistance]...};
}

template <class V, int kDistance = V::kLanes / 2>
TENSORSMITH_INLINE float sum_of_lanes(typename V::Floats x) {
  x += swap_lanes<V, kDistance>(x, std::make_index_sequence<V::kLanes>());
  if constexpr (kDistance > 1) return sum_of_lanes<V, kDistance / 2>(x);
  return x[0];
}

// No lane may be NaN.
template <class V, int kDistance = V::kLanes / 2>
TENSORSMITH_INLINE float largest_lane(typename V::Floats x) {
  const auto other = swap_lanes<V, kDistance>(x, std::make_index_sequence<V::kLanes>());
  x = other > x ? other : x;
  if constexpr (kDistance > 1) return largest_lane<V, kDistance / 2>(x);
  return x[0];
}

}  // namespace
}  // namespace tensorsmith
