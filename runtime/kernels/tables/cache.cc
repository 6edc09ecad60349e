// A shard is a cache line of lock and index, one of sketch, and its rows in whole lines. Shards share no
// line.
#include "tables/cache.h"

#include <algorithm>
#include <atomic>

#include "tables/memory.h"

namespace tensorsmith::tables {
namespace {

constexpr int kWays = 7, kSlotBits = 3;
constexpr int kHashes = 3, kMostCount = 15;
// After this many uses of a shard its counts are halved, so that what was popular gives way to what is.
constexpr uint32_t kAgeAfter = 10 * kWays;
// A holder needs some tens of nanoseconds. One that takes longer is off its CPU, or was lost in a fork.
constexpr int kMostSpins = 2000;

// A count-min sketch of 128 counters of 4 bits.
class Sketch {
 public:
  int estimate(uint64_t hash) const {
    int least = kMostCount;
    for (int n = 0; n < kHashes; ++n) least = std::min(least, read(counter(hash, n)));
    return least;
  }

  // Only the smallest counters rise, which keeps rows from inflating each other's estimates.
  void count(uint64_t hash) {
    const int least = estimate(hash);
    for (int n = 0; n < kHashes && least < kMostCount; ++n) {
      const unsigned index = counter(hash, n);
      words_[index / 16] += uint64_t{read(index) == least} << (index % 16 * 4);
    }
  }

  void halve() {
    for (uint64_t& word : words_) word = word >> 1 & 0x7777777777777777;
  }

 private:
  static unsigned counter(uint64_t hash, int n) { return hash >> (7 * n) & 127; }
  int read(unsigned index) const { return words_[index / 16] >> (index % 16 * 4) & kMostCount; }

  uint64_t words_[8] = {};
};

struct alignas(kCacheLine) Shard {
  std::atomic<bool> locked{false};
  uint32_t uses = 0;
  // From the most recently used: a row's position plus one, or 0 while free, above the number of its slot.
  uint64_t entries[kWays] = {0, 1, 2, 3, 4, 5, 6};
  Sketch sketch;

  // `kWays` if it is not there.
  int find(uint64_t position) const {
    int way = 0;
    while (way < kWays && entries[way] >> kSlotBits != position + 1) ++way;
    return way;
  }

  // Gives the entry's slot.
  int64_t move_to_front(int way, uint64_t position) {
    const uint64_t slot = entries[way] % (1 << kSlotBits);
    for (int later = kWays - 1; later > 0; --later) entries[later] = entries[later - (later <= way)];
    entries[0] = (position + 1) << kSlotBits | slot;
    return slot;
  }
};
static_assert(sizeof(Shard) == 2 * kCacheLine, "table_file/geometry.py counts on this size");

// It gives up sooner than wait for long, since the file has every row too. So nothing can hang on a shard.
class Attempt {
 public:
  explicit Attempt(Shard& shard) : locked_(shard.locked) {
    for (int spin = 0; spin < kMostSpins && !held_; ++spin)
      held_ = !locked_.load(std::memory_order_relaxed) && !locked_.exchange(true, std::memory_order_acquire);
  }
  Attempt(const Attempt&) = delete;
  ~Attempt() {
    if (held_) locked_.store(false, std::memory_order_release);
  }
  explicit operator bool() const { return held_; }

 private:
  std::atomic<bool>& locked_;
  bool held_ = false;
};

}  // namespace

Cache::Cache(int64_t shards, int64_t slot_bytes)
    : shards_(std::min<int64_t>(shards, UINT32_MAX)),
      slot_bytes_(slot_bytes),
      stride_(sizeof(Shard) + round_up(kWays * slot_bytes, kCacheLine)) {
  memory_ = resident_zeros(shards_ * stride_);
  for (uint64_t index = 0; index < shards_; ++index) new (memory_.get() + index * stride_) Shard;
}

bool Cache::take(uint64_t position, uint8_t* to, int64_t bytes) {
  if (shards_ == 0) return false;
  const uint64_t hash = mix(position);
  uint8_t* start = shard_at(hash);
  Shard& shard = *reinterpret_cast<Shard*>(start);
  const Attempt lock(shard);
  if (!lock) return false;
  if (++shard.uses == kAgeAfter) {
    shard.uses = 0;
    shard.sketch.halve();
  }
  shard.sketch.count(hash);
  const int way = shard.find(position);
  if (way == kWays) return false;
  std::memcpy(to, start + sizeof(Shard) + shard.move_to_front(way, position) * slot_bytes_, bytes);
  return true;
}

Cache::Outcome Cache::offer(uint64_t position, const uint8_t* row, int64_t bytes) {
  if (shards_ == 0) return Outcome::kRejected;
  const uint64_t hash = mix(position);
  uint8_t* start = shard_at(hash);
  Shard& shard = *reinterpret_cast<Shard*>(start);
  const Attempt lock(shard);
  if (!lock) return Outcome::kRejected;
  if (shard.find(position) < kWays) return Outcome::kKept;
  const uint64_t victim = shard.entries[kWays - 1] >> kSlotBits;
  if (victim && shard.sketch.estimate(hash) <= shard.sketch.estimate(mix(victim - 1)))
    return Outcome::kRejected;
  std::memcpy(start + sizeof(Shard) + shard.move_to_front(kWays - 1, position) * slot_bytes_, row, bytes);
  return victim ? Outcome::kEvicted : Outcome::kKept;
}

}  // namespace tensorsmith::tables
