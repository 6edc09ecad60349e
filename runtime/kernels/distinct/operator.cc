// Finds the rows that differ from the one before them, and copies those. It compares and copies bytes.
#include "distinct/operator.h"

#include <cstring>

namespace tensorsmith::distinct {
namespace {

enum Role : int64_t { kValues, kOffsets, kOffsetsWithLast, kLengths };

// An input, whose row `r` is the elements from `edge(r)` to `edge(r + 1)`.
struct Column {
  ort::Tensor tensor;
  int64_t element_bytes = 0, width = 0;
  // Of the bags, for an input that is cut into them and for the one that cuts it.
  std::vector<int64_t> edges;

  int64_t edge(int64_t row) const { return edges.empty() ? row * width : edges[row]; }
  int64_t size(int64_t row) const { return edge(row + 1) - edge(row); }
  const uint8_t* at(int64_t row) const { return tensor.as<uint8_t>() + edge(row) * element_bytes; }
  bool repeats(int64_t row) const {
    return size(row) == size(row - 1) &&
           (size(row) == 0 || std::memcmp(at(row), at(row - 1), size(row) * element_bytes) == 0);
  }
};

int64_t element_bytes(ort::Type type) {
  // By ONNX's numbers, from undefined to bfloat16. Strings and complex numbers are left out.
  constexpr int64_t kBytes[] = {0, 4, 1, 1, 2, 2, 4, 8, 0, 1, 2, 8, 4, 8, 0, 0, 2};
  const auto number = static_cast<size_t>(type);
  if (number >= std::size(kBytes) || kBytes[number] == 0) ort::refuse_node("a shared input must hold numbers");
  return kBytes[number];
}

std::vector<int64_t> read_edges(const ort::Tensor& cuts, Role role, int64_t rows, int64_t elements) {
  if (cuts.shape.size() != 1 || (cuts.type != ort::Type::kInt64 && cuts.type != ort::Type::kInt32))
    ort::refuse_node("bags need a list of int32 or int64 offsets");
  std::vector<int64_t> edges(rows + 1, elements);
  if (role == kLengths) edges[0] = 0;
  bool valid = true;
  for (int64_t i = 0; valid && i < cuts.shape[0]; ++i) {
    const int64_t number = cuts.type == ort::Type::kInt64 ? cuts.as<int64_t>()[i] : cuts.as<int32_t>()[i];
    valid = 0 <= number && number <= elements;
    if (valid && role == kLengths) edges[i + 1] = edges[i] + number;
    if (valid && role != kLengths) edges[i] = number;
  }
  if (!valid || edges.front() != 0 || edges.back() != elements || !std::is_sorted(edges.begin(), edges.end())) {
    ort::refuse_input("a shared input's bags must start at 0, follow one another and end at " +
                      std::to_string(elements));
  }
  return edges;
}

void copy_values(const ort::Call& call, size_t output, const Column& column, const std::vector<int64_t>& firsts) {
  ort::Shape shape = column.tensor.shape;
  shape[0] = 0;
  for (const int64_t row : firsts) shape[0] += column.edges.empty() ? 1 : column.size(row);
  auto* to = static_cast<uint8_t*>(call.output_memory(output, shape, column.tensor.type));
  for (const int64_t row : firsts) to = std::copy_n(column.at(row), column.size(row) * column.element_bytes, to);
}

void write_cuts(const ort::Call& call, size_t output, const Column& column, Role role,
                const std::vector<int64_t>& firsts) {
  const auto rows = static_cast<int64_t>(firsts.size()), count = rows + (role == kOffsetsWithLast);
  void* to = call.output_memory(output, {count}, column.tensor.type);
  for (int64_t i = 0, start = 0; i < count; ++i) {
    const int64_t size = i < rows ? column.size(firsts[i]) : 0, number = role == kLengths ? size : start;
    if (column.tensor.type == ort::Type::kInt64) static_cast<int64_t*>(to)[i] = number;
    if (column.tensor.type == ort::Type::kInt32) static_cast<int32_t*>(to)[i] = static_cast<int32_t>(number);
    start += size;
  }
}

}  // namespace

Operator::Operator(const ort::Node& node)
    : cut_by_(node.integers("cut_by")), roles_(node.integers("roles")) {
  const size_t count = node.input_count();
  bool valid = cut_by_.size() == count && roles_.size() == count &&
               node.output_count() == count + 1;
  for (size_t i = 0; valid && i < count; ++i) {
    const bool cuts = std::count(cut_by_.begin(), cut_by_.end(), static_cast<int64_t>(i)) > 0;
    valid = cut_by_[i] < static_cast<int64_t>(count) && kValues <= roles_[i] && roles_[i] <= kLengths &&
            cuts == (roles_[i] != kValues) && !(cuts && cut_by_[i] >= 0);
  }
  if (!valid) ort::refuse_node("DistinctRows needs a valid entry in each list, and an output, for each input");
}

void Operator::run(const ort::Call& call) const {
  std::vector<Column> columns(roles_.size());
  int64_t rows = -1;
  for (size_t i = 0; i < columns.size(); ++i) {
    Column& column = columns[i];
    column.tensor = call.input(i);
    column.element_bytes = element_bytes(column.tensor.type);
    const ort::Shape& shape = column.tensor.shape;
    if (shape.empty() || (cut_by_[i] >= 0 && shape.size() != 1)) ort::refuse_node("a shared input has a bad rank");
    if (cut_by_[i] >= 0) continue;
    const int64_t own = shape[0] - (roles_[i] == kOffsetsWithLast);
    if (own < 0 || (rows >= 0 && own != rows)) ort::refuse_input("the shared inputs must have as many rows");
    rows = own;
    column.width = shape[0] > 0 ? column.tensor.size() / shape[0] : 0;
  }
  for (size_t i = 0; i < columns.size(); ++i) {
    if (cut_by_[i] < 0) continue;
    Column& cuts = columns[cut_by_[i]];
    columns[i].edges = cuts.edges = read_edges(cuts.tensor, Role(roles_[cut_by_[i]]), rows, columns[i].tensor.size());
  }

  auto* owners = static_cast<int64_t*>(call.output_memory(0, {rows}, ort::Type::kInt64));
  std::vector<int64_t> firsts;
  for (int64_t row = 0; row < rows; ++row) {
    bool repeats = row > 0;
    for (size_t i = 0; repeats && i < columns.size(); ++i) repeats = roles_[i] != kValues || columns[i].repeats(row);
    if (!repeats) firsts.push_back(row);
    owners[row] = static_cast<int64_t>(firsts.size()) - 1;
  }
  for (size_t i = 0; i < columns.size(); ++i) {
    if (roles_[i] == kValues) copy_values(call, i + 1, columns[i], firsts);
    if (roles_[i] != kValues) write_cuts(call, i + 1, columns[i], Role(roles_[i]), firsts);
  }
}

}  // namespace tensorsmith::distinct
