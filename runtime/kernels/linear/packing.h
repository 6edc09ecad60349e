// A layer's constants, checked and repacked once into the layout that linear/job.h describes.
#pragma once

#include <optional>

#include "buffer.h"
#include "linear/job.h"
#include "ort/node.h"

namespace tensorsmith::linear {

// A layer as tensorsmith/dialect/weight_formats.py stores it.
struct StoredLayer {
  std::string name;
  Format format;
  int64_t inputs, columns, block_size;
  bool gated, may_round_input;
  ort::Tensor weight;
  std::optional<ort::Tensor> scales, bias, input_scale;
};

// How many bytes one column's stored codes take.
int64_t stored_bytes(const StoredLayer& layer);

// Throws unless the tensors are what the other fields say.
void check_shapes(const StoredLayer& layer);

class PackedLayer {
 public:
  PackedLayer(const StoredLayer& layer, int64_t lanes);

  // A job with this layer's constants, and no operands yet.
  Job job() const;

 private:
  Weights weights_{};
  std::shared_ptr<uint8_t> memory_;  // The codes, the scales and the starts.
  int64_t columns_;
  Buffer<float> bias_, input_scale_;
};

}  // namespace tensorsmith::linear
