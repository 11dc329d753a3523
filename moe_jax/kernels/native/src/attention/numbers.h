// Attention's arithmetic on single vectors: the softmax's powers, and conversions to and from the cache's types.
#pragma once

#include "../formats.h"
#include "kernels.h"

namespace moe_jax {
namespace {
namespace attending {

constexpr Size kVectorBytes = sizeof(Floats);
constexpr float kInfinity = __builtin_inff(), kLog2E = 1.44269504f;
constexpr float kNoPeak = -1e30f;  // A finite peak keeps -inf - -inf out of a row that has seen no key.

// A rough power is off by 1e-4 of itself, which bfloat16 cannot show. One for pairs is also half a step of bfloat16 too
// large, so that `top_halves` rounds it.
enum class Power { precise, rough, for_pairs };

// 2^x for x <= 0, and 0 for -inf.
template <Power kPower>
INLINE Floats power_of_two(Floats x) {
  constexpr bool kPrecise = kPower == Power::precise;
  // Minimax polynomials for (2^f - 1) / f.
#if defined(__AVX512F__)
  Floats f = _mm512_maskz_reduce_ps(0xFFFF, x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);  // In [0, 1].
  constexpr float kRough[] = {0.0770683379f, 0.227643582f, 0.695117104f};
  constexpr float kFine[] = {2.1613048e-4f, 1.2467811e-3f, 9.675455e-3f, 0.055485279f, 0.240229306f, 0.693147044f};
#else
  constexpr float kBiased = 0x1.8p23f + 127;  // Adding this leaves the nearest integer, biased, in the low bits.
  x = max(x, splat(-127));
  Floats rounded = x + kBiased, f = x - (rounded - kBiased);  // In [-1/2, 1/2].
  constexpr float kRough[] = {0.0550089592f, 0.242211375f, 0.69328297f};
  constexpr float kFine[] = {1.5353375e-4f, 1.3398879e-3f, 9.6184374e-3f, 0.055503325f, 0.240226479f, 0.693147203f};
#endif
  const float* terms = kPrecise ? kFine : kRough;
  Floats series = splat(terms[0]);
  UNROLL for (int i = 1; i < (kPrecise ? 6 : 3); i++) series = series * f + terms[i];
  series = series * f + (kPower == Power::for_pairs ? 1 + 0x1p-8f : 1);
#if defined(__AVX512F__)
  return _mm512_maskz_scalef_ps(0xFFFF, series, x);
#else
  return series * Floats(Words(rounded) << 23);
#endif
}

// Pairs of bfloat16, from the top halves of two vectors' lanes.
INLINE Floats top_halves(Floats low, Floats high) { return Floats(Words(low) >> 16 | (Words(high) & 0xFFFF0000u)); }

INLINE Floats add_pairs(Floats pairs, Floats sum) {
  return multiply_add<true>(pairs, Floats(Words{} + 0x3F803F80u), sum);  // Times two ones.
}

// A number, or a pair of bfloat16 ones, in every lane.
template <bool kPaired>
INLINE Floats broadcast(const float* from) {
  if constexpr (kPaired) return Floats(Words{} + load<std::uint32_t>(from));
  else return splat(load<float>(from));
}

// Whether the multiplications take pairs of bfloat16, which hold FP8 exactly too.
#if defined(__AVX512BF16__)
constexpr bool kHasPairs = true;
#else
constexpr bool kHasPairs = false;
#endif
inline bool is_paired(const Attention& attention) {
  Type stored = attention.keys.type;
  return kHasPairs && attention.is_rough() && (stored == Type::bf16 || stored == Type::fp8);
}

using Shorts = std::uint16_t __attribute__((vector_size(sizeof(Floats))));

// The next `count` FP8 codes, or as many as there are lanes, each with its sign bit repeated above it.
INLINE Shorts load_codes(const char* from, Size count) {
  using Codes = std::int8_t __attribute__((vector_size(2 * kLanes)));
  Codes codes = load<Codes>(from, count);
#if defined(__AVX512F__)
  return Shorts(_mm512_cvtepi8_epi16(__m256i(codes)));
#elif defined(__AVX2__)
  return Shorts(_mm256_cvtepi8_epi16(__m128i(codes)));
#else
  return __builtin_convertvector(codes, Shorts);
#endif
}

// Reads `count` numbers, or as many as two vectors have lanes, as float32 or as one vector of bfloat16.
template <bool kPaired>
INLINE void convert(Type type, const char* from, Size count, Floats* to) {
  if constexpr (kPaired) {
#if defined(__AVX512BF16__)
    if (type == Type::fp8) {
      // What to add to a code's bits, once they are in place. For NaN, zero, each subnormal, and all the others.
      constexpr Shorts kAdded = {0x7800, 0, 0x3AF0, 0x3B60, 0x3B90, 0x3BC0, 0x3BD0, 0x3BE0, 0x3BF0, 0x3C00};
      Shorts codes = load_codes(from, count), rank = (codes + 1) & 0x7F, last = Shorts{} + 9;
      Shorts added = Shorts(_mm512_permutexvar_epi16(__m512i(rank < last ? rank : last), __m512i(kAdded)));
      *to = Floats((codes << 4 & 0x87F0) + added);
      return;
    }
#endif
    *to = load<Floats>(from, 2 * count);
  } else if (type == Type::fp8) {  // As float16, a code is 2^-8 of its value. Only NaN carries into the spare bit.
    Shorts halves = load_codes(from, count) << 7 & 0xBF80;
    halves |= (halves + 0x80) & 0x4000;
    UNROLL for (int i = 0; i < 2; i++) to[i] = widen(Type::f16, (char*)&halves + i * sizeof(Halves), kLanes) * 256;
  } else {
    to[0] = widen(type, from, count);
    to[1] = count > kLanes ? widen(type, from + kLanes * bits_of(type) / 8, count - kLanes) : Floats{};
  }
}

// The vectors that `convert` makes of this many numbers.
template <bool kPaired>
constexpr Size vectors_for(Size count) {
  return ceil_div(count, 2 * kLanes) * (kPaired ? 1 : 2);
}

// Converts `length` numbers from byte `offset` of each of `count` rows. The copies are `stride` vectors apart.
template <bool kPaired>
__attribute__((noinline)) void copy_rows(Type type, const char* const* rows, Size count, Size offset, Size length,
                                         Floats* to, Size stride) {
  constexpr Size kMade = vectors_for<kPaired>(1);
  Size whole = length / (2 * kLanes), rest = length % (2 * kLanes);
  auto copy = [&](Type known) __attribute__((always_inline)) {
    for (Size i = 0, step = 2 * kLanes * bits_of(known) / 8; i < whole; i++, offset += step) {
      for (Size row = 0; row < count; row++) {
        convert<kPaired>(known, rows[row] + offset, 2 * kLanes, to + row * stride + i * kMade);
      }
    }
  };
  if (type == Type::fp8) copy(Type::fp8);
  else if (kPaired || type == Type::bf16) copy(Type::bf16);
  else if (type == Type::f16) copy(Type::f16);
  else copy(Type::f32);
  for (Size row = 0; rest && row < count; row++) {
    convert<kPaired>(type, rows[row] + offset, rest, to + row * stride + whole * kMade);
  }
}

template <bool kPaired>
INLINE void copy_row(const Rows& rows, Size row, Floats* to) {
  const char* from = rows.at(row);
  copy_rows<kPaired>(rows.type, &from, 1, 0, rows.length, to, 0);
}

// The code of the nearest small float, or of the even one of two. NaN has all bits set, and what is too large `most`.
template <int kExponentBits, int kMantissaBits>
INLINE Words small_code(Floats values, std::uint32_t most) {
  constexpr std::uint32_t kBias = (1 << (kExponentBits - 1)) - 1, kDropped = 23 - kMantissaBits;
  constexpr std::uint32_t kSign = 1 << (kExponentBits + kMantissaBits);
  constexpr float kLeastNormal = 2.f / (1 << kBias), kAligner = kLeastNormal * (1 << kDropped);
  Words bits = Words(values) & 0x7FFFFFFFu;
  Words normal = (bits - ((127 - kBias) << 23) + (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
  Words subnormal = Words(Floats(bits) + kAligner) - Words(splat(kAligner));  // The sum's last bit is one step.
  Words code = Floats(bits) < kLeastNormal ? subnormal : normal < most ? normal : Words{} + most;
  return (values == values ? code : Words{} + (kSign - 1)) | (Words(values) >> 31) * kSign;
}

// As `narrow`, and to float16 and FP8 too. FP8 has no infinity, so what is too large becomes its largest number.
INLINE void store_as(Type type, char* to, Floats values, Size count) {
  if (type == Type::f16) store(to, __builtin_convertvector(small_code<5, 10>(values, 0x7C00), Halves), 2 * count);
  else if (type == Type::fp8) store(to, __builtin_convertvector(small_code<4, 3>(values, 0x7E), Bytes), count);
  else narrow(type, to, values, count);
}

inline void store_row(const Rows& rows, Size row, const float* values) {
  char* to = rows.at(row);
  Type type = rows.type;
  Size left = rows.length;
  if (type == Type::bf16) {  // The usual case gets a loop with no branches.
    for (; left >= kLanes; left -= kLanes, values += kLanes, to += 2 * kLanes) {
      narrow(Type::bf16, to, load<Floats>(values), kLanes);
    }
  }
  for (; left > 0; left -= kLanes, values += kLanes, to += kLanes * bits_of(type) / 8) {
    store_as(type, to, load<Floats>(values), left);
  }
}

}  // namespace attending
}  // namespace
}  // namespace moe_jax
