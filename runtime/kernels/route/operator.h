// The dialect's Route: from a router's logits to each row's slots, their shares and its best head.
#pragma once

#include "ort/operator.h"

namespace tensorsmith::route {

class Operator {
 public:
  enum Input : size_t { kLogits, kAsked, kHeads };
  enum Output : size_t { kSlots, kShares, kChosen };
  static constexpr const char* kName = "Route";
  static constexpr ort::Port kInputs[] = {{ort::Type::kFloat, ort::Presence::kRequired},
                                          {ort::Type::kInt64, ort::Presence::kRequired},
                                          {ort::Type::kInt64, ort::Presence::kRequired}};
  static constexpr ort::Port kOutputs[] = {{ort::Type::kInt64, ort::Presence::kRequired},
                                           {ort::Type::kFloat, ort::Presence::kRequired},
                                           {ort::Type::kInt64, ort::Presence::kRequired}};

  explicit Operator(const ort::Node& node);
  void run(const ort::Call& call) const;

 private:
  void rank(const float* logits, int64_t* best) const;
  void weigh(const float* logits, const int64_t* best, float* shares) const;

  int64_t heads_, top_k_, fallback_;
  float temperature_;
};

}  // namespace tensorsmith::route
