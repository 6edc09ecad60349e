// One layer of every expert, each packed as a linear layer of its own.
#pragma once

#include "experts/routing.h"
#include "linear/packing.h"
#include "vector_path.h"

namespace tensorsmith::experts {

class Stack {
 public:
  struct Description {
    std::string name;  // What its attributes start with.
    size_t first_input;
    int64_t experts, inputs, width;
    linear::Activation gating;  // Unless it is kNone, an expert has two columns for each of `width` outputs.
  };

  Stack(const ort::Node& node, const Description& description, const Kernels& kernels);

  // Computes the rows of `routing`. Each reads the row of `x` that `sources` names or, if that is null, its
  // own.
  void run(const ort::Call& call, const Routing& routing, const float* x, const int64_t* sources,
           float* output) const;

 private:
  Kernels kernels_;
  linear::Activation gating_;
  std::vector<linear::PackedLayer> layers_;
};

}  // namespace tensorsmith::experts
