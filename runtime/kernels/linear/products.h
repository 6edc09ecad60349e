// Shares the work of one or several matrix products among threads.
#pragma once

#include "ort/node.h"
#include "vector_path.h"

namespace tensorsmith::linear {

struct Product {
  Job job;
  int64_t rows;
  // Set by `compute`: where the product starts among the rows of all, and among the tasks of a loop.
  int64_t first_row = 0, first_task = 0;
};

// One parallel loop readies the inputs of all `count` products, and one multiplies them. There is at least
// one, each has rows, and their weights have one shape and format. The jobs are changed.
void compute(const ort::Call& call, const Kernels& kernels, Product* products, int64_t count);

}  // namespace tensorsmith::linear
