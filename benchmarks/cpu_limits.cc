// Prints what this CPU can do at best on some threads: bytes read, floating-point operations and 8-bit integer
// operations, each per second. Compile it with -march=native. Floats are bfloat16 where AVX-512 has instructions for
// that. Matrix instructions (AMX, SME, I8MM) are not counted.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#if defined(__AVX512BW__)
#include <immintrin.h>
constexpr int kLanes = 16;
#elif defined(__AVX2__)
#include <immintrin.h>
constexpr int kLanes = 8;
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
constexpr int kLanes = 4;
#else
#error "This needs AVX2, or NEON with dot products."
#endif
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Integers = int __attribute__((vector_size(4 * kLanes)));

#if defined(__AVX512BF16__)
constexpr int kProducts = 2 * kLanes;
Floats multiply_add(Floats a, Floats sum) { return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(a)); }
#else
constexpr int kProducts = kLanes;
Floats multiply_add(Floats a, Floats sum) { return sum * a + a; }
#endif

// Adds four products of bytes to each lane. Without VNNI the sums stay in 16 bits, as they can for 4-bit weights, and
// are a factor too, or the compiler would multiply only once.
Integers multiply_add(Integers a, Integers sum) {
#if defined(__AVX512VNNI__)
  return Integers(_mm512_dpbusd_epi32(__m512i(sum), __m512i(a), __m512i(a)));
#elif defined(__AVX512BW__)
  return Integers(_mm512_add_epi16(__m512i(sum), _mm512_maddubs_epi16(__m512i(sum), __m512i(a))));
#elif defined(__AVXVNNI__)
  return Integers(_mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(a), __m256i(a)));
#elif defined(__AVX2__)
  return Integers(_mm256_add_epi16(__m256i(sum), _mm256_maddubs_epi16(__m256i(sum), __m256i(a))));
#else
  return Integers(vdotq_s32(int32x4_t(sum), int8x16_t(a), int8x16_t(a)));
#endif
}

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

// Calls of multiply_add per second, in enough independent chains to hide its latency.
template <class Vector>
double multiply_adds(int threads, const Floats* data) {
  constexpr long kChains = kLanes == 8 ? 12 : 16, kRounds = 10'000'000;
  double seconds = best_seconds(threads, [&](int) {
    Vector sums[kChains], factor = Vector(data[0]);
    for (long c = 0; c < kChains; c++) sums[c] = Vector(data[c]);
    for (long i = 0; i < kRounds; i++) {
#pragma GCC unroll 16
      for (long c = 0; c < kChains; c++) sums[c] = multiply_add(factor, sums[c]);
    }
    for (Vector sum : sums) sink = sum[0] + sum[kLanes - 1];
  });
  return kChains * kRounds * threads / seconds;
}

int main(int, char** arguments) {
  constexpr long kBytes = 1L << 31, kStreams = 4;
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
  std::printf("%g %g %g\n", kBytes / reading, 2 * kProducts * multiply_adds<Floats>(threads, data),
              2 * 4 * kLanes * multiply_adds<Integers>(threads, data));
}
