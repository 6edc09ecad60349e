// The EmbeddingBag operator, which tensorsmith/dialect/embedding_bag.py defines.
#pragma once

#include "bag/lookup.h"
#include "ort/operator.h"
#include "vector_path.h"

namespace tensorsmith::bag {

class Operator {
 public:
  static constexpr const char* kName = "EmbeddingBag";
  static constexpr ort::Port kInputs[] = {{ort::Type::kAny, ort::Presence::kVariadic}};
  static constexpr ort::Port kOutputs[] = {{ort::Type::kFloat, ort::Presence::kVariadic}};

  explicit Operator(const ort::Node& node);
  void run(const ort::Call& call) const;

 private:
  // Checks the call's arrays and makes its outputs. The jobs point into `starts`.
  std::vector<Job> prepare(const ort::Call& call, std::vector<std::vector<int64_t>>& starts) const;

  Kernels kernels_;
  std::vector<Lookup> lookups_;
  tables::Shelf* shelf_ = nullptr;
};

}  // namespace tensorsmith::bag
