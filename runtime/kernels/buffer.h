// Memory that starts on a cache line, and the arithmetic for sizing it.
#pragma once

#include <cstdint>
#include <cstring>
#include <memory>
#include <new>

namespace tensorsmith {

constexpr int64_t kCacheLine = 64;

constexpr int64_t divide_up(int64_t value, int64_t unit) { return (value + unit - 1) / unit; }
constexpr int64_t round_up(int64_t value, int64_t unit) { return divide_up(value, unit) * unit; }

struct Bytes {
  const uint8_t* data = nullptr;
  int64_t size = 0;
};

template <class T>
class Buffer {
 public:
  Buffer() = default;
  // The contents are not set.
  explicit Buffer(int64_t count) : data_(static_cast<T*>(::operator new(count * sizeof(T), kAlignment))) {}

  static Buffer zeros(int64_t count) {
    Buffer buffer(count);
    std::memset(buffer.get(), 0, count * sizeof(T));
    return buffer;
  }

  T* get() const { return data_.get(); }

 private:
  static constexpr std::align_val_t kAlignment{kCacheLine};
  struct Release {
    void operator()(T* data) const { ::operator delete(data, kAlignment); }
  };
  std::unique_ptr<T, Release> data_;
};

}  // namespace tensorsmith
