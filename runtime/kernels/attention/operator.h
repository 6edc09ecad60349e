// The PagedAttention operator, which tensorsmith/dialect/paged_attention.py defines.
#pragma once

#include "attention/step.h"
#include "ort/operator.h"
#include "vector_path.h"

namespace tensorsmith::attention {

class Operator {
 public:
  static constexpr const char* kName = "PagedAttention";
  static constexpr ort::Port kInputs[] = {
      {ort::Type::kFloat, ort::Presence::kRequired},  // query
      {ort::Type::kFloat, ort::Presence::kOptional},  // key
      {ort::Type::kFloat, ort::Presence::kOptional},  // value
      {ort::Type::kInt64, ort::Presence::kRequired},  // positions
      {ort::Type::kFloat, ort::Presence::kOptional},  // cos
      {ort::Type::kFloat, ort::Presence::kOptional},  // sin
      {ort::Type::kInt64, ort::Presence::kRequired},  // sequences
      {ort::Type::kInt64, ort::Presence::kRequired},  // tables
      {ort::Type::kAny, ort::Presence::kRequired},    // the pool's codes
      {ort::Type::kFloat, ort::Presence::kOptional},  // its scales
  };
  static constexpr ort::Port kOutputs[] = {{ort::Type::kFloat, ort::Presence::kRequired},
                                           {ort::Type::kAny, ort::Presence::kRequired},
                                           {ort::Type::kFloat, ort::Presence::kOptional}};

  explicit Operator(const ort::Node& node);
  void run(const ort::Call& call) const;

 private:
  Kernels kernels_;
  StepReader reader_;
  int64_t task_tokens_;
};

}  // namespace tensorsmith::attention
