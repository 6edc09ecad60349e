// The float32 operators between a small model's layers, as parts of a program.
#pragma once

#include "ort/node.h"

namespace tensorsmith::glue {

// ONNX's Concat along the last axis.
class Concat {
 public:
  static constexpr const char* kName = "Concat";
  explicit Concat(const ort::Node& node) : inputs_(node.input_count()) {}
  void run(const ort::Call& call) const;

 private:
  size_t inputs_;
};

// ONNX's Reshape to [0 or -1, sizes...].
class Reshape {
 public:
  static constexpr const char* kName = "Reshape";
  explicit Reshape(const ort::Node& node);
  void run(const ort::Call& call) const;

 private:
  ort::Shape shape_;
  int64_t width_ = 1;
};

// ONNX's Gather of whole rows, by a list of int64 that are not negative.
class Gather {
 public:
  static constexpr const char* kName = "Gather";
  explicit Gather(const ort::Node&) {}
  void run(const ort::Call& call) const;
};

// Each row's vectors times one another: [rows, count, size] gives [rows, count, count].
class Interaction {
 public:
  static constexpr const char* kName = "Interaction";
  explicit Interaction(const ort::Node&) {}
  void run(const ort::Call& call) const;
};

}  // namespace tensorsmith::glue
