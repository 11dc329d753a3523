// Prints what this CPU can do at best on some threads: bytes read per second, and floating-point operations per second.
// Compile it with -march=native. The arithmetic is in bfloat16 where the CPU has instructions for that.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#if defined(__AVX512F__)
#include <immintrin.h>
constexpr int kLanes = 16;
#else
constexpr int kLanes = 8;
#endif
using Floats = float __attribute__((vector_size(4 * kLanes)));

#if defined(__AVX512BF16__)
constexpr int kProducts = 2 * kLanes;
Floats multiply_add(Floats a, Floats sum) { return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(a)); }
#else
constexpr int kProducts = kLanes;
Floats multiply_add(Floats a, Floats sum) { return sum * a + a; }
#endif

volatile float sink;

template <class Work>
double best_seconds(int threads, Work work) {
  double best = 1e9;
  for (int repeat = 0; repeat < 7; repeat++) {
    auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> running;
    for (int i = 0; i < threads; i++) running.emplace_back(work, i);
    for (auto& thread : running) thread.join();
    best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

int main(int, char** arguments) {
  constexpr long kBytes = 1L << 31, kStreams = 4, kChains = 12, kRounds = 20'000'000;
  int threads = std::atoi(arguments[1]);
  auto* data = static_cast<Floats*>(std::aligned_alloc(1 << 21, kBytes));
#ifdef MADV_HUGEPAGE
  madvise(data, kBytes, MADV_HUGEPAGE);
#endif
  std::memset(data, 0x3f, kBytes);

  long length = kBytes / sizeof(Floats) / threads / kStreams - 67;  // Or the streams would share cache sets.
  double reading = best_seconds(threads, [&](int thread) {
    Floats sums[kStreams] = {};
    for (long i = 0; i < length; i++) {
      for (long s = 0; s < kStreams; s++) sums[s] += data[(thread * kStreams + s) * length + i];
    }
    for (Floats sum : sums) sink = sum[0] + sum[kLanes - 1];
  });
  double multiplying = best_seconds(threads, [&](int) {
    Floats sums[kChains], factor = data[0];
    for (long c = 0; c < kChains; c++) sums[c] = data[c];
    for (long i = 0; i < kRounds; i++) {
      for (long c = 0; c < kChains; c++) sums[c] = multiply_add(factor, sums[c]);
    }
    for (Floats sum : sums) sink = sum[0] + sum[kLanes - 1];
  });
  std::printf("%g %g\n", kBytes / reading, 2.0 * kProducts * kChains * kRounds * threads / multiplying);
}
