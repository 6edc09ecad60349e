// Pools bags whose tables are in table files, in rounds of bounded memory, however long a bag is.
#pragma once

#include "tables/staging.h"
#include "vector_path.h"

namespace tensorsmith::bag {

// Bags `first` to `last` of a lookup.
struct Task {
  const Job* job;
  int64_t first, last;
};

// The tasks' misses are fetched together. False if an id is outside its table. Throws if a file fails.
bool pool_stored(const Kernels& kernels, tables::Staging& staging, const Task* first, const Task* last);

}  // namespace tensorsmith::bag
