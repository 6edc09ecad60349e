// Cuts all of a node's lookups into tasks of about equal work, and runs them in one parallel loop.
#include "bag/operator.h"

#include <algorithm>
#include <atomic>
#include <exception>

#include "bag/stored.h"

namespace tensorsmith::bag {
namespace {

// Work is counted in values read or written. Finding a row costs about as much as reading 16 values.
constexpr int64_t kRowWork = 16;
constexpr int64_t kTaskWork = 48'000;
// Less than this is done sooner than other threads could join in.
constexpr int64_t kSharedWork = 96'000;
// A thread takes more at once where rows may be cold, since the disk is quickest with many reads in hand.
constexpr int64_t kColdWork = 4 * kTaskWork;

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

// Cuts the tasks from `first` on, whose tables are all stored, into bundles. Gives the bounds between them.
std::vector<size_t> bundle(const std::vector<Task>& tasks, size_t first) {
  auto work_of = [](const Task& task) {
    return work_before(*task.job, task.last) - work_before(*task.job, task.first);
  };
  int64_t total = 0;
  for (size_t index = first; index < tasks.size(); ++index) total += work_of(tasks[index]);
  // An even number of equal ones, so that no thread is left to finish a long one alone.
  const int64_t cold = total < kSharedWork ? kColdWork : total / round_up(divide_up(total, kColdWork), 2);

  std::vector<size_t> bounds;
  int64_t work = 0;
  for (size_t index = first; index < tasks.size(); ++index) {
    const Job& job = *tasks[index].job;
    const int64_t more = work_of(tasks[index]);
    if (index == first || work + more / 2 >= (job.store->has_cold_rows() ? cold : kTaskWork)) {
      bounds.push_back(index);
      work = 0;
    }
    work += more;
  }
  if (!bounds.empty()) bounds.push_back(tasks.size());
  return bounds;
}

}  // namespace

Operator::Operator(const ort::Node& node) : kernels_(choose_kernels()), lookups_(Lookup::read_all(node)) {
  for (const Lookup& lookup : lookups_) {
    if (lookup.shelf()) shelf_ = lookup.shelf();
  }
}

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
  // Tasks in stored tables come after all the others.
  auto place = [](const Task& task) {
    return static_cast<double>(task.first) / task.job->bags + (task.job->store ? 2 : 0);
  };
  std::sort(tasks.begin(), tasks.end(), [&](const Task& a, const Task& b) { return place(a) < place(b); });

  auto is_plain = [](const Task& task) { return !task.job->store; };
  const size_t plain = std::partition_point(tasks.begin(), tasks.end(), is_plain) - tasks.begin();
  const std::vector<size_t> bounds = bundle(tasks, plain);
  const int64_t bundles = bounds.empty() ? 0 : bounds.size() - 1;

  std::atomic<bool> valid{true};
  std::exception_ptr failure;
  call.for_each(bundles + plain, work >= kSharedWork, [&](int64_t index) {
    if (index >= bundles) {
      const Task& task = tasks[index - bundles];
      if (!kernels_.pool_bags(*task.job, task.first, task.last)) valid = false;
      return;
    }
    try {
      const Task *first = tasks.data() + bounds[index], *last = tasks.data() + bounds[index + 1];
      if (valid && !pool_stored(kernels_, shelf_->staging(), first, last)) valid = false;
    } catch (...) {
      if (valid.exchange(false)) failure = std::current_exception();
    }
  });
  if (valid) return;

  // Threads meet bad ids in any order, so the one to report is sought afresh.
  for (size_t i = 0; i < lookups_.size(); ++i) lookups_[i].check_ids(call, jobs[i]);
  if (failure) std::rethrow_exception(failure);
  ort::refuse_input("the ids changed while they were being read. Leave an input alone until its run returns");
}

}  // namespace tensorsmith::bag
