// Prints what `argv[1]` threads of this machine can do at best: bytes read, and multiply-adds, in a second.
#include <immintrin.h>
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#ifdef __AVX512BW__
#define WIDE(name) _mm512_##name
using Ints = __m512i;
using Floats = __m512;
#else
#define WIDE(name) _mm256_##name
using Ints = __m256i;
using Floats = __m256;
#endif

// Enough independent sums to hide an instruction's latency.
constexpr int kChains = 12, kTurns = 2'000'000, kRounds = 9;
constexpr size_t kHugePage = 2 << 20, kLine = 64, kAhead = 4096;

template <class Work>
double best_rate(int threads, double amount_each, Work work) {
  double best = 0;
  for (int round = 0; round < kRounds; ++round) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> team;
    for (int thread = 0; thread < threads; ++thread) team.emplace_back(work, thread);
    for (auto& thread : team) thread.join();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    best = std::max(best, threads * amount_each / taken.count());
  }
  return best;
}

template <class Vector, class Step>
void repeat(Step step) {
  Vector sums[kChains] = {}, operand = {};
  for (int turn = 0; turn < kTurns; ++turn) {
#pragma GCC unroll 16
    for (int chain = 0; chain < kChains; ++chain) {
      asm volatile("" : "+v"(operand));
      sums[chain] = step(sums[chain], operand);
    }
  }
#pragma GCC unroll 16
  for (int chain = 0; chain < kChains; ++chain) asm volatile("" : : "v"(sums[chain]));
}

Ints add_byte_products(Ints sums, Ints bytes) {
#ifdef __AVX512VNNI__
  asm("vpdpbusd %1, %1, %0" : "+v"(sums) : "v"(bytes));
  return sums;
#else
  return WIDE(add_epi16)(sums, WIDE(maddubs_epi16)(bytes, bytes));
#endif
}

double read_rate(int threads, size_t bytes) {
  auto* memory = static_cast<uint8_t*>(std::aligned_alloc(kHugePage, bytes + kHugePage));
  madvise(memory, bytes, MADV_HUGEPAGE);
  std::memset(memory, 1, bytes);
  const size_t share = bytes / threads, passes = (size_t{1} << 30) / bytes;
  const double rate = best_rate(threads, share * passes, [&](int thread) {
    uint64_t sum = 0;
    for (size_t pass = 0; pass < passes; ++pass) {
      for (const uint8_t *at = memory + thread * share, *end = at + share; at < end; at += kLine) {
        __builtin_prefetch(at + kAhead);
        sum += *at;
      }
      asm volatile("" : "+r"(sum) : : "memory");
    }
  });
  std::free(memory);
  return rate;
}

int main(int, char** argv) {
  const int threads = std::atoi(argv[1]);
  const double steps = 1.0 * kChains * kTurns;
  const double bytes = best_rate(threads, steps * sizeof(Ints), [](int) {
    repeat<Ints>([](Ints sums, Ints x) { return add_byte_products(sums, x); });
  });
  const double floats = best_rate(threads, steps * sizeof(Floats) / sizeof(float), [](int) {
    repeat<Floats>([](Floats sums, Floats x) { return WIDE(fmadd_ps)(x, x, sums); });
  });
  std::printf("%g %g %g %g\n", read_rate(threads, 96 << 20), read_rate(threads, 1 << 30), bytes, floats);
}
