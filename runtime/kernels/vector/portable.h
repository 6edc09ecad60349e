// The definition of each vector operation that the kernels are written in, for any CPU.
// Arithmetic, comparison and `?:` act lane by lane, as GCC and Clang define them for vector types.
#pragma once

#include "vector_path.h"

namespace tensorsmith {
namespace {

struct Portable {
  using Floats = float __attribute__((vector_size(16)));
  using Ints = int32_t __attribute__((vector_size(16)));
  using Words = uint32_t __attribute__((vector_size(16)));
  using Shorts = int16_t __attribute__((vector_size(16)));
  using UnsignedShorts = uint16_t __attribute__((vector_size(16)));

  static constexpr int kLanes = 4;
  // How many rows of a matrix product have their sums in registers at once.
  static constexpr int kFloatRows = 4;
  static constexpr int kIntegerRows = 2;
  // Whether `add_products` sums straight into 32 bits, which makes `products` and `widen` unnecessary.
  static constexpr bool kWideProducts = false;

  static Floats splat(float value) { return Floats{value, value, value, value}; }
  static Ints splat(int32_t value) { return Ints{value, value, value, value}; }
  static Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

  static Ints load_uint8(const uint8_t* from) { return Ints{from[0], from[1], from[2], from[3]}; }
  static Ints load_int8(const uint8_t* from) { return (load_uint8(from) ^ 128) - 128; }

  static float load_half(const uint8_t* from) { return from_half_bits(splat(from[0] | from[1] << 8))[0]; }

  static Floats load_halves(const uint8_t* from) {
    uint16_t halves[kLanes];
    std::memcpy(halves, from, sizeof halves);
    return from_half_bits(Ints{halves[0], halves[1], halves[2], halves[3]});
  }

  // Reads each E4M3 byte as the half with the same sign, exponent and fraction bits: its value over 256.
  static Floats load_e4m3_as_halves(const uint8_t* from) {
    const Ints bytes = load_uint8(from);
    return from_half_bits((bytes & 128) << 8 | (bytes & 127) << 7);
  }

  // Stores each lane's low byte as the code of inputs `first` onward, in the order of a step.
  static void store_codes(uint8_t* row, int64_t first, Ints codes) {
    for (int lane = 0; lane < kLanes; ++lane) {
      row[linear::place_in_step(first + lane)] = static_cast<uint8_t>(codes[lane]);
    }
  }

  // Multiplies unsigned bytes by signed bytes, and adds each two neighbours into a 16-bit lane.
  static Ints products(Ints unsigned_bytes, Ints signed_bytes) {
    const auto u = (UnsignedShorts)unsigned_bytes, s = (UnsignedShorts)signed_bytes;
    return (Ints)((Shorts)(u & 255) * ((Shorts)(s << 8) >> 8) + (Shorts)(u >> 8) * ((Shorts)s >> 8));
  }

  // Adds `products` to 16-bit sums. The caller sees to it that they fit.
  static Ints add_products(Ints sums, Ints unsigned_bytes, Ints signed_bytes) {
    return (Ints)((Shorts)sums + (Shorts)products(unsigned_bytes, signed_bytes));
  }

  // Adds each two neighbouring 16-bit sums into a 32-bit lane.
  static Ints widen(Ints sums) { return ((Ints)((Words)sums << 16) >> 16) + (sums >> 16); }

  // Has a sum computed at this point. Compilers otherwise regroup integer sums until the registers run out.
  static void pin(Ints&) {}

 private:
  static Floats from_half_bits(Ints halves) {
    const Ints rest = halves & 0x7fff, moved = rest << 13;
    const Ints normal = rest >= 0x7c00 ? moved | 255 << 23 : moved + ((127 - 15) << 23);
    const Ints magnitude = rest < 0x400 ? (Ints)(__builtin_convertvector(rest, Floats) * 0x1p-24f) : normal;
    return (Floats)((Words)magnitude | (Words)(halves & 0x8000) << 16);
  }
};

}  // namespace
}  // namespace tensorsmith
