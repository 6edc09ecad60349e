// The open tables of one session. A graph names them by number, and holds no address.
#pragma once

#include <memory>

#include "tables/staging.h"
#include "tables/store.h"

namespace tensorsmith::tables {

class Shelf {
 public:
  Shelf(const Source* sources, size_t count, int64_t staging_bytes);

  // ONNX Runtime creates a session's kernels on the thread that opens it. They take what that thread offers.
  static void offer(const std::shared_ptr<Shelf>* shelf);
  static std::shared_ptr<Shelf> offered();

  // Null if there is none of that number.
  Store* store(size_t number) const { return number < stores_.size() ? stores_[number].get() : nullptr; }
  Staging& staging() { return staging_; }

 private:
  std::vector<std::unique_ptr<Store>> stores_;
  Staging staging_{0, 0};
};

}  // namespace tensorsmith::tables
