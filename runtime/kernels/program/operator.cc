// Runs a program's parts in turn, on one team of threads and a few buffers.
#include "program/operator.h"

#include <exception>

#include "attention/operator.h"
#include "collective/operator.h"
#include "glue/operators.h"
#include "linear/operator.h"
#include "norm/operator.h"
#include "packed/operator.h"
#include "program/team.h"
#include "route/operator.h"

namespace tensorsmith::program {
namespace {

using Part = Operator::Part;

template <class Body>
std::shared_ptr<const Body> adopt(Part& part, const ort::Node& node) {
  const auto body = std::make_shared<const Body>(node);
  part.run = [body](const ort::Call& call) { body->run(call); };
  return body;
}

// What the part that is running sees in the place of ONNX Runtime.
class Frame final : public ort::Call {
 public:
  Frame(const ort::Call& outer, int64_t inputs, int64_t outputs, int64_t values, Team* team)
      : outer_(outer), inputs_(inputs), outputs_(outputs), values_(values), team_(team) {}

  void run(const Part& part) {
    part_ = &part;
    if (team_) team_->expect(&part.weights);
    part.run(*this);
  }

  ort::Tensor input(size_t index) const override {
    const int64_t number = index < part_->inputs.size() ? part_->inputs[index] : -1;
    if (number < 0) ort::refuse_node("input " + std::to_string(index) + " is missing");
    ort::Tensor& tensor = values_[number].tensor;
    if (tensor.type == ort::Type::kAny && number < inputs_) tensor = outer_.input(number);
    if (tensor.type == ort::Type::kAny) ort::refuse_node("a program reads a value before it is written");
    return tensor;
  }

  void* output_memory(size_t index, const ort::Shape& shape, ort::Type type) const override {
    if (index >= part_->outputs.size()) ort::refuse_node("output " + std::to_string(index) + " is missing");
    const int64_t number = part_->outputs[index];
    Value& value = values_[number];
    value.tensor.type = type;
    value.tensor.shape = shape;
    void* memory;
    if (number < inputs_ + outputs_) {
      memory = outer_.output_memory(number - inputs_, shape, type);
    } else {
      if (const int64_t size = value.tensor.size() * (type == ort::Type::kInt64 ? 2 : 1);
          size > value.capacity) {
        value.buffer = Buffer<float>(size);
        value.capacity = size;
      }
      memory = value.buffer.get();
    }
    value.tensor.data = memory;
    return memory;
  }

 private:
  struct Value {
    ort::Tensor tensor;
    Buffer<float> buffer;
    int64_t capacity = -1;
  };

  void share(int64_t count, Body body, void* context) const override {
    if (team_) return team_->run_loop(count, body, context);
    outer_.for_each(count, true, [&](int64_t index) { body(context, index); });
  }

  const ort::Call& outer_;
  const int64_t inputs_, outputs_;
  mutable std::vector<Value> values_;
  Team* team_;
  const Part* part_ = nullptr;
};

}  // namespace

Operator::Operator(const ort::Node& node)
    : inputs_(node.input_count()),
      outputs_(node.output_count()),
      values_(inputs_ + outputs_),
      brief_(node.integer_or("brief", 0)) {
  for (int64_t index = 0, count = node.integer("parts"); index < count; ++index) {
    const std::string prefix = std::to_string(index) + ".";
    Part part{node.integers(prefix + "inputs"), node.integers(prefix + "outputs"), {}, {}};
    for (const int64_t number : part.outputs) {
      const bool read = std::count(part.inputs.begin(), part.inputs.end(), number) > 0;
      if (number < inputs_ || number > values_ || read) ort::refuse_node("a program's part has a bad output");
      values_ += number == values_;
    }
    for (const int64_t number : part.inputs) {
      if (number >= values_) ort::refuse_node("a program's part has a bad input");
    }
    const ort::Node inner = node.part(prefix, part.inputs, part.outputs.size());
    const size_t kind = inner.choice(
        "op", {linear::Operator::kName, attention::Operator::kName, norm::Operator::kName,
               collective::AllReduce::kName, collective::AllGather::kName, route::Operator::kName,
               glue::Concat::kName, glue::Reshape::kName, glue::Interaction::kName, glue::Gather::kName,
               packed::Operator::kName});
    if (kind == 0) part.weights = adopt<linear::Operator>(part, inner)->weights();
    if (kind == 1) adopt<attention::Operator>(part, inner);
    if (kind == 2) adopt<norm::Operator>(part, inner);
    if (kind == 3) adopt<collective::AllReduce>(part, inner);
    if (kind == 4) adopt<collective::AllGather>(part, inner);
    if (kind == 5) adopt<route::Operator>(part, inner);
    if (kind == 6) adopt<glue::Concat>(part, inner);
    if (kind == 7) adopt<glue::Reshape>(part, inner);
    if (kind == 8) adopt<glue::Interaction>(part, inner);
    if (kind == 9) adopt<glue::Gather>(part, inner);
    if (kind == 10) adopt<packed::Operator>(part, inner);
    parts_.push_back(std::move(part));
  }
  for (size_t index = parts_.size(); index-- > 1;) {
    if (parts_[index - 1].weights.size == 0) parts_[index - 1].weights = parts_[index].weights;
  }
}

void Operator::run(const ort::Call& call) const {
  if (brief_) {
    Frame frame(call, inputs_, outputs_, values_, nullptr);
    for (const Part& part : parts_) frame.run(part);
    return;
  }
  Team team;
  Frame frame(call, inputs_, outputs_, values_, &team);
  std::exception_ptr failure;
  // Each of the session's threads takes one task and stays in it. The rest find the team dismissed.
  call.for_each(Team::kMostMembers, true, [&](int64_t) {
    if (const int64_t member = team.join(); member > 0) return team.help(member);
    try {
      for (const Part& part : parts_) frame.run(part);
    } catch (...) {
      failure = std::current_exception();
    }
    team.dismiss();
  });
  if (failure) std::rethrow_exception(failure);
}

}  // namespace tensorsmith::program
