// Checks a call of PackedAttention, and cuts it into tasks.
#include "packed/operator.h"

#include <atomic>

namespace tensorsmith::packed {
namespace {

// A task reads a mask that heads share once, so it takes several heads unless that leaves fewer tasks than this.
constexpr int64_t kEnoughTasks = 32;
// In multiplications. Less than this is done sooner than other threads could join in.
constexpr int64_t kSharedWork = 1 << 18;

int64_t read_size(const ort::Node& node, const char* name) {
  const int64_t size = node.integer(name);
  if (size < 1 || size > 1 << 20) ort::refuse_node(std::string("packed attention needs a valid ") + name);
  return size;
}

ort::Tensor read_places(const ort::Call& call, size_t input, int64_t end) {
  const ort::Tensor places = call.input(input);
  if (places.type != ort::Type::kInt64 || places.shape.size() != 1)
    ort::refuse_node("packed attention needs lists of int64 places");
  int64_t last = -1;
  for (const int64_t* place = places.as<int64_t>(); place < places.as<int64_t>() + places.shape[0]; ++place) {
    if (*place <= last || *place >= end) {
      ort::refuse_input("attention got the place " + std::to_string(*place) +
                        ". Places must rise, and stay below " + std::to_string(end));
    }
    last = *place;
  }
  return places;
}

Mask read_mask(const ort::Tensor& tensor, const ort::Shape& scores) {
  Mask mask;
  bool fits = tensor.shape.size() <= scores.size();
  for (int64_t back = 1, stride = 1; fits && back <= static_cast<int64_t>(tensor.shape.size()); ++back) {
    const int64_t size = tensor.shape[tensor.shape.size() - back];
    fits = size == 1 || size == scores[scores.size() - back];
    mask.strides[scores.size() - back] = size == 1 ? 0 : stride;
    stride *= size;
  }
  if (!fits) {
    ort::refuse_input("attention got a mask of shape " + ort::to_text(tensor.shape) +
                      ". It must broadcast to " + ort::to_text(scores));
  }
  if (tensor.type == ort::Type::kFloat) {
    mask.addends = tensor.as<float>();
  } else if (tensor.type == ort::Type::kBool) {
    mask.flags = tensor.as<uint8_t>();
  } else {
    ort::refuse_node("packed attention needs a bool or float32 mask");
  }
  return mask;
}

}  // namespace

Operator::Operator(const ort::Node& node)
    : kernels_(choose_kernels()), starts_(node.integers("starts")), has_mask_(node.has_input(kMask)) {
  layer_.heads = read_size(node, "heads");
  layer_.kv_heads = read_size(node, "kv_heads");
  layer_.head_size = read_size(node, "head_size");
  layer_.value_size = read_size(node, "value_size");
  layer_.scale = node.real("scale");
  if (layer_.heads % layer_.kv_heads != 0 || starts_.size() != 3)
    ort::refuse_node("packed attention needs whole groups of heads, and three starts");
}

void Operator::run(const ort::Call& call) const {
  Job job = layer_;
  const ort::Tensor grid = call.input(kGrid);
  int64_t places = 0;
  if (!grid.is(ort::Type::kInt64, {2}) || grid.as<int64_t>()[0] < 0 || grid.as<int64_t>()[1] < 0 ||
      __builtin_mul_overflow(grid.as<int64_t>()[0], grid.as<int64_t>()[1], &places)) {
    ort::refuse_node("packed attention needs the number of sequences and their length");
  }
  job.length = grid.as<int64_t>()[1];
  const ort::Tensor queries = read_places(call, kQueryPlaces, places), keys = read_places(call, kKeyPlaces, places);
  job.query_places = queries.as<int64_t>();
  job.key_places = keys.as<int64_t>();
  job.queries = read_rows(call, kQuery, queries.size(), job.heads * job.head_size);
  job.keys = read_rows(call, kKey, keys.size(), job.kv_heads * job.head_size);
  job.values = read_rows(call, kValue, keys.size(), job.kv_heads * job.value_size);
  if (has_mask_)
    job.mask = read_mask(call.input(kMask), {grid.as<int64_t>()[0], job.heads, job.length, job.length});
  job.output = call.output(0, {queries.size(), job.heads * job.value_size});

  const std::vector<Task> tasks = plan(job, queries.size(), keys.size());
  int64_t work = 0;
  for (const Task& task : tasks) work += std::max(task.queries, kernels_.lanes) * task.keys * task.heads;
  std::atomic<bool> short_of_memory{false};
  call.for_each(tasks.size(), work * (job.head_size + job.value_size) >= kSharedWork, [&](int64_t index) {
    try {
      const Buffer<float> scratch(scratch_size(job, tasks[index], kernels_.lanes));
      kernels_.attend_packed(job, tasks[index], scratch.get());
    } catch (const std::bad_alloc&) {
      short_of_memory = true;
    }
  });
  if (short_of_memory) throw std::bad_alloc();
}

Rows Operator::read_rows(const ort::Call& call, Input input, int64_t tokens, int64_t width) const {
  const ort::Tensor rows = call.input(input);
  const int64_t start = starts_[input];
  if (rows.type != ort::Type::kFloat || rows.shape.size() != 2 || rows.shape[0] != tokens || start < 0 ||
      start > rows.shape[1] - width) {
    ort::refuse_input("attention got an operand of shape " + ort::to_text(rows.shape) + ". It must have " +
                      std::to_string(tokens) + " rows, and " + std::to_string(width) + " columns from " +
                      std::to_string(start) + " on");
  }
  return {rows.as<float>() + (tokens > 0 ? start : 0), rows.shape[1]};
}

std::vector<Task> Operator::plan(const Job& job, int64_t queries, int64_t keys) const {
  std::vector<Task> tiles, tasks;
  const auto first_from = [](const int64_t* places, int64_t count, int64_t place) -> int64_t {
    return std::lower_bound(places, places + count, place) - places;
  };
  for (int64_t query = 0; query < queries; query += tiles.back().queries) {
    const int64_t sequence = job.query_places[query] / job.length, end = (sequence + 1) * job.length;
    const int64_t count = first_from(job.query_places, queries, end) - query;
    const int64_t key = first_from(job.key_places, keys, end - job.length);
    tiles.push_back({sequence, query, std::min(count, tile_queries(kernels_.lanes)), key,
                     first_from(job.key_places, keys, end) - key, 0, job.heads});
  }
  if (tiles.empty()) return tasks;
  const int64_t each = divide_up(job.heads, divide_up(kEnoughTasks, tiles.size()));
  for (Task task : tiles) {
    for (task.first_head = 0; task.first_head < job.heads; task.first_head += each) {
      task.heads = std::min(each, job.heads - task.first_head);
      tasks.push_back(task);
    }
  }
  return tasks;
}

}  // namespace tensorsmith::packed
