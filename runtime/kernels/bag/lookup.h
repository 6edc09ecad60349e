// One lookup of an EmbeddingBag node: it checks a call's arrays, and words what is wrong with them.
#pragma once

#include "bag/job.h"
#include "ort/node.h"
#include "tables/shelf.h"

namespace tensorsmith::bag {

class Lookup {
 public:
  // The node's lookups, in the order of its outputs.
  static std::vector<Lookup> read_all(const ort::Node& node);

  // The job points into `starts`, and has no output yet. `bags` is the output's shape, less its last axis.
  Job prepare(const ort::Call& call, std::vector<int64_t>& starts, ort::Shape& bags) const;
  bool beside_previous() const { return beside_previous_; }
  // Null unless its table is in a table file.
  tables::Shelf* shelf() const { return shelf_.get(); }
  // Throws for the first id that is outside the table, if there is one.
  void check_ids(const ort::Call& call, const Job& job) const;
  [[noreturn]] void refuse(const std::string& what, const std::string& detail) const;

 private:
  void bind_table(const ort::Tensor& table, Job& job) const;
  std::vector<int64_t> read_starts(const ort::Tensor& offsets, int64_t ids) const;
  // Whether the indices are int64 rather than int32.
  bool is_wide(const ort::Tensor& indices, const char* what) const;

  std::string name_, source_, offsets_name_;
  std::shared_ptr<tables::Shelf> shelf_;
  tables::Store* store_ = nullptr;
  Format format_;
  Pooling pooling_;
  int64_t dim_, padding_, first_row_, total_rows_;
  bool has_offsets_, last_offset_, has_weights_, beside_previous_;
  size_t first_input_;
};

}  // namespace tensorsmith::bag
