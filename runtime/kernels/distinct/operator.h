// The DistinctRows operator, which tensorsmith/dialect/distinct_rows.py defines.
#pragma once

#include "ort/operator.h"

namespace tensorsmith::distinct {

class Operator {
 public:
  static constexpr const char* kName = "DistinctRows";
  static constexpr ort::Port kInputs[] = {{ort::Type::kAny, ort::Presence::kVariadic}};
  static constexpr ort::Port kOutputs[] = {{ort::Type::kAny, ort::Presence::kVariadic}};

  explicit Operator(const ort::Node& node);
  void run(const ort::Call& call) const;

 private:
  // For each input: the input that cuts it into bags or -1, and a `Role`.
  std::vector<int64_t> cut_by_, roles_;
};

}  // namespace tensorsmith::distinct
