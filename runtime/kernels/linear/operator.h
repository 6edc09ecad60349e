// The Linear operator for narrow weights and for layers with adapters, which tensorsmith/dialect/linear.py
// defines.
#pragma once

#include "linear/packing.h"
#include "lora/plan.h"
#include "ort/operator.h"
#include "vector_path.h"

namespace tensorsmith::linear {

class Operator {
 public:
  enum Input : size_t { kX, kWeight, kScales, kBias, kInputScale, kAddend, kResidual };
  static_assert(kResidual + size_t{1} == lora::kSlots);

  static constexpr const char* kName = "Linear";
  static constexpr ort::Port kInputs[] = {
      {ort::Type::kFloat, ort::Presence::kRequired}, {ort::Type::kAny, ort::Presence::kRequired},
      {ort::Type::kAny, ort::Presence::kOptional},   {ort::Type::kFloat, ort::Presence::kOptional},
      {ort::Type::kFloat, ort::Presence::kOptional}, {ort::Type::kFloat, ort::Presence::kOptional},
      {ort::Type::kFloat, ort::Presence::kOptional}, {ort::Type::kInt64, ort::Presence::kOptional},
      {ort::Type::kAny, ort::Presence::kOptional},   {ort::Type::kInt64, ort::Presence::kOptional},
      {ort::Type::kFloat, ort::Presence::kOptional}, {ort::Type::kInt64, ort::Presence::kOptional},
  };
  static constexpr ort::Port kOutputs[] = {{ort::Type::kFloat, ort::Presence::kRequired}};

  explicit Operator(const ort::Node& node);
  void run(const ort::Call& call) const;
  // The packed codes, in the order in which tasks read them.
  Bytes weights() const;

 private:
  Operator(const ort::Node& node, const StoredLayer& layer);

  const float* operand(const ort::Call& call, Input input, const char* what, const ort::Shape& shape) const;

  Kernels kernels_;
  std::string name_;
  Activation activation_;
  float alpha_;
  bool has_addend_, has_residual_;
  PackedLayer packed_;
  std::optional<lora::Sites> sites_;
};

}  // namespace tensorsmith::linear
