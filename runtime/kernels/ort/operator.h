// Presents a C++ class to ONNX Runtime as an operator, and keeps exceptions from crossing into it.
#pragma once

#include <iterator>
#include <new>

#include "ort/node.h"

namespace tensorsmith::ort {

constexpr int kDialectVersion = 1;

struct Port {
  Type type;
  Presence presence;
};

template <class Body>
Status* guarded(const Api* api, Body body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const Error& error) {
    return CreateStatus(api, error.code, error.what());
  } catch (const std::bad_alloc&) {
    return CreateStatus(api, Code::kFail, "tensorsmith kernel: failed to allocate memory");
  } catch (const std::exception& error) {
    return CreateStatus(api, Code::kFail, error.what());
  }
}

// `Operator` has `kName`, `kInputs` and `kOutputs`, a constructor from a `Node`, and a const `run(Call)`,
// which many threads call at once.
template <class Operator>
constexpr CustomOp describe() {
  struct Kernel {
    const Api* api;
    const Operator body;
  };
  using Self = CustomOp::Self;
  CustomOp op{};
  op.version = kApiVersion;
  op.name = [](Self) { return Operator::kName; };
  op.provider = [](Self) { return "CPUExecutionProvider"; };
  op.first_version = op.last_version = [](Self) { return kDialectVersion; };
  op.input_count = [](Self) { return std::size(Operator::kInputs); };
  op.input_type = [](Self, size_t index) { return Operator::kInputs[index].type; };
  op.input_presence = [](Self, size_t index) { return Operator::kInputs[index].presence; };
  op.input_memory = [](Self, size_t) { return 0; };
  op.output_count = [](Self) { return std::size(Operator::kOutputs); };
  op.output_type = [](Self, size_t index) { return Operator::kOutputs[index].type; };
  op.output_presence = [](Self, size_t index) { return Operator::kOutputs[index].presence; };
  op.fewest_variadic_inputs = op.fewest_variadic_outputs = [](Self) { return 1; };
  op.variadic_inputs_alike = [](Self) { return 0; };
  op.variadic_outputs_alike = [](Self) { return int{Operator::kOutputs[0].type != Type::kAny}; };
  op.create = [](Self, const Api* api, const KernelInfo* info, void** kernel) {
    return guarded(api, [&] { *kernel = new Kernel{api, Operator(Node(api, info))}; });
  };
  op.compute = [](void* opaque, KernelContext* context) {
    const Kernel& kernel = *static_cast<Kernel*>(opaque);
    return guarded(kernel.api, [&] { kernel.body.run(SessionCall(kernel.api, context)); });
  };
  op.destroy = [](void* kernel) { delete static_cast<Kernel*>(kernel); };
  return op;
}

}  // namespace tensorsmith::ort
