// The PackedAttention operator, which tensorsmith/dialect/packed_attention.py defines.
#pragma once

#include "ort/operator.h"
#include "vector_path.h"

namespace tensorsmith::packed {

class Operator {
 public:
  enum Input : size_t { kQuery, kKey, kValue, kQueryPlaces, kKeyPlaces, kGrid, kMask };
  static constexpr const char* kName = "PackedAttention";
  static constexpr ort::Port kInputs[] = {
      {ort::Type::kFloat, ort::Presence::kRequired}, {ort::Type::kFloat, ort::Presence::kRequired},
      {ort::Type::kFloat, ort::Presence::kRequired}, {ort::Type::kInt64, ort::Presence::kRequired},
      {ort::Type::kInt64, ort::Presence::kRequired}, {ort::Type::kInt64, ort::Presence::kRequired},
      {ort::Type::kAny, ort::Presence::kOptional},
  };
  static constexpr ort::Port kOutputs[] = {{ort::Type::kFloat, ort::Presence::kRequired}};

  explicit Operator(const ort::Node& node);
  void run(const ort::Call& call) const;

 private:
  Rows read_rows(const ort::Call& call, Input input, int64_t tokens, int64_t width) const;
  std::vector<Task> plan(const Job& job, int64_t queries, int64_t keys) const;

  Kernels kernels_;
  Job layer_{};
  std::vector<int64_t> starts_;
  bool has_mask_;
};

}  // namespace tensorsmith::packed
