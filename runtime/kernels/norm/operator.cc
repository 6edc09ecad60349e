// A row is too short for wide vectors to matter, so there is one version for every path.
#include "norm/operator.h"

#include <algorithm>
#include <cmath>

#include "buffer.h"

namespace tensorsmith::norm {
namespace {

constexpr int64_t kValuesPerTask = 1 << 13;
// Independent partial sums, which the compiler keeps in vectors.
constexpr int64_t kSums = 16;

template <class Term>
float mean_of(const float* x, int64_t count, Term term) {
  float sums[kSums] = {};
  int64_t first = 0;
  for (; first + kSums <= count; first += kSums) {
    for (int64_t i = 0; i < kSums; ++i) sums[i] += term(x[first + i]);
  }
  double total = 0;
  for (; first < count; ++first) total += term(x[first]);
  for (const float sum : sums) total += sum;
  return static_cast<float>(total / count);
}

std::vector<float> read_vector(const ort::Node& node, size_t input) {
  const ort::Tensor tensor = node.constant(input);
  if (!tensor.is(ort::Type::kFloat, {tensor.size()})) ort::refuse_node("a norm needs float32 vectors");
  return {tensor.as<float>(), tensor.as<float>() + tensor.size()};
}

}  // namespace

Operator::Operator(const ort::Node& node)
    : centered_(node.integer("centered")), epsilon_(node.real("epsilon")), scale_(read_vector(node, kScale)) {
  bias_ = node.has_input(kBias) ? read_vector(node, kBias) : std::vector<float>(scale_.size());
  if (scale_.empty() || bias_.size() != scale_.size()) ort::refuse_node("a norm needs a bias for each scale");
}

void Operator::run(const ort::Call& call) const {
  const ort::Tensor x = call.input(kX);
  const auto width = static_cast<int64_t>(scale_.size());
  if (x.type != ort::Type::kFloat || x.shape.empty() || x.shape.back() != width) {
    ort::refuse_input("a norm got an input of shape " + ort::to_text(x.shape) + ". Its last axis must be " +
                      std::to_string(width));
  }
  float* y = call.output(0, x.shape);
  const int64_t rows = x.size() / width, each = divide_up(kValuesPerTask, width);
  call.for_each(divide_up(rows, each), true, [&](int64_t task) {
    for (int64_t row = task * each; row < std::min(rows, (task + 1) * each); ++row)
      normalize(x.as<float>() + row * width, y + row * width);
  });
}

void Operator::normalize(const float* __restrict x, float* __restrict y) const {
  const auto width = static_cast<int64_t>(scale_.size());
  const float mean = centered_ ? mean_of(x, width, [](float value) { return value; }) : 0.0f;
  const float variance = mean_of(x, width, [mean](float value) { return (value - mean) * (value - mean); });
  const float factor = 1.0f / std::sqrt(variance + epsilon_);
  const float *scale = scale_.data(), *bias = bias_.data();
  for (int64_t i = 0; i < width; ++i) y[i] = (x[i] - mean) * factor * scale[i] + bias[i];
}

}  // namespace tensorsmith::norm
