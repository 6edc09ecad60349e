// Moves each stored column to its place in a panel.
#include "linear/packing.h"

#include <algorithm>

#include "huge_pages.h"

namespace tensorsmith::linear {
namespace {

constexpr int64_t kHeadroomRun = 4, kHeadroom = 128;

// Checks a column's headroom, and writes each block's start `panel` values after the last.
void write_starts(const StoredLayer& layer, int64_t column, int64_t panel, int32_t* starts) {
  const int8_t* codes = layer.weight.as<int8_t>() + column * layer.inputs;
  for (int64_t first = 0; first < layer.inputs; first += layer.block_size, starts += panel) {
    const int64_t last = std::min(first + layer.block_size, layer.inputs);
    for (int64_t run = first; run < last; run += kHeadroomRun) {
      int32_t sum = 0, magnitudes = 0;
      for (int64_t input = run; input < std::min(run + kHeadroomRun, last); ++input) {
        sum += codes[input];
        magnitudes += std::abs(codes[input]);
      }
      // The larger of the positive codes' sum and the negative ones' is half of this.
      if (magnitudes + std::abs(sum) > 2 * kHeadroom) {
        ort::refuse_node("the int8 codes of layer '" + layer.name +
                         "' lack the headroom that a quantized input needs, from position " +
                         ort::to_text({column, run}));
      }
      *starts -= kInputOffset * sum;
    }
  }
}

uint8_t nibble(const uint8_t* codes, int64_t input) { return codes[input / 2] >> (input % 2 * 4) & 15; }

// `slot` is the column's place in its panel.
void pack_for_floats(Format format, const uint8_t* from, int64_t inputs, int64_t lanes, int64_t slot,
                     uint8_t* panel) {
  const int64_t lane = slot % lanes, shift = slot / lanes * 4;
  for (int64_t input = 0; input < inputs; ++input) {
    const int64_t at = input * 2 * lanes + slot;
    if (format == Format::kFp32) std::memcpy(panel + 4 * at, from + 4 * input, 4);
    if (format == Format::kFp16) std::memcpy(panel + 2 * at, from + 2 * input, 2);
    if (format == Format::kInt8) panel[at] = from[input];
    if (format == Format::kInt4) panel[input * lanes + lane] |= nibble(from, input) << shift;
  }
}

void pack_for_integers(Format format, const uint8_t* from, int64_t inputs, int64_t lanes, int64_t slot,
                       uint8_t* panel) {
  const int64_t half_bytes = 2 * lanes * 4;
  int64_t input = 0;
  if (format == Format::kInt4) {
    // A whole step at once: its order trades the two middle codes of every four.
    for (; input + kStep <= inputs; input += kStep) {
      uint32_t codes;
      std::memcpy(&codes, from + input / 2, sizeof codes);
      codes = (codes & 0xf00ff00f) | (codes >> 4 & 0x00f000f0) | (codes << 4 & 0x0f000f00);
      std::memcpy(panel + input / kStep * half_bytes + slot * 4, &codes, sizeof codes);
    }
  }
  for (; input < inputs; ++input) {
    const uint64_t place = place_in_step(input), half = place / 4, byte = slot * 4 + place % 4;
    if (format == Format::kInt8) panel[half * half_bytes + byte] = from[input];
    if (format == Format::kInt4) panel[half / 2 * half_bytes + byte] |= nibble(from, input) << (half % 2 * 4);
  }
}

}  // namespace

int64_t stored_bytes(const StoredLayer& layer) { return divide_up(layer.inputs * bits_of(layer.format), 8); }

void check_shapes(const StoredLayer& layer) {
  auto require = [&](bool holds, const std::string& what) {
    if (!holds) ort::refuse_node("layer '" + layer.name + "' needs " + what);
  };
  const ort::Type type = layer.format == Format::kFp32   ? ort::Type::kFloat
                         : layer.format == Format::kFp16 ? ort::Type::kHalf
                         : layer.format == Format::kInt8 ? ort::Type::kInt8
                                                         : ort::Type::kUint8;
  require(layer.inputs >= 0 && layer.inputs <= INT32_MAX, "a valid in_features");
  const ort::Shape shape{layer.columns, layer.format == Format::kInt4 ? stored_bytes(layer) : layer.inputs};
  require(layer.weight.is(type, shape), "a weight of its format's type and of shape " + ort::to_text(shape));
  require(!layer.gated || layer.columns % 2 == 0, "an even number of columns for swiglu");
  require(!layer.bias || layer.bias->is(ort::Type::kFloat, {layer.columns}),
          "a float32 bias for each column");
  require(!layer.input_scale || layer.input_scale->is(ort::Type::kFloat, {layer.inputs}),
          "a float32 input scale for each input");
  if (!is_integer(layer.format)) return require(!layer.scales, "no scales with float weights");

  const int64_t block = layer.block_size;
  require(block >= kSmallestBlock && block <= kLargestBlock && (block & (block - 1)) == 0,
          "a block size of 16, 32, 64, 128 or 256");
  const ort::Shape blocks{layer.columns, divide_up(layer.inputs, block)};
  require(layer.scales &&
              (layer.scales->is(ort::Type::kFloat, blocks) || layer.scales->is(ort::Type::kHalf, blocks)),
          "float16 or float32 scales of shape " + ort::to_text(blocks));
}

PackedLayer::PackedLayer(const StoredLayer& layer, int64_t lanes) : columns_(layer.columns) {
  check_shapes(layer);
  const bool integer = layer.may_round_input && is_integer(layer.format);
  const int64_t panel_width = 2 * lanes;
  const bool has_starts = integer && layer.format == Format::kInt8;
  Weights& w = weights_;
  w.format = layer.format;
  w.rounds_input = integer;
  w.gated = layer.gated;
  w.inputs = layer.inputs;
  w.block_size = layer.scales ? layer.block_size : kLargestBlock;
  w.blocks = layer.scales ? layer.scales->shape[1] : 0;
  w.depth = integer ? round_up(w.inputs, std::min<int64_t>(w.block_size, 32)) : w.inputs;
  w.panels = divide_up(layer.columns, panel_width);
  w.panel_bytes = round_up(w.depth * panel_width * bits_of(w.format) / 8, kCacheLine);
  w.half_scales = layer.scales && layer.scales->type == ort::Type::kHalf;

  const int64_t scale_bytes = w.half_scales ? 2 : 4, scale_count = w.panels * w.blocks * panel_width;
  const int64_t scales_at = w.panels * w.panel_bytes;
  const int64_t starts_at = scales_at + round_up(scale_count * scale_bytes, kCacheLine);
  memory_ = allocate_weights(starts_at + (has_starts ? scale_count * sizeof(int32_t) : 0));
  uint8_t *const codes = memory_.get(), *const scales = codes + scales_at;
  auto* const starts = reinterpret_cast<int32_t*>(codes + starts_at);
  w.codes = codes;
  w.scales = scales;
  w.starts = starts;
  w.bias = (bias_ = Buffer<float>::zeros(w.panels * panel_width)).get();

  for (int64_t column = 0; column < layer.columns; ++column) {
    int64_t panel = column / panel_width, slot = column % panel_width;
    if (layer.gated) {
      const int64_t width = layer.columns / 2, output = column % width;
      panel = output / lanes;
      slot = column / width * lanes + output % lanes;
    }
    const uint8_t* from = layer.weight.as<uint8_t>() + column * stored_bytes(layer);
    (integer ? pack_for_integers : pack_for_floats)(w.format, from, w.inputs, lanes, slot,
                                                    codes + panel * w.panel_bytes);

    const int64_t first_scale = panel * w.blocks * panel_width + slot;
    for (int64_t block = 0; block < w.blocks; ++block) {
      std::memcpy(scales + (first_scale + block * panel_width) * scale_bytes,
                  layer.scales->as<uint8_t>() + (column * w.blocks + block) * scale_bytes, scale_bytes);
    }
    if (has_starts) write_starts(layer, column, panel_width, starts + first_scale);
    if (layer.bias) bias_.get()[panel * panel_width + slot] = layer.bias->as<float>()[column];
  }
  if (layer.input_scale) {
    input_scale_ = Buffer<float>(layer.inputs);
    std::copy_n(layer.input_scale->as<float>(), layer.inputs, input_scale_.get());
  }
}

Job PackedLayer::job() const {
  Job job{};
  job.weights = weights_;
  job.input_scale = input_scale_.get();
  job.columns = columns_;
  job.width = weights_.gated ? columns_ / 2 : columns_;
  return job;
}

}  // namespace tensorsmith::linear
