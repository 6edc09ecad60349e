// A row has a handful of logits, so there is one version for every path, on one thread.
#include "route/operator.h"

#include <algorithm>
#include <cmath>

namespace tensorsmith::route {
namespace {

// As in tensorsmith/adapters.py.
constexpr int64_t kBase = -1, kRouted = -2;

int64_t* integers(const ort::Call& call, size_t output, const ort::Shape& shape) {
  return static_cast<int64_t*>(call.output_memory(output, shape, ort::Type::kInt64));
}

}  // namespace

Operator::Operator(const ort::Node& node)
    : heads_(node.integer("heads")),
      top_k_(node.integer("top_k")),
      fallback_(node.integer("fallback")),
      temperature_(node.real("temperature")) {
  if (top_k_ < 1 || top_k_ > heads_ || fallback_ < kBase || fallback_ >= heads_ || !(temperature_ > 0))
    ort::refuse_node("a router needs a top_k and a fallback within its heads, and a temperature above 0");
}

void Operator::run(const ort::Call& call) const {
  const ort::Tensor logits = call.input(kLogits), asked = call.input(kAsked), heads = call.input(kHeads);
  const int64_t rows = asked.size();
  if (asked.shape.size() != 1 || !logits.is(ort::Type::kFloat, {rows, heads_}) || heads.size() != heads_) {
    const std::string count = std::to_string(heads_);
    ort::refuse_input("the router got logits, slots and heads of shapes " + ort::to_text(logits.shape) +
                      ", " + ort::to_text(asked.shape) + " and " + ort::to_text(heads.shape) +
                      ". They must be [rows, " + count + "], [rows] and [" + count + "]");
  }
  const ort::Shape shape = {rows, top_k_};
  int64_t *slots = integers(call, kSlots, shape), *chosen = integers(call, kChosen, asked.shape);
  float* shares = call.output(kShares, shape);
  const int64_t* slot_of = heads.as<int64_t>();

  for (int64_t row = 0; row < rows; ++row, slots += top_k_, shares += top_k_) {
    const float* scores = logits.as<float>() + row * heads_;
    const int64_t slot = asked.as<int64_t>()[row];
    if (slot == kRouted && std::all_of(scores, scores + heads_, [](float x) { return std::isfinite(x); })) {
      rank(scores, slots);
      weigh(scores, slots, shares);
      chosen[row] = slots[0];
      for (int64_t i = 0; i < top_k_; ++i) slots[i] = slot_of[slots[i]];
      continue;
    }
    std::fill_n(slots, top_k_, kBase);
    std::fill_n(shares, top_k_, 0.0f);
    shares[0] = 1.0f;
    if (slot == kRouted) {
      chosen[row] = fallback_;
      if (fallback_ != kBase) slots[0] = slot_of[fallback_];
    } else {
      const int64_t place = std::find(slot_of, slot_of + heads_, slot) - slot_of;
      chosen[row] = slot > kBase && place < heads_ ? place : kBase;
      slots[0] = slot;
    }
  }
}

// An insertion sort that keeps `top_k_` heads. A later head passes an earlier one only if it is better.
void Operator::rank(const float* logits, int64_t* best) const {
  for (int64_t head = 0; head < heads_; ++head) {
    int64_t place = std::min(head, top_k_);
    for (; place > 0 && logits[head] > logits[best[place - 1]]; --place) {
      if (place < top_k_) best[place] = best[place - 1];
    }
    if (place < top_k_) best[place] = head;
  }
}

void Operator::weigh(const float* logits, const int64_t* best, float* shares) const {
  float total = shares[0] = 1.0f;
  for (int64_t i = 1; i < top_k_; ++i)
    total += shares[i] = std::exp((logits[best[i]] - logits[best[0]]) / temperature_);
  for (int64_t i = 0; i < top_k_; ++i) shares[i] /= total;
}

}  // namespace tensorsmith::route
