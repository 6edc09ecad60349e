// The Experts operator, which tensorsmith/dialect/experts.py defines.
#pragma once

#include "experts/routing.h"
#include "experts/stack.h"
#include "ort/operator.h"

namespace tensorsmith::experts {

class Operator {
 public:
  // A stack's inputs are its weight, its scales and its input scale.
  enum Input : size_t { kX, kChosen, kShares, kGateUp, kDown = kGateUp + 3 };

  static constexpr const char* kName = "Experts";
  static constexpr ort::Port kInputs[] = {
      {ort::Type::kFloat, ort::Presence::kRequired}, {ort::Type::kInt64, ort::Presence::kRequired},
      {ort::Type::kFloat, ort::Presence::kRequired}, {ort::Type::kAny, ort::Presence::kRequired},
      {ort::Type::kAny, ort::Presence::kOptional},   {ort::Type::kFloat, ort::Presence::kOptional},
      {ort::Type::kAny, ort::Presence::kRequired},   {ort::Type::kAny, ort::Presence::kOptional},
      {ort::Type::kFloat, ort::Presence::kOptional},
  };
  static constexpr ort::Port kOutputs[] = {{ort::Type::kFloat, ort::Presence::kRequired}};

  explicit Operator(const ort::Node& node);
  void run(const ort::Call& call) const;

 private:
  void check_shapes(const ort::Tensor& x, const ort::Tensor& chosen, const ort::Tensor& shares) const;
  void mix(const ort::Call& call, const Routing& routing, const float* results, const ort::Tensor& shares,
           float* output) const;

  Kernels kernels_;
  std::string name_;
  int64_t experts_, features_, hidden_;
  Stack gate_up_, down_;
};

}  // namespace tensorsmith::experts
