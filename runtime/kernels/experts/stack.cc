// Cuts a stack's tensors into its experts' layers, and makes a product of each expert that has rows.
#include "experts/stack.h"

#include "linear/products.h"

namespace tensorsmith::experts {
namespace {

// All the experts as one tall layer, without their input scales.
linear::StoredLayer read_whole(const ort::Node& node, const Stack::Description& stack) {
  linear::StoredLayer whole{};
  whole.name = node.input_name(stack.first_input);
  whole.format = linear::Format(node.choice(stack.name + "_format", {"fp16", "int8", "int4", "fp32"}));
  whole.gated = stack.gating != linear::Activation::kNone;
  whole.may_round_input = node.choice(stack.name + "_input_precision", {"float", "auto", "int8"}) != 0;
  whole.inputs = stack.inputs;
  whole.columns = stack.experts * stack.width * (whole.gated ? 2 : 1);
  whole.block_size = node.integer(stack.name + "_block_size");
  whole.weight = node.constant(stack.first_input);
  if (node.has_input(stack.first_input + 1)) whole.scales = node.constant(stack.first_input + 1);
  linear::check_shapes(whole);
  return whole;
}

ort::Tensor rows_of(const ort::Tensor& matrix, int64_t first, int64_t count, int64_t row_bytes) {
  return {matrix.type, {count, matrix.shape[1]}, matrix.as<uint8_t>() + first * row_bytes};
}

}  // namespace

Stack::Stack(const ort::Node& node, const Description& description, const Kernels& kernels)
    : kernels_(kernels), gating_(description.gating) {
  const linear::StoredLayer whole = read_whole(node, description);
  std::optional<ort::Tensor> input_scales;
  if (node.has_input(description.first_input + 2)) {
    input_scales = node.constant(description.first_input + 2);
    if (!input_scales->is(ort::Type::kFloat, {description.experts, whole.inputs}))
      ort::refuse_node("layer '" + whole.name + "' needs a float32 input scale for each expert and input");
  }

  const int64_t columns = whole.columns / description.experts;
  for (int64_t expert = 0; expert < description.experts; ++expert) {
    linear::StoredLayer layer = whole;
    layer.name += "[" + std::to_string(expert) + "]";
    layer.columns = columns;
    layer.weight = rows_of(whole.weight, expert * columns, columns, linear::stored_bytes(whole));
    if (whole.scales) {
      const int64_t row_bytes = whole.scales->shape[1] * (whole.scales->type == ort::Type::kHalf ? 2 : 4);
      layer.scales = rows_of(*whole.scales, expert * columns, columns, row_bytes);
    }
    if (input_scales)
      layer.input_scale = {
          ort::Type::kFloat, {whole.inputs}, input_scales->as<float>() + expert * whole.inputs};
    layers_.emplace_back(layer, kernels.lanes);
  }
}

void Stack::run(const ort::Call& call, const Routing& routing, const float* x, const int64_t* sources,
                float* output) const {
  std::vector<linear::Product> products;
  products.reserve(std::min(layers_.size(), routing.tokens.size()));
  for (size_t expert = 0; expert < layers_.size(); ++expert) {
    const int64_t first = routing.starts[expert], rows = routing.starts[expert + 1] - first;
    if (rows == 0) continue;
    linear::Job job = layers_[expert].job();
    job.activation = gating_;
    job.x = sources ? x : x + first * job.weights.inputs;
    job.sources = sources ? sources + first : nullptr;
    job.output = output + first * job.width;
    products.push_back({job, rows});
  }
  if (!products.empty()) linear::compute(call, kernels_, products.data(), products.size());
}

}  // namespace tensorsmith::experts
