// ONNX's RMSNormalization or LayerNormalization over the last axis, as a part of a program.
#pragma once

#include "ort/node.h"

namespace tensorsmith::norm {

class Operator {
 public:
  enum Input : size_t { kX, kScale, kBias };
  static constexpr const char* kName = "Norm";

  explicit Operator(const ort::Node& node);
  void run(const ort::Call& call) const;

 private:
  void normalize(const float* x, float* y) const;

  bool centered_;
  float epsilon_;
  std::vector<float> scale_, bias_;
};

}  // namespace tensorsmith::norm
