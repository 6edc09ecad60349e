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
  bool gated;
  ort::Tensor weight;
  std::optional<ort::Tensor> scales, bias;
};

class PackedLayer {
 public:
  // `integer` chooses the layout for integer products.
  PackedLayer(const StoredLayer& layer, int64_t lanes, bool integer);

  const Weights& weights() const { return weights_; }

 private:
  Weights weights_{};
  Buffer<uint8_t> codes_, scales_;
  Buffer<int32_t> starts_;
  Buffer<float> bias_;
};

}  // namespace tensorsmith::linear
