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
  std::atomic<uint64_t> entries[kWays] = {0, 1, 2, 3, 4, 5, 6};
  Sketch sketch;

  uint64_t entry(int way) const { return entries[way].load(std::memory_order_relaxed); }
  uint64_t slot(int way) const { return entry(way) % (1 << kSlotBits); }

  // `kWays` if it is not there.
  int find(uint64_t position) const {
    int found = kWays;
    for (int way = 0; way < kWays; ++way) found = entry(way) >> kSlotBits == position + 1 ? way : found;
    return found;
  }

  // The least recently used row's position plus one, or 0 while there is room.
  uint64_t victim() const { return entry(kWays - 1) >> kSlotBits; }
  bool admits(uint64_t hash) const {
    return !victim() || sketch.estimate(hash) > sketch.estimate(mix(victim() - 1));
  }

  // Gives the entry's slot.
  int64_t move_to_front(int way, uint64_t position) {
    const uint64_t kept = slot(way);
    for (int later = kWays - 1; later > 0; --later)
      entries[later].store(entry(later - (later <= way)), std::memory_order_relaxed);
    entries[0].store((position + 1) << kSlotBits | kept, std::memory_order_relaxed);
    return kept;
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

void Cache::prefetch_slot(uint64_t position, int64_t bytes) const {
  if (shards_ == 0) return;
  const uint8_t* start = shard_at(mix(position));
  const Shard& shard = *reinterpret_cast<const Shard*>(start);
  if (const int way = shard.find(position); way < kWays)
    prefetch_row(start + sizeof(Shard) + shard.slot(way) * slot_bytes_, bytes);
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
  if (way == kWays) {
    // The row will be offered once it is read.
    if (shard.admits(hash)) prefetch_row(start + sizeof(Shard) + shard.slot(kWays - 1) * slot_bytes_, bytes);
    return false;
  }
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
  if (!shard.admits(hash)) return Outcome::kRejected;
  const bool full = shard.victim();
  std::memcpy(start + sizeof(Shard) + shard.move_to_front(kWays - 1, position) * slot_bytes_, row, bytes);
  return full ? Outcome::kEvicted : Outcome::kKept;
}

}  // namespace tensorsmith::tables
