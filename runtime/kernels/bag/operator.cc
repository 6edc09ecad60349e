// Cuts all of a node's lookups into tasks of about equal work, and runs them in one parallel loop.
#include "bag/operator.h"

#include <algorithm>
#include <atomic>

namespace tensorsmith::bag {
namespace {

// Work is counted in values read or written. Finding a row costs about as much as reading 16 values.
constexpr int64_t kRowWork = 16;
constexpr int64_t kTaskWork = 48'000;
// Less than this is done sooner than other threads could join in.
constexpr int64_t kSharedWork = 96'000;

struct Task {
  const Job* job;
  int64_t first, last;
};

int64_t work_before(const Job& job, int64_t bag) { return (job.start(bag) + bag) * (job.dim + kRowWork); }

// Where the task that starts at bag `first` ends: the first bag by which it has enough work.
int64_t end_of_task(const Job& job, int64_t first) {
  const int64_t enough = work_before(job, first) + kTaskWork;
  int64_t low = first + 1, high = job.bags;
  while (low < high) {
    const int64_t middle = low + (high - low) / 2;
    if (work_before(job, middle) < enough) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

}  // namespace

std::vector<Job> Operator::prepare(const ort::Call& call, std::vector<std::vector<int64_t>>& starts) const {
  std::vector<Job> jobs(lookups_.size());
  ort::Shape shape, other;
  for (size_t first = 0, last, output = 0; first < jobs.size(); first = last, ++output) {
    jobs[first] = lookups_[first].prepare(call, starts[first], shape);
    int64_t width = jobs[first].dim;
    for (last = first + 1; last < jobs.size() && lookups_[last].beside_previous(); ++last) {
      jobs[last] = lookups_[last].prepare(call, starts[last], other);
      width += jobs[last].dim;
      if (other == shape) continue;
      lookups_[last].refuse(
          "ids for " + ort::to_text(other) + " rows",
          "they are joined to another table's " + ort::to_text(shape) + ", so must be as many");
    }
    shape.push_back(width);
    float* values = call.output(output, shape);
    for (size_t i = first; i < last && jobs[i].bags > 0; values += jobs[i++].dim) {
      jobs[i].output = values;
      jobs[i].output_stride = width;
    }
  }
  return jobs;
}

void Operator::run(const ort::Call& call) const {
  std::vector<std::vector<int64_t>> starts(lookups_.size());
  const std::vector<Job> jobs = prepare(call, starts);
  std::vector<Task> tasks;
  tasks.reserve(lookups_.size());
  int64_t work = 0;
  for (const Job& job : jobs) {
    work += work_before(job, job.bags);
    for (int64_t first = 0; first < job.bags; first = tasks.back().last) {
      tasks.push_back({&job, first, end_of_task(job, first)});
    }
  }
  // A thread tends to get neighbouring tasks. In the order of rows, it fills the same part of every output,
  // which is the part that it will read in the next layer.
  auto place = [](const Task& task) { return static_cast<double>(task.first) / task.job->bags; };
  std::sort(tasks.begin(), tasks.end(), [&](const Task& a, const Task& b) { return place(a) < place(b); });

  std::atomic<bool> valid{true};
  call.for_each(static_cast<int64_t>(tasks.size()), work >= kSharedWork, [&](int64_t index) {
    const Task& task = tasks[index];
    if (!kernels_.pool_bags(*task.job, task.first, task.last)) valid = false;
  });
  if (valid) return;

  // Threads meet bad ids in any order, so the one to report is sought afresh.
  for (size_t i = 0; i < lookups_.size(); ++i) lookups_[i].check_ids(call, jobs[i]);
  ort::refuse_input("the ids changed while they were being read. Leave an input alone until its run returns");
}

}  // namespace tensorsmith::bag
