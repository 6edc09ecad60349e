// Each round finds rows for the next ids of the tasks, fetches those that it missed, and pools them all.
#include "bag/stored.h"

#include "tables/round.h"

namespace tensorsmith::bag {
namespace {

// Tables that are all in memory need room for addresses only, and take it from the stack.
constexpr int64_t kStackBytes = 8 << 10;

int64_t begin_of(const Task& task) { return task.job->start(task.first); }
int64_t end_of(const Task& task) { return task.job->start(task.last); }

bool pool_in_rounds(const Kernels& kernels, tables::Round round, const Task* first, const Task* last) {
  Progress progress{first->first, begin_of(*first)};
  for (;; round.clear()) {
    for (const Task* task = first; task < last; ++task) {
      const int64_t from = task == first ? progress.position : begin_of(*task);
      const int64_t taken = round.add(*task->job, from, end_of(*task));
      if (taken < 0) return false;
      if (from + taken < end_of(*task)) break;
    }
    round.fetch_misses();
    for (int64_t done = 0;;) {
      const int64_t count = std::min(round.count() - done, end_of(*first) - progress.position);
      const Found found{round.rows() + done, round.kinds() + done, count, first->last};
      kernels.pool_found(*first->job, found, progress);
      done += count;
      if (progress.bag < first->last) break;
      if (++first == last) return true;
      progress = {first->first, begin_of(*first)};
    }
  }
}

}  // namespace

bool pool_stored(const Kernels& kernels, tables::Staging& staging, const Task* first, const Task* last) {
  if (std::none_of(first, last, [](const Task& task) { return task.job->store->has_cold_rows(); })) {
    alignas(kCacheLine) uint8_t memory[kStackBytes];
    return pool_in_rounds(kernels, {kernels, memory, kStackBytes, 0}, first, last);
  }
  const tables::Staging::Lease lease(staging);
  const tables::Round round(kernels, lease.memory(), staging.slot_bytes(), staging.read_bytes());
  return pool_in_rounds(kernels, round, first, last);
}

}  // namespace tensorsmith::bag
