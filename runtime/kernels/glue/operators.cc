// Rows are short here, so there is one version for every path.
#include "glue/operators.h"

#include <algorithm>

#include "buffer.h"

namespace tensorsmith::glue {
namespace {

constexpr int64_t kProductsPerTask = 1 << 16;
// Independent partial sums, which the compiler keeps in vectors.
constexpr int64_t kSums = 8;

ort::Tensor floats(const ort::Call& call, size_t input) {
  ort::Tensor tensor = call.input(input);
  if (tensor.type != ort::Type::kFloat || tensor.shape.empty()) ort::refuse_node("a part needs float32 rows");
  return tensor;
}

float dot(const float* a, const float* b, int64_t size) {
  float sums[kSums] = {}, total = 0;
  int64_t first = 0;
  for (; first + kSums <= size; first += kSums) {
    for (int64_t i = 0; i < kSums; ++i) sums[i] += a[first + i] * b[first + i];
  }
  for (; first < size; ++first) total += a[first] * b[first];
  for (int64_t i = 0; i < kSums / 2; ++i) sums[i] += sums[i + kSums / 2];
  return total + ((sums[0] + sums[2]) + (sums[1] + sums[3]));
}

}  // namespace

void Concat::run(const ort::Call& call) const {
  std::vector<ort::Tensor> parts;
  parts.reserve(inputs_);
  for (size_t input = 0; input < inputs_; ++input) parts.push_back(floats(call, input));
  if (parts.empty()) ort::refuse_node("a concatenation needs an input");
  ort::Shape shape = parts[0].shape;
  shape.back() = 0;
  for (const ort::Tensor& part : parts) {
    if (!std::equal(shape.begin(), shape.end() - 1, part.shape.begin(), part.shape.end() - 1)) {
      ort::refuse_input("values of shapes " + ort::to_text(parts[0].shape) + " and " +
                        ort::to_text(part.shape) +
                        " are joined side by side, so they must have as many rows");
    }
    shape.back() += part.shape.back();
  }
  float* y = call.output(0, shape);
  int64_t rows = 1;
  for (size_t axis = 0; axis + 1 < shape.size(); ++axis) rows *= shape[axis];
  for (int64_t row = 0; row < rows; ++row) {
    for (const ort::Tensor& part : parts)
      y = std::copy_n(part.as<float>() + row * part.shape.back(), part.shape.back(), y);
  }
}

Reshape::Reshape(const ort::Node& node) {
  for (const int64_t size : node.integers("shape")) shape_.push_back(size);
  if (shape_.empty() || shape_[0] < -1 || shape_[0] > 0) ort::refuse_node("a reshape starts with 0 or -1");
  for (size_t axis = 1; axis < shape_.size(); ++axis) {
    if (shape_[axis] < 1 || __builtin_mul_overflow(width_, shape_[axis], &width_))
      ort::refuse_node("a reshape has a bad size");
  }
}

void Reshape::run(const ort::Call& call) const {
  const ort::Tensor x = floats(call, 0);
  ort::Shape shape = shape_;
  shape[0] = shape_[0] == 0 ? x.shape[0] : x.size() / width_;
  if (x.size() % width_ != 0 || x.size() / width_ != shape[0])
    ort::refuse_input("a value of shape " + ort::to_text(x.shape) + " cannot become " + ort::to_text(shape_));
  std::copy_n(x.as<float>(), x.size(), call.output(0, shape));
}

void Gather::run(const ort::Call& call) const {
  const ort::Tensor x = floats(call, 0), rows = call.input(1);
  if (rows.type != ort::Type::kInt64 || rows.shape.size() != 1) ort::refuse_node("a part needs a list of rows");
  const int64_t width = x.shape[0] > 0 ? x.size() / x.shape[0] : 0;
  ort::Shape shape = x.shape;
  shape[0] = rows.shape[0];
  float* y = call.output(0, shape);
  for (const int64_t* row = rows.as<int64_t>(); row < rows.as<int64_t>() + shape[0]; ++row) {
    if (*row < 0 || *row >= x.shape[0]) ort::refuse_node("a part was asked for a row that is not there");
    y = std::copy_n(x.as<float>() + *row * width, width, y);
  }
}

void Interaction::run(const ort::Call& call) const {
  const ort::Tensor x = floats(call, 0);
  if (x.shape.size() != 3) ort::refuse_node("an interaction needs three axes");
  const int64_t rows = x.shape[0], count = x.shape[1], size = x.shape[2];
  float* y = call.output(0, {rows, count, count});
  const int64_t each = divide_up(kProductsPerTask, count * count * size + 1);
  call.for_each(divide_up(rows, each), true, [&](int64_t task) {
    for (int64_t row = task * each; row < std::min(rows, (task + 1) * each); ++row) {
      const float* vectors = x.as<float>() + row * count * size;
      float* products = y + row * count * count;
      for (int64_t i = 0; i < count; ++i) {
        for (int64_t j = 0; j <= i; ++j)
          products[i * count + j] = products[j * count + i] =
              dot(vectors + i * size, vectors + j * size, size);
      }
    }
  });
}

}  // namespace tensorsmith::glue
