// Reads a Linear node, and checks each call's shapes.
#include "linear/operator.h"

#include "linear/products.h"

namespace tensorsmith::linear {
namespace {

bool is_gated(const ort::Node& node) { return node.text("activation") == "swiglu"; }

Activation activation_of(const ort::Node& node) {
  if (is_gated(node)) return Activation::kSilu;
  return Activation(node.choice(
      "activation", {"none", "relu", "leaky_relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh"}));
}

StoredLayer read_layer(const ort::Node& node) {
  StoredLayer layer{};
  // The list of modules is one of strings, which cannot be read here, so messages go by the weight's name.
  layer.name = node.input_name(Operator::kWeight);
  layer.format = Format(node.choice("format", {"fp16", "int8", "int4", "fp32"}));
  layer.inputs = node.integer("in_features");
  layer.block_size = node.integer("block_size");
  layer.gated = is_gated(node);
  layer.may_round_input = node.choice("input_precision", {"float", "auto", "int8"}) != 0;
  for (int64_t width : node.integers("widths")) {
    if (width < 0 || width > INT32_MAX) ort::refuse_node("layer '" + layer.name + "' needs valid widths");
    layer.columns += width;
  }
  layer.weight = node.constant(Operator::kWeight);
  if (node.has_input(Operator::kScales)) layer.scales = node.constant(Operator::kScales);
  if (node.has_input(Operator::kBias)) layer.bias = node.constant(Operator::kBias);
  if (node.has_input(Operator::kInputScale)) layer.input_scale = node.constant(Operator::kInputScale);
  return layer;
}

}  // namespace

Operator::Operator(const ort::Node& node) : Operator(node, read_layer(node)) {}

Operator::Operator(const ort::Node& node, const StoredLayer& layer)
    : kernels_(choose_kernels()),
      name_(layer.name),
      activation_(activation_of(node)),
      alpha_(node.real("alpha")),
      has_addend_(node.has_input(kAddend)),
      has_residual_(node.has_input(kResidual)),
      packed_(layer, kernels_.lanes) {
  if (node.has_input(lora::kSlots)) sites_.emplace(node, name_, layer.columns);
}

void Operator::run(const ort::Call& call) const {
  Job job = packed_.job();
  job.activation = activation_;
  job.alpha = alpha_;

  ort::Tensor x = call.input(kX);
  ort::Shape& shape = x.shape;
  if (shape.empty() || shape.back() != job.weights.inputs) {
    ort::refuse_input("layer '" + name_ + "' got an input of shape " + ort::to_text(shape) +
                      ". Its last axis must be " + std::to_string(job.weights.inputs));
  }
  job.x = x.as<float>();
  int64_t rows = 1;
  for (size_t axis = 0; axis + 1 < shape.size(); ++axis) rows *= shape[axis];
  std::optional<lora::Plan> adapters;
  if (sites_ && rows > 0) job.adapters = adapters.emplace(*sites_, call, x, rows).project(kernels_);

  shape.back() = job.columns;
  if (has_addend_) job.addend = operand(call, kAddend, "an addend", shape);
  shape.back() = job.width;
  if (has_residual_) job.residual = operand(call, kResidual, "a residual", shape);
  job.output = call.output(0, shape);
  if (rows == 0 || job.width == 0) return;
  Product product{job, rows};
  compute(call, kernels_, &product, 1);
}

Bytes Operator::weights() const {
  const Weights weights = packed_.job().weights;
  return {weights.codes, weights.panels * weights.panel_bytes};
}

const float* Operator::operand(const ort::Call& call, Input input, const char* what,
                               const ort::Shape& shape) const {
  const ort::Tensor tensor = call.input(input);
  if (!tensor.is(ort::Type::kFloat, shape)) {
    ort::refuse_input("layer '" + name_ + "' got " + what + " of shape " + ort::to_text(tensor.shape) +
                      ". It must be " + ort::to_text(shape));
  }
  return tensor.as<float>();
}

}  // namespace tensorsmith::linear
