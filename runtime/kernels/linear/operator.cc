// Reads a Linear node, checks each call's shapes, and shares its work among threads.
#include "linear/operator.h"

namespace tensorsmith::linear {
namespace {

// Work is counted in multiplications. Less than this is done sooner than other threads could join in.
constexpr int64_t kSharedWork = 1 << 19;
// Reading a weight costs about as much as multiplying it by this many rows.
constexpr int64_t kReadingRows = 3;
// Tiles are narrowed until there are this many, so that threads finish together, but keep this much work.
constexpr int64_t kEnoughTiles = 64, kTileWork = 1 << 17;
// How many input values one task rounds or scales.
constexpr int64_t kValuesPerTask = 1 << 14;

Activation activation_of(const ort::Node& node) {
  return Activation(node.choice("activation", {"none", "relu", "leaky_relu", "gelu", "gelu_tanh", "silu",
                                               "sigmoid", "tanh", "swiglu"}));
}

StoredLayer read_layer(const ort::Node& node) {
  StoredLayer layer{};
  // The list of modules is one of strings, which cannot be read here, so messages go by the weight's name.
  layer.name = node.input_name(Operator::kWeight);
  layer.format = Format(node.choice("format", {"fp16", "int8", "int4"}));
  layer.inputs = node.integer("in_features");
  layer.block_size = node.integer("block_size");
  layer.gated = activation_of(node) == Activation::kSwiglu;
  for (int64_t width : node.integers("widths")) {
    if (width < 0 || width > INT32_MAX) ort::refuse_node("layer '" + layer.name + "' needs valid widths");
    layer.columns += width;
  }
  layer.weight = node.constant(Operator::kWeight);
  if (node.has_input(Operator::kScales)) layer.scales = node.constant(Operator::kScales);
  if (node.has_input(Operator::kBias)) layer.bias = node.constant(Operator::kBias);
  return layer;
}

// Calls `task(first, last)` on ranges of the input's rows.
template <class Task>
void for_rows(const ort::Call& call, int64_t rows, int64_t inputs, Task task) {
  const int64_t each = divide_up(kValuesPerTask, inputs + 1), tasks = divide_up(rows, each);
  call.for_each(tasks, tasks > 2,
                [&](int64_t index) { task(index * each, std::min(rows, (index + 1) * each)); });
}

}  // namespace

Operator::Operator(const ort::Node& node) : Operator(node, read_layer(node)) {}

Operator::Operator(const ort::Node& node, const StoredLayer& layer)
    : kernels_(choose_kernels()),
      name_(layer.name),
      columns_(layer.columns),
      activation_(activation_of(node)),
      alpha_(node.real("alpha")),
      integer_(node.choice("input_precision", {"float", "auto", "int8"}) != 0 &&
               layer.format != Format::kFp16),
      has_addend_(node.has_input(kAddend)),
      has_residual_(node.has_input(kResidual)),
      packed_(layer, kernels_.lanes, integer_) {
  if (!node.has_input(kInputScale)) return;
  const ort::Tensor scale = node.constant(kInputScale);
  if (!scale.is(ort::Type::kFloat, {layer.inputs}))
    ort::refuse_node("layer '" + name_ + "' needs a float32 input scale for each input");
  input_scale_.assign(scale.as<float>(), scale.as<float>() + layer.inputs);
}

void Operator::run(const ort::Call& call) const {
  Job job{};
  job.weights = packed_.weights();
  job.input_scale = input_scale_.empty() ? nullptr : input_scale_.data();
  job.activation = activation_;
  job.alpha = alpha_;
  job.columns = columns_;
  job.width = activation_ == Activation::kSwiglu ? columns_ / 2 : columns_;

  ort::Tensor x = call.input(kX);
  ort::Shape& shape = x.shape;
  if (shape.empty() || shape.back() != job.weights.inputs) {
    ort::refuse_input("layer '" + name_ + "' got an input of shape " + ort::to_text(shape) +
                      ". Its last axis must be " + std::to_string(job.weights.inputs));
  }
  job.x = x.as<float>();
  int64_t rows = 1;
  for (size_t axis = 0; axis + 1 < shape.size(); ++axis) rows *= shape[axis];

  shape.back() = job.columns;
  if (has_addend_) job.addend = operand(call, kAddend, "an addend", shape);
  shape.back() = job.width;
  if (has_residual_) job.residual = operand(call, kResidual, "a residual", shape);
  job.output = call.output(0, shape);
  if (rows == 0 || job.width == 0) return;
  integer_ ? run_integers(call, job, rows) : run_floats(call, job, rows);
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

void Operator::run_floats(const ort::Call& call, Job job, int64_t rows) const {
  if (job.input_scale == nullptr) return multiply(call, job, rows);
  const int64_t inputs = job.weights.inputs;
  const Buffer<float> scaled(rows * inputs);
  for_rows(call, rows, inputs, [&](int64_t first, int64_t last) {
    for (int64_t row = first; row < last; ++row) {
      for (int64_t i = 0; i < inputs; ++i)
        scaled.get()[row * inputs + i] = job.x[row * inputs + i] * job.input_scale[i];
    }
  });
  job.x = scaled.get();
  multiply(call, job, rows);
}

void Operator::run_integers(const ort::Call& call, Job job, int64_t rows) const {
  const Weights& weights = job.weights;
  const Buffer<uint8_t> codes(rows * weights.depth);
  const Buffer<float> scales(rows * weights.blocks);
  const auto starts =
      weights.format == Format::kInt4 ? Buffer<int32_t>(rows * weights.blocks) : Buffer<int32_t>();
  job.rounded = {codes.get(), scales.get(), starts.get()};
  for_rows(call, rows, weights.inputs,
           [&](int64_t first, int64_t last) { kernels_.round_rows(job, first, last); });
  multiply(call, job, rows);
}

void Operator::multiply(const ort::Call& call, const Job& job, int64_t rows) const {
  const int64_t panels = job.weights.panels, panel_width = 2 * kernels_.lanes;
  const int64_t bands = divide_up(rows, kTileRows);
  const int64_t panel_work =
      (std::min(rows, kTileRows) + kReadingRows) * (job.weights.depth + 1) * panel_width;
  const int64_t wanted = std::max(bands * panels / kEnoughTiles, divide_up(kTileWork, panel_work));
  const int64_t tile_panels = std::min(wanted, kTileColumns / panel_width);
  const auto kernel = integer_ ? kernels_.multiply_integers : kernels_.multiply_floats;

  // A thread tends to get neighbouring tasks, so those share their weights.
  call.for_each(
      bands * divide_up(panels, tile_panels), bands * panels * panel_work >= kSharedWork, [&](int64_t index) {
        const int64_t row = index % bands * kTileRows, panel = index / bands * tile_panels;
        kernel(job, {row, std::min(kTileRows, rows - row), panel, std::min(tile_panels, panels - panel)});
      });
}

}  // namespace tensorsmith::linear
