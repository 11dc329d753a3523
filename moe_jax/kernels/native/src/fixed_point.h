// Integer dot products of packed weights with a few rows of 16-bit activations, on x86.
//
// Turning each weight into a float would take longer than reading it from memory. So the activations that meet one
// word of weights become 16-bit integers that share a power of two. An activation is then off by at most 2^-15 of the
// largest of them, which bfloat16 itself holds only to 2^-8.
#pragma once

#include "formats.h"

#if defined(__AVX2__)
namespace moe_jax {
namespace {

using Shorts = std::int16_t __attribute__((vector_size(4 * kLanes)));

// Adds to each lane of `sum` the two products of that lane's 16-bit halves.
INLINE Ints multiply_add_halves(Shorts a, Shorts b, Ints sum) {
#if defined(__AVX512VNNI__)
  return Ints(_mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b)));
#elif defined(__AVX512F__)
  return sum + Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#else
  return sum + Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#endif
}

// In a word of `n` weights, `Integers<F>::part(codes, p)` has weights `p` and `p + n / 2` in its halves, in units of
// `kUnit`.
template <class F>
struct Integers;

template <>
struct Integers<Int4> {
  static constexpr float kUnit = 1;
  static INLINE Shorts part(Codes codes, int p) { return Shorts((codes.words ^ 0x88888888u) << (12 - 4 * p)) >> 12; }
};

template <int kHighBits>
struct Integers<SplitInt<kHighBits>> {
  static constexpr float kUnit = 1;
  static INLINE Shorts part(Codes codes, int p) {
    Words of_each_half = codes.high | codes.high >> 4 * kHighBits << 16;
    Words high = of_each_half << 4 >> kHighBits * p & ((1 << kHighBits) - 1) * 0x00100010u;
    return Shorts((codes.words >> 4 * p & 0x000F000Fu) | high) - std::int16_t{8 << kHighBits};
  }
};

template <>
struct Integers<Int8> {
  static constexpr float kUnit = 1;
  static INLINE Shorts part(Codes codes, int p) { return Shorts((codes.words ^ 0x80808080u) << (8 - 8 * p)) >> 8; }
};

// Each half's 4-bit code picks its upper byte from `table`, and its lower byte is the table's first.
INLINE Shorts look_up_codes(__m128i table, Words words, int p) {
  return Shorts(look_up_bytes(table, (p < 3 ? words << (8 - 4 * p) : words >> 4) & 0x0F000F00u));
}

template <>
struct Integers<Fp4> {
  static constexpr float kUnit = 1.f / 512;  // Twice the value, in the upper byte.
  static INLINE Shorts part(Codes codes, int p) {
    return look_up_codes(_mm_setr_epi8(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12), codes.words, p);
  }
};

template <>
struct Integers<Iq4> {
  static constexpr float kUnit = 1;
  static INLINE Shorts part(Codes codes, int p) {
    return look_up_codes(_mm_setr_epi8(MOE_JAX_IQ4_LEVELS), codes.words, p) >> 8;
  }
};

// A step's activations are vectors of integers, two in each lane, and then one vector of their units.
template <class F>
struct FixedPoint : Format<F::kPerWord, true, F::kHighBits> {
  static constexpr bool kFixedPoint = true;
  static constexpr int kPairs = F::kPerWord / 2;

  static INLINE void convert(const Floats* parts, Floats* out) {
    constexpr std::uint32_t kExponent = 0x7F800000u, kOne = 1u << 23;
    Words largest = Words{} + 32 * kOne;  // With this floor, no unit is subnormal.
    UNROLL for (int p = 0; p < F::kPerWord; p++) {
      Words exponent = Words(parts[p]) & kExponent;
      largest = exponent > largest ? exponent : largest;
    }
    Floats per_unit = Floats((2 * 127 + 14) * kOne - largest);
    auto rounded = [&](int p) { return Words(parts[p] * per_unit + kRounder); };
    UNROLL for (int p = 0; p < kPairs; p++) out[p] = Floats((rounded(p) & 0xFFFF) | rounded(p + kPairs) << 16);
    Floats nan_unless_finite = Floats(largest) * 0;
    out[kPairs] = Floats(largest - 14 * kOne) * Integers<F>::kUnit + nan_unless_finite;
  }

  // Each word's sum of products with one row's activations, before its scale.
  static INLINE Floats dot(Codes codes, const float* inputs) {
    Ints sum = {};
    UNROLL for (int p = 0; p < kPairs; p++) {
      sum = multiply_add_halves(Integers<F>::part(codes, p), load<Shorts>(inputs + p * kLanes), sum);
    }
    return __builtin_convertvector(sum, Floats) * load<Floats>(inputs + kPairs * kLanes);
  }
};

}  // namespace
}  // namespace moe_jax
#endif
