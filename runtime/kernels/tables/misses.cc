// Takes what the page cache has and starts the disk on all the rest, and only then waits for any of it.
#include "tables/misses.h"

#include <algorithm>
#include <chrono>
#include <functional>

namespace tensorsmith::tables {
namespace {

using Clock = std::chrono::steady_clock;

// A read that takes longer than this went to the disk.
constexpr std::chrono::microseconds kFromMemory{25};
constexpr int64_t kRowsAhead = 8;

// Adds to a table's counters when the misses pass on to the next table.
class Tally {
 public:
  Tally() = default;
  Tally(const Tally&) = delete;
  ~Tally() { turn_to(nullptr); }

  void turn_to(Store* store) {
    if (store == store_) return;
    for (int counter = 0; store_ && counter < kCounters; ++counter)
      store_->count(Counter(counter), counts_[counter]);
    std::fill_n(counts_, kCounters, 0);
    store_ = store;
  }
  int64_t& operator[](Counter counter) { return counts_[counter]; }

 private:
  Store* store_ = nullptr;
  int64_t counts_[kCounters] = {};
};

// The misses that one read serves: those in one block, and those in later blocks of the same page.
class Read {
 public:
  Read(Miss* first, Miss* limit)
      : first_(first), last_(first), store_(*first->store), offset_(first->offset) {
    const int64_t page_end = round_up(offset_ + 1, kPage);
    for (; last_ < limit && last_->store == &store_; ++last_) {
      const int64_t end = last_->offset + store_.section_of(last_->position).block_bytes;
      if (last_->offset > offset_ && end > page_end) break;
      size_ = end - offset_;
    }
  }

  Miss* end() const { return last_; }
  bool can_try() const { return store_.file().can_try(); }
  void announce() const { store_.file().announce(size_, offset_); }

  bool try_now(uint8_t* buffer, Tally& tally) const {
    if (!store_.file().try_read(buffer, size_, offset_)) return false;
    deliver(buffer, tally);
    return true;
  }

  void wait(uint8_t* buffer, Tally& tally) const {
    store_.file().read(buffer, size_, offset_);
    deliver(buffer, tally);
  }

 private:
  void deliver(const uint8_t* buffer, Tally& tally) const {
    tally.turn_to(&store_);
    ++tally[kReads];
    tally[kBytesRead] += size_;
    for (const Miss* miss = first_; miss < last_; ++miss) {
      const Section& section = store_.section_of(miss->position);
      const int64_t index = miss->position - section.first, number = index / section.block_rows;
      const uint8_t* block = buffer + (miss->offset - offset_);
      const bool checked = miss > first_ && miss[-1].offset == miss->offset;
      if (!checked && !is_intact(block, section.block_bytes, miss->offset, store_.key_of(section, number))) {
        store_.file().refuse("was altered: the rows at byte " + std::to_string(miss->offset) +
                             " do not match their checksum");
      }
      std::memcpy(miss->to, block + index % section.block_rows * section.row_bytes, section.row_bytes);
      if (miss > first_ && miss[-1].position == miss->position) continue;
      const Cache::Outcome outcome = store_.cache().offer(miss->position, miss->to, section.row_bytes);
      tally[kEvictions] += outcome == Cache::Outcome::kEvicted;
      tally[kRejections] += outcome == Cache::Outcome::kRejected;
    }
  }

  Miss *first_, *last_;
  Store& store_;
  int64_t offset_, size_ = 0;
};

int64_t bytes_of(const Miss& miss) { return miss.store->section_of(miss.position).row_bytes; }

}  // namespace

Miss* take_cached(Miss* first, Miss* last) {
  Tally tally;
  Miss* kept = first;
  for (Miss *next = first, *ahead = first; next < last; ++next) {
    for (; ahead < last && ahead - next < kRowsAhead; ++ahead)
      ahead->store->cache().prefetch_slot(ahead->position, bytes_of(*ahead));
    tally.turn_to(next->store);
    const bool cached = next->store->cache().take(next->position, next->to, bytes_of(*next));
    ++tally[cached ? kCacheHits : kMisses];
    if (!cached) *kept++ = *next;
  }
  return kept;
}

void fetch(Miss* first, Miss* last, uint8_t* buffer) {
  // A table's positions are in the order of its file.
  std::sort(first, last, [](const Miss& a, const Miss& b) {
    return a.store == b.store ? a.position < b.position : std::less<>()(a.store, b.store);
  });
  Tally tally;
  Miss* waiting = first;
  bool slow = false;
  for (Miss* next = first; next < last;) {
    const Read read(next, last);
    bool done = false;
    if (read.can_try()) {
      done = read.try_now(buffer, tally);
    } else if (!slow) {
      // Where there is no way to ask, the first slow read shows that the page cache is not enough.
      const Clock::time_point start = Clock::now();
      read.wait(buffer, tally);
      slow = Clock::now() - start > kFromMemory;
      done = true;
    }
    if (!done) read.announce();
    for (; next < read.end(); ++next) {
      if (!done) *waiting++ = *next;
    }
  }
  for (Miss* next = first; next < waiting;) {
    const Read read(next, waiting);
    read.wait(buffer, tally);
    next = read.end();
  }
}

}  // namespace tensorsmith::tables
