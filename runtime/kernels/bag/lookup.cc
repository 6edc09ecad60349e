// Reads lookups as tensorsmith/dialect/embedding_bag.py writes them, and checks what each call gives them.
#include "bag/lookup.h"

#include "buffer.h"

namespace tensorsmith::bag {
namespace {

using std::to_string;

struct Storage {
  ort::Type type;
  int64_t width, row_bytes;
};

Storage storage_of(Format format, int64_t dim) {
  const int64_t bytes = row_bytes_of(format, dim);
  if (format == Format::kFp32) return {ort::Type::kFloat, dim, bytes};
  if (format == Format::kFp16) return {ort::Type::kHalf, dim, bytes};
  return {ort::Type::kUint8, bytes, bytes};
}

ort::Shape index_of(int64_t position, const ort::Shape& shape) {
  ort::Shape index;
  index.resize(shape.size());
  for (size_t axis = shape.size(); axis-- > 0; position /= shape[axis]) index[axis] = position % shape[axis];
  return index;
}

}  // namespace

std::vector<Lookup> Lookup::read_all(const ort::Node& node) {
  std::vector<Lookup> lookups(node.integers("dims").size());
  auto list = [&](const std::string& name) {
    std::vector<int64_t> values = node.integers(name);
    if (values.size() != lookups.size()) ort::refuse_node(name + " must have an entry for each lookup");
    return values;
  };
  const auto dims = list("dims"), padding = list("padding"), has_offsets = list("has_offsets"),
             last_offset = list("last_offset"), has_weights = list("has_weights"),
             beside_previous = list("beside_previous");

  size_t inputs = 0, outputs = 0;
  for (size_t i = 0; i < lookups.size(); ++i) {
    const std::string suffix = "_" + to_string(i);
    Lookup& lookup = lookups[i];
    lookup.name_ = node.text("name" + suffix);
    lookup.source_ = node.text("source" + suffix);
    if (const int64_t stored = node.integer_or("stored" + suffix, -1); stored >= 0) {
      lookup.shelf_ = tables::Shelf::offered();
      lookup.store_ = lookup.shelf_ ? lookup.shelf_->store(stored) : nullptr;
      if (!lookup.store_ || lookup.store_->dim() != dims[i])
        ort::refuse_node("table '" + lookup.name_ +
                         "' is in a table file, which only tensorsmith.load opens");
    } else {
      lookup.format_ =
          Format(node.choice("format" + suffix, {"fp32", "fp16", "fp16+int8", "int8", "int4", "int2"}));
    }
    lookup.pooling_ = Pooling(node.choice("pooling" + suffix, {"none", "sum", "mean", "max"}));
    lookup.dim_ = dims[i];
    lookup.padding_ = lookup.pooling_ == Pooling::kNone ? -1 : padding[i];
    lookup.first_row_ = node.integer_or("first_row" + suffix, 0);
    lookup.total_rows_ = node.integer_or("total_rows" + suffix, 0);
    lookup.has_offsets_ = has_offsets[i];
    lookup.last_offset_ = last_offset[i];
    lookup.has_weights_ = has_weights[i];
    lookup.first_input_ = inputs;
    lookup.beside_previous_ = i > 0 && beside_previous[i];
    outputs += !lookup.beside_previous_;
    inputs += 2 + lookup.has_offsets_ + lookup.has_weights_;

    const std::string table = "table '" + lookup.name_ + "' ";
    if (inputs > node.input_count()) ort::refuse_node(table + "lacks an input");
    if (lookup.dim_ < 1 || lookup.dim_ > INT32_MAX)
      ort::refuse_node(table + "has dim " + to_string(lookup.dim_));
    if (lookup.has_weights_ && lookup.pooling_ != Pooling::kSum)
      ort::refuse_node(table + "has weights, which only sum pooling takes");
    if (lookup.has_offsets_ && lookup.pooling_ == Pooling::kNone)
      ort::refuse_node(table + "has offsets but no pooling");
    if (lookup.has_offsets_) lookup.offsets_name_ = node.input_name(lookup.first_input_ + 2);
  }
  if (inputs != node.input_count()) ort::refuse_node("EmbeddingBag has inputs that no lookup reads");
  if (outputs != node.output_count()) ort::refuse_node("EmbeddingBag's outputs do not match its lookups");
  return lookups;
}

Job Lookup::prepare(const ort::Call& call, std::vector<int64_t>& starts, ort::Shape& shape) const {
  Job job{};
  job.pooling = pooling_;
  job.padding = padding_;
  job.dim = dim_;
  if (store_) {
    job.store = store_;
    job.rows = store_->rows();
  } else {
    bind_table(call.input(first_input_), job);
  }
  job.first_row = first_row_;
  job.total_rows = total_rows_ ? total_rows_ : job.rows;
  if (first_row_ < 0 || job.total_rows < job.rows || first_row_ > job.total_rows - job.rows)
    ort::refuse_node("table '" + name_ + "' is a slice that reaches outside the whole");

  const ort::Tensor ids = call.input(first_input_ + 1);
  job.ids = ids.data;
  job.wide_ids = is_wide(ids, "ids");
  if (has_weights_) {
    const ort::Tensor weights = call.input(first_input_ + 2 + has_offsets_);
    if (!weights.is(ort::Type::kFloat, ids.shape)) {
      refuse("weights of shape " + ort::to_text(weights.shape) + " for the ids",
             "they must be float32 in the shape of the ids, " + ort::to_text(ids.shape));
    }
    job.weights = weights.as<float>();
  }

  shape = ids.shape;
  if (has_offsets_) {
    if (shape.size() != 1)
      refuse("ids of shape " + ort::to_text(shape), "with offsets, they must have one axis");
    starts = read_starts(call.input(first_input_ + 2), shape[0]);
    job.starts = starts.data();
    shape[0] = static_cast<int64_t>(starts.size()) - 1;
  } else if (pooling_ == Pooling::kNone) {
    job.bag_size = 1;
  } else {
    if (shape.empty()) refuse("a single id", "pooling needs an axis of ids");
    job.bag_size = shape.back();
    shape.pop_back();
  }
  job.bags = 1;
  for (int64_t size : shape) job.bags *= size;
  return job;
}

void Lookup::check_ids(const ort::Call& call, const Job& job) const {
  const ort::Tensor ids = call.input(first_input_ + 1);
  for (int64_t position = 0, count = ids.size(); position < count; ++position) {
    if (job.is_valid(job.id(position))) continue;
    const int64_t rows = job.total_rows;
    const std::string valid = rows == 0 ? "The table has no rows"
                                        : "Valid ids are 0 to " + to_string(rows - 1) + " (a table of " +
                                              to_string(rows) + " rows)";
    refuse("an id out of range", "position " + ort::to_text(index_of(position, ids.shape)) + " is " +
                                     to_string(job.id(position)) + ". " + valid);
  }
}

void Lookup::bind_table(const ort::Tensor& table, Job& job) const {
  const Storage storage = storage_of(format_, dim_);
  if (table.type != storage.type || table.shape.size() != 2 || table.shape[1] != storage.width) {
    ort::refuse_node("table '" + name_ + "' of shape " + ort::to_text(table.shape) +
                     " does not have the type and width of its format");
  }
  job.format = format_;
  job.table = table.as<uint8_t>();
  job.rows = table.shape[0];
  job.row_bytes = storage.row_bytes;
}

std::vector<int64_t> Lookup::read_starts(const ort::Tensor& offsets, int64_t ids) const {
  const bool wide = is_wide(offsets, "offsets");
  auto refuse_offsets = [&](const std::string& detail) {
    refuse("bad offsets in '" + offsets_name_ + "' for the ids", detail);
  };
  if (offsets.shape.size() != 1)
    refuse_offsets("their shape is " + ort::to_text(offsets.shape) + ". They must have one axis");
  const int64_t count = offsets.shape[0];
  if (count == 0 && (last_offset_ || ids > 0)) refuse_offsets("there are none. The first offset must be 0");

  std::vector<int64_t> starts(count + !last_offset_, ids);
  for (int64_t position = 0, previous = 0; position < count; previous = starts[position++]) {
    const int64_t offset = wide ? offsets.as<int64_t>()[position] : offsets.as<int32_t>()[position];
    auto refuse_offset = [&](const std::string& rule) {
      refuse_offsets("position [" + to_string(position) + "] is " + to_string(offset) + ". " + rule);
    };
    if (position == 0 && offset != 0) refuse_offset("The first offset must be 0");
    if (last_offset_ && position == count - 1 && offset != ids) {
      refuse_offset("The last offset must be " + to_string(ids) + " (the number of ids)");
    }
    if (offset < previous || offset > ids) {
      refuse_offset("Valid offsets there are " + to_string(previous) + " (the one before) to " +
                    to_string(ids) + " (the number of ids)");
    }
    starts[position] = offset;
  }
  return starts;
}

bool Lookup::is_wide(const ort::Tensor& indices, const char* what) const {
  if (indices.type != ort::Type::kInt64 && indices.type != ort::Type::kInt32) {
    refuse(std::string(what) + " of the wrong type", "they must be int32 or int64");
  }
  return indices.type == ort::Type::kInt64;
}

void Lookup::refuse(const std::string& what, const std::string& detail) const {
  const std::string from = source_.empty() ? "" : " from input '" + source_ + "'";
  ort::refuse_input("table '" + name_ + "' got " + what + from + ": " + detail);
}

}  // namespace tensorsmith::bag
