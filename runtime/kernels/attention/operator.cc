// Shares a step among threads: first all of its tokens are stored, and then they attend.
#include "attention/operator.h"

#include <atomic>

namespace tensorsmith::attention {
namespace {

// Enough rows to pay for finding a tile and fetching it, and few enough for threads to finish together.
constexpr int64_t kTaskRows = 48;
constexpr int64_t kStackFloats = 16 << 10;
// Work is counted in multiplications. Less than this is done sooner than other threads could join in.
constexpr int64_t kSharedWork = 1 << 17;
// Reading a code costs about as much as multiplying it by this many rows, and storing one by this many.
constexpr int64_t kReadingRows = 3, kStoringRows = 64;

// Runs `kernel` for each head of each of `pieces`, with `floats` of scratch memory.
template <class Kernel>
void for_heads(const ort::Call& call, const Job& job, const std::vector<Task>& pieces, bool shared,
               int64_t floats, Kernel kernel) {
  const auto count = static_cast<int64_t>(pieces.size());
  std::atomic<bool> starved{false};
  // A thread tends to get neighbouring tasks, so those share a head's keys and values.
  const auto task_at = [&](int64_t index) {
    return Task{pieces[index % count].first, pieces[index % count].count, index / count, nullptr};
  };
  call.for_each(count * job.kv_heads, shared, [&](int64_t index) {
    Task task = task_at(index);
    const Task following = task_at(index + 1);
    if (following.kv_head < job.kv_heads) task.following = &following;
    alignas(kCacheLine) float stack[kStackFloats];
    if (floats <= kStackFloats) return kernel(job, task, stack);
    try {
      kernel(job, task, Buffer<float>(floats).get());
    } catch (const std::bad_alloc&) {
      starved = true;
    }
  });
  if (starved) throw std::bad_alloc();
}

}  // namespace

Operator::Operator(const ort::Node& node) : kernels_(choose_kernels()), reader_(node) {
  const Layer& layer = reader_.layer();
  // A power of two, so that a prompt's pieces end where blocks do, and threads do not store to the same
  // lines.
  task_tokens_ = 1;
  while (2 * task_tokens_ * layer.group() <= kTaskRows) task_tokens_ *= 2;
}

void Operator::run(const ort::Call& call) const {
  const Step step = reader_.read(call);
  const Job& job = step.job;
  std::vector<Task> pieces;
  pieces.reserve(step.tokens);
  int64_t work = 0, longest = 0;
  for (int64_t first = 0, last; first < step.tokens; first = last) {
    last = first + 1;
    while (last < step.tokens && job.sequences[last] == job.sequences[first] &&
           job.positions[last] % task_tokens_ != 0) {
      ++last;
    }
    pieces.push_back({first, last - first, 0, nullptr});
    longest = std::max(longest, last - first);
    const int64_t keys = job.positions[last - 1] + 1 - job.first_seen(job.positions[first]);
    work += ((last - first) * job.group() + kReadingRows) * keys;
  }
  // A prompt's last pieces take longest, so they start first.
  std::reverse(pieces.begin(), pieces.end());

  const int64_t width = job.kv_heads * job.width();
  for_heads(call, job, pieces, step.tokens * kStoringRows * width >= kSharedWork, job.head_size,
            kernels_.store_tokens);
  for_heads(call, job, pieces, work * width >= kSharedWork,
            Scratch(job, longest * job.group(), kernels_.lanes).size, kernels_.attend);
}

}  // namespace tensorsmith::attention
