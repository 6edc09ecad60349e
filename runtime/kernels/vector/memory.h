// Loads, stores and prefetches that are the same on every vector path. None needs an aligned address.
#pragma once

#include "vector_path.h"

namespace tensorsmith {
namespace {

template <class T>
TENSORSMITH_INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
TENSORSMITH_INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// These two touch at most `count` floats. Lanes beyond them load as zero.
template <class Floats>
TENSORSMITH_INLINE Floats load_up_to(const float* from, int64_t count) {
  if (count * sizeof(float) >= sizeof(Floats)) return load<Floats>(from);
  Floats value{};
  std::memcpy(&value, from, count * sizeof(float));
  return value;
}

template <class Floats>
TENSORSMITH_INLINE void store_up_to(float* to, Floats value, int64_t count) {
  if (count * sizeof(float) >= sizeof(Floats)) return store(to, value);
  const Floats copy = value;
  std::memcpy(to, &copy, count * sizeof(float));
}

// A prefetch never faults, so the address may lie outside the buffer. Only an integer may hold such an
// address.
TENSORSMITH_INLINE void prefetch(const void* base, uint64_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset));
}

template <class V>
TENSORSMITH_INLINE typename V::Floats to_floats(typename V::Ints values) {
  return __builtin_convertvector(values, typename V::Floats);
}

}  // namespace
}  // namespace tensorsmith
