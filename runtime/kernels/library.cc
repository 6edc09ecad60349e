// The library's two entry points: one for ONNX Runtime, and one that lists the vector paths for Python.
#include "attention/operator.h"
#include "bag/operator.h"
#include "experts/operator.h"
#include "linear/operator.h"
#include "ort/operator.h"
#include "program/operator.h"
#include "route/operator.h"
#include "vector_path.h"

#define TENSORSMITH_EXPORT extern "C" __attribute__((visibility("default")))

namespace tensorsmith {
namespace {

const ort::CustomOp kOperators[] = {
    ort::describe<attention::Operator>(), ort::describe<bag::Operator>(),
    ort::describe<experts::Operator>(),   ort::describe<linear::Operator>(),
    ort::describe<program::Operator>(),   ort::describe<route::Operator>(),
};

ort::Domain* make_domain(const ort::Api* api) {
  ort::Domain* domain = nullptr;
  ort::check(api, ort::CreateCustomOpDomain(api, "tensorsmith", &domain));
  for (const ort::CustomOp& op : kOperators) ort::check(api, ort::CustomOpDomain_Add(api, domain, &op));
  return domain;
}

}  // namespace

TENSORSMITH_EXPORT ort::Status* RegisterCustomOps(ort::SessionOptions* options, const ort::ApiBase* base) {
  const ort::Api* api = base->get_api(ort::kApiVersion);
  if (api == nullptr) {
    return ort::CreateStatus(base->get_api(1), ort::Code::kFail,
                             "tensorsmith's kernels need ONNX Runtime 1.17 or later");
  }
  return ort::guarded(api, [&] {
    // A domain must outlive every session that uses it, so all share one that is never released.
    static ort::Domain* const domain = make_domain(api);
    ort::check(api, ort::AddCustomOpDomain(api, options, domain));
  });
}

TENSORSMITH_EXPORT const char* tensorsmith_vector_path(size_t index) { return supported_path(index); }

}  // namespace tensorsmith
