// One call of a linear layer as the kernels take it, and the layout of its packed weights.
//
// Columns are cut into panels two vectors wide. In a gated layer, the first vector holds gates and the second
// their partners. For float products a panel holds, input by input, a code for each column; an int4 byte has
// the first vector's code in its low half and the second's in its high half.
//
// For integer products a panel holds steps of eight inputs. A step has two halves of four inputs, each a
// 32-bit lane for every column: [half][vector][lane][4]. With int4, the two halves share their bytes.
#pragma once

#include <cstdint>

#include "lora/job.h"

namespace tensorsmith::linear {

enum class Format { kFp16, kInt8, kInt4, kFp32 };
enum class Activation { kNone, kRelu, kLeakyRelu, kGelu, kGeluTanh, kSilu, kSigmoid, kTanh };

constexpr int64_t kSmallestBlock = 16, kLargestBlock = 256;
constexpr int64_t kStep = 8;
// int8 weights meet inputs that have this added, and int4 weights have this added themselves.
constexpr int32_t kInputOffset = 128, kInt4Offset = 8;

// A step's inputs stand in the order 0 1 4 5, 2 3 6 7. Adding the products of its two halves then gives each
// 16-bit lane one aligned run of four inputs, which the weights' headroom keeps from overflowing.
constexpr int64_t place_in_step(int64_t input) { return (input & ~6) | (input & 2) << 1 | (input & 4) >> 1; }

constexpr int64_t bits_of(Format format) {
  return format == Format::kFp32 ? 32 : format == Format::kFp16 ? 16 : format == Format::kInt8 ? 8 : 4;
}

constexpr bool is_integer(Format format) { return format == Format::kInt8 || format == Format::kInt4; }

struct Weights {
  Format format;
  bool rounds_input;  // Whether the product is an integer one.
  bool gated;         // Whether the activated first half of the columns multiplies the second half.
  int64_t inputs;
  int64_t
      depth;  // `inputs`, padded with zeros for integer products to a multiple of 32 or of a smaller block.
  int64_t block_size, blocks;
  int64_t panels, panel_bytes;
  const uint8_t* codes;
  const uint8_t* scales;  // [panel][block][column], as narrow as they were stored.
  bool half_scales;
  const int32_t*
      starts;         // [panel][block][column]: what cancels kInputOffset, for integer products with int8.
  const float* bias;  // [panel][column]
};

// The input of an integer product.
struct RoundedInput {
  uint8_t* codes;   // [row][depth], in the order of steps.
  float* scales;    // [row][block]
  int32_t* starts;  // [row][block]: what cancels kInt4Offset.
};

struct Job {
  Weights weights;
  const float* x;
  // Null, or applied as `x` is rounded or copied: the row of `x` that each row reads, and a factor for each
  // input.
  const int64_t* sources;
  const float* input_scale;
  RoundedInput rounded;

  Activation activation;
  float alpha;
  const float* addend;    // Null or [row][columns].
  const float* residual;  // Null or [row][width].
  int64_t columns, width;
  float* output;
  const lora::Job* adapters;  // Null, or what is added to the sums of some rows.
};

// One task's share of the output. Its sums are on the stack, which is why it is bounded.
constexpr int64_t kTileRows = 96, kTileColumns = 128;

struct Tile {
  int64_t first_row, rows;
  int64_t first_panel, panels;
};

}  // namespace tensorsmith::linear
