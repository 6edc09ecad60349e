// The library's entry points: one for ONNX Runtime, and those through which Python sees paths, tables, ranks.
#include <cstdio>

#include "attention/operator.h"
#include "bag/operator.h"
#include "collective/group.h"
#include "collective/operator.h"
#include "distinct/operator.h"
#include "experts/operator.h"
#include "linear/operator.h"
#include "ort/operator.h"
#include "packed/operator.h"
#include "program/operator.h"
#include "route/operator.h"
#include "tables/checksum.h"
#include "tables/shelf.h"
#include "vector_path.h"

#define TENSORSMITH_EXPORT extern "C" __attribute__((visibility("default")))

namespace tensorsmith {
namespace {

const ort::CustomOp kOperators[] = {
    ort::describe<attention::Operator>(),   ort::describe<bag::Operator>(),
    ort::describe<collective::AllGather>(), ort::describe<collective::AllReduce>(),
    ort::describe<distinct::Operator>(),    ort::describe<experts::Operator>(),
    ort::describe<linear::Operator>(),      ort::describe<packed::Operator>(),
    ort::describe<program::Operator>(),     ort::describe<route::Operator>(),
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

using Shelf = std::shared_ptr<tables::Shelf>;

TENSORSMITH_EXPORT uint64_t tensorsmith_digest(const uint8_t* data, int64_t size, int64_t first_page) {
  return tables::digest(data, size, first_page);
}

// Null if it fails, and then `problem` says why.
TENSORSMITH_EXPORT Shelf* tensorsmith_open_tables(const tables::Source* sources, size_t count,
                                                  int64_t staging_bytes, char* problem, size_t room) {
  try {
    return new Shelf(std::make_shared<tables::Shelf>(sources, count, staging_bytes));
  } catch (const std::exception& error) {
    std::snprintf(problem, room, "%s", error.what());
    return nullptr;
  }
}

TENSORSMITH_EXPORT void tensorsmith_offer_tables(const Shelf* shelf) { tables::Shelf::offer(shelf); }

TENSORSMITH_EXPORT void tensorsmith_close_tables(Shelf* shelf) { delete shelf; }

TENSORSMITH_EXPORT int64_t tensorsmith_table_count(const Shelf* shelf, size_t table, int counter) {
  return (*shelf)->store(table)->counted(tables::Counter(counter));
}

using collective::Group;

TENSORSMITH_EXPORT void tensorsmith_join_group(const collective::Mpi* mpi) { Group::of_process().join(mpi); }

// A `Group::Ending`, or -1 if MPI fails.
TENSORSMITH_EXPORT int tensorsmith_end_leg(int failed) {
  try {
    return static_cast<int>(Group::of_process().end_leg(failed));
  } catch (const std::exception&) {
    return -1;
  }
}

TENSORSMITH_EXPORT int64_t tensorsmith_collective_nanoseconds() { return Group::of_process().nanoseconds(); }

TENSORSMITH_EXPORT int64_t tensorsmith_collective_count() { return Group::of_process().count(); }

TENSORSMITH_EXPORT void tensorsmith_trace_collectives(int on) { Group::of_process().trace(on); }

TENSORSMITH_EXPORT size_t tensorsmith_take_spans(collective::Span* spans, size_t most) {
  return Group::of_process().take_spans(spans, most);
}

}  // namespace tensorsmith
