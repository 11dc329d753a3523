// Turning stored numbers into float32, in registers.
//
// Weights are read as a vector of 32-bit words, each of which holds `kParts` of them. `part(words, p)` gives weight `p`
// of every word. No weight changes lane, so they come out in another order than they are stored in. A dot product
// allows any order, and `arrange` in operands.h puts the activations in the same one.
#pragma once

#include "simd.h"

namespace moe_jax {
namespace {

// The value of a small float whose exponent and mantissa meet where a float32's do. No step makes a float32 subnormal,
// which XLA's threads would flush to zero.
template <int kExponentBits>
INLINE Floats small_magnitude(Words fields) {
  constexpr std::uint32_t kBias = (1 << (kExponentBits - 1)) - 1;
  constexpr float kLeastNormal = 2.f / (1 << kBias);
  Floats as_normal = Floats(fields + ((127 - kBias) << 23));
  Floats as_subnormal = as_normal * 2 - kLeastNormal;  // It is the smaller of the two just when the code is subnormal.
  return min(as_normal, as_subnormal);
}

// The value of a small float, with its sign, in the top bits of each word.
template <int kExponentBits, int kMantissaBits>
INLINE Floats small_float(Words top) {
  constexpr std::uint32_t kFields = ((1u << (kExponentBits + kMantissaBits)) - 1) << (23 - kMantissaBits);
  return Floats(Words(small_magnitude<kExponentBits>(top >> (8 - kExponentBits) & kFields)) | (top & 0x80000000u));
}

// A vector of words and, for codes of 5 or 6 bits, the high bits of each word's 8 codes.
struct Codes {
  Words words, high;
};

template <int kWeightsInWord, bool kHasScales = false, int kBitsApart = 0>
struct Format {
  static constexpr int kPerWord = kWeightsInWord, kParts = kWeightsInWord, kHighBits = kBitsApart;
  static constexpr bool kScaled = kHasScales;
  static constexpr bool kPaired = false;  // See `PairedBfloat16`.
};

struct Float32 : Format<1> {
  static INLINE Floats part(Words words, int) { return Floats(words); }
};

struct Bfloat16 : Format<2> {
  static INLINE Floats part(Words words, int p) { return Floats(p ? words & 0xFFFF0000u : words << 16); }
};

struct Float16 : Format<2> {
  static INLINE Floats part(Words words, int p) {
    Words top = p ? words & 0xFFFF0000u : words << 16;
    Floats infinite_or_nan = Floats((top & 0x80000000u) | (top >> 3 & 0x007FE000u) | 0x7F800000u);
    return (top & 0x7C000000u) == 0x7C000000u ? infinite_or_nan : small_float<5, 10>(top);
  }
};

struct Fp8 : Format<4, true> {
  static INLINE Floats part(Words words, int p) { return small_float<4, 3>(words << (24 - 8 * p)); }
};

// The KV cache's FP8. It has no scales, and unlike a weight it may be NaN.
struct BareFp8 : Format<4> {
  static INLINE Floats part(Words words, int p) {
    Words top = words << (24 - 8 * p);
    return (top & 0x7F000000u) == 0x7F000000u ? splat(__builtin_nanf("")) : small_float<4, 3>(top);
  }
};

// With 16 lanes, one register holds the values of all 4-bit codes.
struct Int4 : Format<8, true> {
  static INLINE Floats part(Words words, int p) {
#if defined(__AVX512F__)
    return permute(Floats{-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7}, words >> 4 * p);
#else
    Words twos_complement = words ^ 0x88888888u;
    return __builtin_convertvector(Ints(twos_complement << (28 - 4 * p)) >> 28, Floats);
#endif
  }
};

// Integer codes come out less their middle one, such as 16. offsets.h adds what their offsets make of the rest.
template <int kHighBits>
struct SplitInt : Format<8, true, kHighBits> {
  static INLINE Floats part(Codes codes, int p) {
    Words high = codes.high << 4 >> kHighBits * p & ((1 << kHighBits) - 1) << 4;
    return __builtin_convertvector(Ints((codes.words >> 4 * p & 15) | high) - (8 << kHighBits), Floats);
  }
};

struct Int8 : Format<4, true> {
  static INLINE Floats part(Words words, int p) {
    return __builtin_convertvector(Ints((words ^ 0x80808080u) << (24 - 8 * p)) >> 24, Floats);
  }
};

#define MOE_JAX_IQ4_LEVELS -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113

struct Iq4 : Format<8, true> {
  static INLINE Floats part(Words words, int p) {
#if defined(__AVX512F__)
    return permute(Floats{MOE_JAX_IQ4_LEVELS}, words >> 4 * p);
#elif defined(__AVX2__)
    Words in_top_byte = look_up_bytes(Table(_mm_setr_epi8(MOE_JAX_IQ4_LEVELS)), words << (28 - 4 * p) >> 4);
    return __builtin_convertvector(Ints(in_top_byte) >> 24, Floats);
#else
    static constexpr float kLevels[] = {MOE_JAX_IQ4_LEVELS};
    Floats values = {};
    UNROLL for (int i = 0; i < kLanes; i++) values[i] = kLevels[words[i] >> 4 * p & 15];
    return values;
#endif
  }
};

struct Fp4 : Format<8, true> {
  static INLINE Floats part(Words words, int p) {
#if defined(__AVX512F__)
    return permute(Floats{0, .5, 1, 1.5, 2, 3, 4, 6, -0., -.5, -1, -1.5, -2, -3, -4, -6}, words >> 4 * p);
#else
    return small_float<2, 1>(words << (28 - 4 * p));
#endif
  }
};

// Two values in each lane, rounded to bfloat16.
INLINE Floats pair(Floats low, Floats high) {
  return Floats((Words(low) + 0x8000) >> 16 | ((Words(high) + 0x8000) & 0xFFFF0000u));
}

// With bfloat16 activations, some CPUs multiply two pairs of them in each lane. A word is then one part.
struct PairedBfloat16 : Bfloat16 {
  static constexpr int kParts = 1;
  static constexpr bool kPaired = true;

  static INLINE Floats part(Words words, int) { return Floats(words); }
};

template <class F>
INLINE Floats part(Codes codes, int p) {
  if constexpr (F::kHighBits) return F::part(codes, p);
  else return F::part(codes.words, p);
}

template <bool kPaired>
INLINE Floats multiply_add(Floats weights, Floats x, Floats sum) {
#if defined(__AVX512BF16__)
  if (kPaired) return _mm512_dpbf16_ps(sum, __m512bh(weights), __m512bh(x));
#endif
  return weights * x + sum;
}

// Calls `use` with the format for weights of a float type.
template <class Use>
void with_float_format(Type weights, [[maybe_unused]] Type activations, Use use) {
#if defined(__AVX512BF16__)
  if (weights == Type::bf16 && activations == Type::bf16) return use(PairedBfloat16{});
#endif
  if (weights == Type::bf16) return use(Bfloat16{});
  return weights == Type::f16 ? use(Float16{}) : use(Float32{});
}

// The next `count` activations, cached values, scales or biases in their stored order, or as many as a vector holds.
INLINE Floats widen(Type type, const char* from, Size count) {
  if (type == Type::f32) return load<Floats>(from, 4 * count);
  if (type == Type::u8) return __builtin_convertvector(Ints(extend(load<Bytes>(from, count))), Floats);
  if (type == Type::e8m0) return Floats(extend(load<Bytes>(from, count)) << 23);
  if (type == Type::ue4m3) return small_magnitude<4>(extend(load<Bytes>(from, count)) << 20);
  if (type == Type::fp8) return BareFp8::part(extend(load<Bytes>(from, count)), 0);
#if defined(__AVX512F__)
  if (type == Type::f16) return _mm512_maskz_cvtph_ps(0xFFFF, __m256i(load<Halves>(from, 2 * count)));
#elif defined(__AVX2__)
  if (type == Type::f16) return _mm256_cvtph_ps(__m128i(load<Halves>(from, 2 * count)));
#elif defined(__aarch64__)
  if (type == Type::f16) return Floats(vcvt_f32_f16(float16x4_t(load<Halves>(from, 2 * count))));
#endif
  Words words = extend(load<Halves>(from, 2 * count));
  return type == Type::bf16 ? Bfloat16::part(words, 0) : Float16::part(words, 0);
}

// Calls `use(i, values)` for each vector of the `total` numbers from the start of a row. Lanes past them are zeros.
template <class Use>
INLINE void for_each_widened(const Rows& array, Size row, Size total, Use use) {
  const char* from = array.at(row);
  auto loop = [&](Type type) __attribute__((always_inline)) {
    Size vector_bytes = kLanes * bits_of(type) / 8, whole = total / kLanes;
    for (Size i = 0; i < whole; i++) use(i, widen(type, from + i * vector_bytes, kLanes));
    if (total % kLanes) use(whole, widen(type, from + whole * vector_bytes, total % kLanes));
  };
  // The usual types get loops of their own.
  array.type == Type::f16 ? loop(Type::f16) : array.type == Type::bf16 ? loop(Type::bf16) : loop(array.type);
}

// Stores `count` values as float32, or as bfloat16 rounded to the nearest even.
INLINE void narrow(Type type, char* to, Floats values, Size count) {
  if (type == Type::f32) return store(to, values, 4 * count);
  Words bits = Words(values), rounded = values == values ? bits + 0x7FFF + (bits >> 16 & 1) : bits | 0x00400000u;
  store(to, __builtin_convertvector(rounded >> 16, Halves), 2 * count);
}

}  // namespace
}  // namespace moe_jax
