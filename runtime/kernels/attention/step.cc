// Checks every shape, position, sequence and block before a kernel uses it as an address.
#include "attention/step.h"

#include <algorithm>

namespace tensorsmith::attention {
namespace {

using std::to_string;

// Products of three such sizes fit in 64 bits.
constexpr int64_t kLargestSize = 1 << 18;

Layer read_layer(const ort::Node& node) {
  const auto size = [&](const char* name, int64_t least, int64_t most) {
    const int64_t value = node.integer(name);
    if (value < least || value > most) {
      ort::refuse_node(std::string(name) + " is " + to_string(value) + ", and the kernel takes " +
                       to_string(least) + " to " + to_string(most));
    }
    return value;
  };
  Layer layer{};
  layer.heads = size("heads", 1, kLargestSize);
  layer.kv_heads = size("kv_heads", 1, layer.heads);
  layer.head_size = size("head_size", 1, kLargestSize);
  layer.value_size = size("value_size", 1, kLargestSize);
  layer.block_size = size("block_size", 1, kLargestSize);
  layer.window = size("window", 0, INT64_MAX);
  layer.scale = node.real("scale");
  layer.softcap = node.real("softcap");
  layer.format = Format(node.choice("format", {"fp32", "fp16", "int8", "fp8"}));
  layer.rotary = Rotary(node.choice("rotary", {"none", "halves", "pairs"}));
  layer.rotary_size = layer.rotary == Rotary::kNone ? 0 : size("rotary_size", 2, layer.head_size);
  if (layer.heads % layer.kv_heads != 0) ort::refuse_node("heads must be a multiple of kv_heads");
  if (layer.rotary_size % 2 != 0) ort::refuse_node("rotary_size must be even");
  return layer;
}

bool within(int64_t value, int64_t count) { return value >= 0 && value < count; }

}  // namespace

StepReader::StepReader(const ort::Node& node)
    : name_(node.text("module")),
      layer_(read_layer(node)),
      packed_(!node.has_input(kKey) || !node.has_input(kValue)) {}

Step StepReader::read(const ort::Call& call) const {
  const ort::Tensor positions = call.input(kPositions), sequences = call.input(kSequences);
  const ort::Tensor tables = call.input(kTables);
  if (positions.shape.size() != 1 || sequences.shape != positions.shape || tables.shape.size() != 2) {
    refuse("positions of shape " + ort::to_text(positions.shape) + ", sequence ids of shape " +
               ort::to_text(sequences.shape) + " and block tables of shape " + ort::to_text(tables.shape),
           "They must be [tokens], [tokens] and [sequences, table_width]");
  }
  Step step{{}, positions.shape[0]};
  Job& job = step.job;
  static_cast<Layer&>(job) = layer_;
  job.positions = positions.as<int64_t>();
  job.sequences = sequences.as<int64_t>();
  job.tables = tables.as<int64_t>();
  job.table_width = tables.shape[1];

  const int64_t queries = job.heads * job.head_size, keys = job.kv_heads * job.head_size;
  const int64_t values = job.kv_heads * job.value_size;
  ort::Tensor query = call.input(kQuery);
  job.query = rows(query, "queries", step.tokens, packed_ ? queries + keys + values : queries);
  if (!packed_) {
    job.key = rows(call.input(kKey), "keys", step.tokens, keys);
    job.value = rows(call.input(kValue), "values", step.tokens, values);
  } else if (step.tokens > 0) {
    job.key = {job.query.data + queries, job.query.stride};
    job.value = {job.query.data + queries + keys, job.query.stride};
  }
  if (job.rotary != Rotary::kNone) {
    job.cos = rows(call.input(kCos), "cosines", step.tokens, job.rotary_size / 2);
    job.sin = rows(call.input(kSin), "sines", step.tokens, job.rotary_size / 2);
  }
  check_tables(step, tables.shape[0], open_pool(call, job));
  query.shape.back() = job.heads * job.value_size;
  job.output = call.output(0, query.shape);
  return step;
}

Rows StepReader::rows(const ort::Tensor& tensor, const char* what, int64_t tokens, int64_t width) const {
  if (tensor.shape.empty() || tensor.shape.back() != width || tensor.size() / width != tokens) {
    refuse(what + (" of shape " + ort::to_text(tensor.shape)), "They must be " + to_string(width) +
                                                                   " wide, with a row for each of " +
                                                                   to_string(tokens) + " positions");
  }
  return {tensor.as<float>(), width};
}

int64_t StepReader::open_pool(const ort::Call& call, Job& job) const {
  int64_t blocks = -1;
  const auto open = [&](Input input, ort::Type type, int64_t width, int64_t bytes) {
    const ort::Tensor given = call.input(input);
    const ort::Shape& shape = given.shape;
    if (input == kCodes && !shape.empty()) blocks = shape[0];
    const int64_t wanted[] = {blocks, job.kv_heads, job.block_size * width};
    if (given.type != type || !std::equal(shape.begin(), shape.end(), wanted, std::end(wanted))) {
      refuse(
          "a pool of shape " + ort::to_text(shape),
          "It must be " + ort::to_text({wanted, std::end(wanted)}) + ", of the type that the model declares");
    }
    void* updated = call.output_memory(1 + input - kCodes, shape, type);
    if (updated != given.data && blocks > 0) std::memcpy(updated, given.data, given.size() * bytes);
    return Pages{static_cast<uint8_t*>(updated), wanted[2] * bytes};
  };
  constexpr ort::Type kTypes[] = {ort::Type::kFloat, ort::Type::kHalf, ort::Type::kInt8, ort::Type::kUint8};
  const int64_t bytes = code_bytes(job.format);
  job.codes = open(kCodes, kTypes[static_cast<int>(job.format)], job.width(), bytes);
  if (bytes == 1) job.scales = open(kScales, ort::Type::kFloat, 2, sizeof(float));
  if (job.format == Format::kFp16 && blocks > 0) {
    job.scales = {job.codes.data + (job.head_size + job.value_size) * job.block_size * bytes,
                  job.codes.stride};
  }
  return blocks;
}

void StepReader::check_tables(const Step& step, int64_t sequences, int64_t blocks) const {
  const Job& job = step.job;
  for (int64_t token = 0, checked = 0; token < step.tokens; ++token) {
    const int64_t sequence = job.sequences[token], position = job.positions[token];
    const auto at = [&](const char* what, int64_t value) {
      return what + to_string(value) + " at token " + to_string(token);
    };
    if (!within(sequence, sequences)) {
      refuse(at("the sequence id ", sequence), "The block tables have " + to_string(sequences) + " rows");
    }
    if (!within(position, job.table_width * job.block_size)) {
      refuse(at("the position ", position),
             "A block table reaches " + to_string(job.table_width * job.block_size) + " positions, from 0");
    }
    if (token == 0 || sequence > job.sequences[token - 1]) {
      checked = job.first_seen(position) / job.block_size;
    } else if (sequence < job.sequences[token - 1]) {
      refuse(at("the sequence id ", sequence), "Sequence ids must never decrease");
    } else if (position != job.positions[token - 1] + 1) {
      refuse(at("the position ", position), "A sequence's positions must count up by one");
    }
    for (const int64_t* table = job.table(token); checked * job.block_size <= position; ++checked) {
      if (within(table[checked], blocks)) continue;
      refuse("the block " + to_string(table[checked]) + " at " + ort::to_text({sequence, checked}) +
                 " of the block tables",
             "The pool has " + to_string(blocks) + " blocks, from 0");
    }
  }
}

void StepReader::refuse(const std::string& got, const std::string& rule) const {
  ort::refuse_input("attention " + (name_.empty() ? "" : "'" + name_ + "' ") + "got " + got + ". " + rule);
}

}  // namespace tensorsmith::attention
