// Reads a PagedAttention node, and checks each call's arrays against it.
#pragma once

#include "attention/job.h"
#include "ort/node.h"

namespace tensorsmith::attention {

struct Step {
  Job job;
  int64_t tokens;
};

class StepReader {
 public:
  explicit StepReader(const ort::Node& node);

  const Layer& layer() const { return layer_; }
  // Also makes the outputs. The job's pool is the updated one, which starts as the given one.
  Step read(const ort::Call& call) const;

 private:
  enum Input { kQuery, kKey, kValue, kPositions, kCos, kSin, kSequences, kTables, kCodes, kScales };

  Rows rows(const ort::Tensor& tensor, const char* what, int64_t tokens, int64_t width) const;
  // Returns the number of blocks.
  int64_t open_pool(const ort::Call& call, Job& job) const;
  void check_tables(const Step& step, int64_t sequences, int64_t blocks) const;
  [[noreturn]] void refuse(const std::string& got, const std::string& rule) const;

  std::string name_;
  Layer layer_;
  bool packed_;
};

}  // namespace tensorsmith::attention
