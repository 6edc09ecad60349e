// Opens a session's tables, and passes them to its kernels.
#include "tables/shelf.h"

#include <algorithm>

namespace tensorsmith::tables {
namespace {

thread_local const std::shared_ptr<Shelf>* on_offer = nullptr;

}  // namespace

Shelf::Shelf(const Source* sources, size_t count, int64_t staging_bytes) {
  int64_t widest = 0;
  for (size_t number = 0; number < count; ++number) {
    stores_.push_back(std::make_unique<Store>(sources[number]));
    widest = std::max(widest, stores_.back()->widest_cold());
  }
  staging_ = Staging(staging_bytes, widest);
}

void Shelf::offer(const std::shared_ptr<Shelf>* shelf) { on_offer = shelf; }

std::shared_ptr<Shelf> Shelf::offered() { return on_offer ? *on_offer : nullptr; }

}  // namespace tensorsmith::tables
