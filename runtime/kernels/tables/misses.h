// Fetches rows that are in no memory, of any tables, together.
#pragma once

#include "tables/store.h"

namespace tensorsmith::tables {

struct Miss {
  Store* store;
  int64_t position;
  int64_t offset;  // Of the row's block in the file.
  uint8_t* to;
};

// Fills each miss's `to` with a row that has passed its checksum, and offers it to its cache, or else throws.
// A row that is wanted twice is read once, and so is a page. `buffer` has room for a page or a block.
void fetch(Miss* first, Miss* last, uint8_t* buffer);

}  // namespace tensorsmith::tables
