// Fetches rows that are not pinned, of any tables, together: from their caches, and else from their files.
#pragma once

#include "tables/store.h"

namespace tensorsmith::tables {

// A row that is not pinned.
struct Miss {
  Store* store;
  int64_t position;
  int64_t offset;  // Of the row's block in the file.
  uint8_t* to;
};

// Fills the `to` of those that a cache holds, and moves the others to the front. Gives where those end.
Miss* take_cached(Miss* first, Miss* last);

// Fills each miss's `to` with a row that has passed its checksum, and offers it to its cache, or else throws.
// A row that is wanted twice is read once, and so is a page. `buffer` has room for a page or a block.
void fetch(Miss* first, Miss* last, uint8_t* buffer);

}  // namespace tensorsmith::tables
