// Vectors as wide as the instruction set's registers, in the notation that GCC and Clang share.
#pragma once

#include <cstring>
#include <utility>

#include "kernels.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// The loops over registers have to be unrolled and inlined, or the arrays that they index would live in memory.
#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))  // For a lambda.
#define UNROLL _Pragma("GCC unroll 16")

namespace moe_jax {
namespace {  // Every instruction set has its own copy of everything here.

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

// A cast from one of these to another keeps the bits.
using Floats = float __attribute__((vector_size(4 * kLanes), may_alias));
using Words = std::uint32_t __attribute__((vector_size(4 * kLanes), may_alias));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes), may_alias));
using Halves = std::uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = std::uint8_t __attribute__((vector_size(kLanes)));

constexpr Size min(Size a, Size b) { return a < b ? a : b; }
constexpr Size max(Size a, Size b) { return a > b ? a : b; }
INLINE Floats splat(float value) { return value - Floats{}; }
// These two return `a` if it is NaN.
INLINE Floats min(Floats a, Floats b) { return b < a ? b : a; }
INLINE Floats max(Floats a, Floats b) { return b > a ? b : a; }

// Reads no more than `bytes`, and leaves the remaining lanes zero.
template <class Vector>
INLINE Vector load(const void* from, Size bytes = sizeof(Vector)) {
  if (__builtin_expect(bytes >= Size{sizeof(Vector)}, true)) {
    Vector whole;
    std::memcpy(&whole, from, sizeof whole);
    return whole;
  }
  Vector part = {};
  std::memcpy(&part, from, bytes);
  return part;
}

template <class Vector>
INLINE void store(void* to, Vector vector, Size bytes) {
  if (bytes >= Size{sizeof vector}) std::memcpy(to, &vector, sizeof vector);
  else std::memcpy(to, &vector, bytes);
}

// Each lane, as 32 bits. GCC would convert half of a vector at a time.
#if defined(__AVX512F__)
INLINE Words extend(Halves x) { return Words(_mm512_maskz_cvtepu16_epi32(0xFFFF, __m256i(x))); }
INLINE Words extend(Bytes x) { return Words(_mm512_maskz_cvtepu8_epi32(0xFFFF, __m128i(x))); }
#elif defined(__AVX2__)
INLINE Words extend(Halves x) { return Words(_mm256_cvtepu16_epi32(__m128i(x))); }
INLINE Words extend(Bytes x) { return Words(_mm256_cvtepu8_epi32(__m128i{(long long)x, 0})); }
#else
INLINE Words extend(Halves x) { return __builtin_convertvector(x, Words); }
INLINE Words extend(Bytes x) { return __builtin_convertvector(x, Words); }
#endif

// Lane `i` of the result is `table[index[i] % kLanes]`.
INLINE Floats permute(Floats table, Words index) {
#if defined(__clang__)
  Floats result;
  UNROLL for (int i = 0; i < kLanes; i++) result[i] = table[index[i] % kLanes];
  return result;
#else
  return __builtin_shuffle(table, index);
#endif
}

// Each byte of `index`, which is below 16, picks a byte of `table`.
using Table = std::uint8_t __attribute__((vector_size(16)));
#if defined(__AVX512F__)
INLINE Words look_up_bytes(Table table, Words index) {
  return Words(_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xFFFF, __m128i(table)), __m512i(index)));
}
#elif defined(__AVX2__)
INLINE Words look_up_bytes(Table table, Words index) {
  return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(__m128i(table)), __m256i(index)));
}
#elif defined(__aarch64__)
INLINE Words look_up_bytes(Table table, Words index) { return Words(vqtbl1q_u8(table, uint8x16_t(index))); }
#endif

// `vector`, computed here. A compiler would otherwise regroup a long sum of integers, and run out of registers.
INLINE Words in_order(Words vector) {
#if defined(__aarch64__)
  asm volatile("" : "+w"(vector));
#elif defined(__x86_64__)
  asm volatile("" : "+v"(vector));
#endif
  return vector;
}

// Lanes of `a` are numbered first, then those of `b`.
template <int... kLane>
INLINE Floats shuffle(Floats a, Floats b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, kLane...);
#else
  return __builtin_shuffle(a, b, Ints{kLane...});
#endif
}

// With both vectors cut into runs of `kRun` lanes, swaps the odd runs of `a` with the even runs of `b`.
template <int kRun, int... kLane>
INLINE void swap_runs(Floats& a, Floats& b, std::integer_sequence<int, kLane...>) {
  Floats evens = shuffle<(kLane & kRun ? kLane - kRun + kLanes : kLane)...>(a, b);
  b = shuffle<(kLane & kRun ? kLane + kLanes : kLane + kRun)...>(a, b);
  a = evens;
}

constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>();

template <int... kLane>
INLINE Ints lane_numbers(std::integer_sequence<int, kLane...>) { return Ints{kLane...}; }

// In place, for `kLanes` vectors.
template <int kRun = kLanes / 2>
INLINE void transpose(Floats* rows) {
  UNROLL for (int i = 0; i < kLanes; i++) {
    if (!(i & kRun)) swap_runs<kRun>(rows[i], rows[i + kRun], kEachLane);
  }
  if constexpr (kRun > 1) transpose<kRun / 2>(rows);
}

template <int kFirst, int... kLane>
INLINE Floats every_other(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
  return shuffle<(kFirst + 2 * kLane)...>(a, b);
}

// Deals out the lanes of `kCount` vectors like cards: vector `i` gets numbers `i`, `i + kCount`, and so on.
template <int kCount>
INLINE void deal(Floats* vectors) {
  UNROLL for (int round = 1; round < kCount; round *= 2) {
    Floats dealt[kCount];
    UNROLL for (int i = 0; i < kCount / 2; i++) {
      dealt[i] = every_other<0>(vectors[2 * i], vectors[2 * i + 1], kEachLane);
      dealt[i + kCount / 2] = every_other<1>(vectors[2 * i], vectors[2 * i + 1], kEachLane);
    }
    UNROLL for (int i = 0; i < kCount; i++) vectors[i] = dealt[i];
  }
}

// Lane `i` of the result is the sum of the lanes of `rows[i]`, for `kLanes` vectors.
template <int kRun = kLanes / 2>
INLINE Floats sum_each(const Floats* rows) {
  Floats sums[kRun];
  UNROLL for (int i = 0; i < kRun; i++) {
    Floats a = rows[i], b = rows[i + kRun];
    swap_runs<kRun>(a, b, kEachLane);
    sums[i] = a + b;
  }
  if constexpr (kRun > 1) return sum_each<kRun / 2>(sums);
  return sums[0];
}

constexpr float kRounder = 0x1.8p23f;  // Adding this leaves the nearest integer in the low bits.

// e^x = 2^n * e^r, where |r| <= ln(2) / 2 and Taylor's series gives e^r to float32's precision.
INLINE Floats exp(Floats x) {
  constexpr float kLowest = -87, kHighest = 88;
  Floats bounded = min(max(x, splat(kLowest)), splat(kHighest));
  Floats rounded = bounded * 1.44269504f + kRounder, n = rounded - kRounder;
  Floats r = bounded - n * 0.693359375f + n * 2.12194440e-4f;  // ln(2) in two parts, of which the first is exact.
  Floats series = splat(1.f / 5040);
  constexpr float kTerms[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f};
  UNROLL for (float term : kTerms) series = series * r + term;
  return x < kLowest ? Floats{} : series * Floats((Words(rounded) + 127) << 23);
}

}  // namespace
}  // namespace moe_jax
