// Memory for packed weights. A decode step reads each once, and on small pages waits for address translation.
#pragma once

#include <cstdint>
#include <memory>

namespace tensorsmith {

// Zeros that start on a cache line. All but small ones are cut from shared regions of transparent huge pages.
std::shared_ptr<uint8_t> allocate_weights(int64_t bytes);

}  // namespace tensorsmith
