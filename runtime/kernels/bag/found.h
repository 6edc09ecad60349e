// Rows that a store has found for a run of a lookup's ids, and how far the pooling of its bags has come.
#pragma once

#include "bag/job.h"

namespace tensorsmith::bag {

// An interleaved block holds the first strip of each of its rows, then the second of each, and so on.
constexpr int64_t kStripBytes = kCacheLine, kStripRows = 8;

// An id's kind is its row's `Format`, plus `kInterleaved` if it is so, or else one of the other two.
constexpr uint8_t kInterleaved = 6, kPadding = 12, kElsewhere = 13;

struct Found {
  // A cache line past the end of each row may be read. An id of the other two kinds has none.
  const uint8_t* const* rows;
  const uint8_t* kinds;
  int64_t count;
  int64_t last_bag;  // The first that is not this task's.
};

// A bag may be longer than one run. Its whole vectors add up in the output, and the rest waits here.
struct Progress {
  int64_t bag, position;
  int64_t count = 0;
  float biases = 0;
  float tail[16] = {};
};

}  // namespace tensorsmith::bag
