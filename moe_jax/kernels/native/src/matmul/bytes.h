// Packed weights and 16-bit activations as bytes, and the CPU's dot products of bytes.
//
// A weight's code is a small integer already, so it loses nothing. Activations are rounded: each 32 inputs of a row
// become integers from -127 to 127 that share a scale. Those 32 inputs are a "cell", and four of them make a "quad",
// which is what one lane multiplies at once. Every lane of a vector is another cell.
#pragma once

#include "../formats.h"

#if defined(__AVX2__) || defined(__aarch64__)
#define MOE_JAX_HAS_BYTE_DOTS

namespace moe_jax {
namespace {

constexpr int kCellInputs = 32, kQuads = kCellInputs / 4;
constexpr int kLargestActivation = 127;

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
constexpr bool kHasVnni = true;
#else
constexpr bool kHasVnni = false;
#endif

// A format's bytes run from 0 to `kLargest`, and a byte stands for `(byte - kMiddle) * kUnit` times its scale.
template <int kLargestByte, int kMiddleByte, int kWordsInCell = 4>
struct ByteRange {
  static constexpr int kLargest = kLargestByte, kMiddle = kMiddleByte, kWords = kWordsInCell;
  static constexpr float kUnit = 1;
  // Only VNNI can multiply unsigned bytes above 127. For other CPUs their top bit is flipped, which takes off 128.
  static constexpr bool kSigned = kLargest > 127 && !kHasVnni;
};

// `AsBytes<F>::split` turns a vector of words into quads. A word of 8 codes gives two: its even codes, and its odd.
template <class F>
struct AsBytes;

template <>
struct AsBytes<Int8> : ByteRange<255, 128, 8> {
  static INLINE void split(Codes codes, Words* quads) { quads[0] = kSigned ? codes.words ^ 0x80808080u : codes.words; }
};

template <>
struct AsBytes<Int4> : ByteRange<15, 8> {
  static INLINE void split(Codes codes, Words* quads) {
    quads[0] = codes.words & 0x0F0F0F0Fu, quads[1] = codes.words >> 4 & 0x0F0F0F0Fu;
  }
};

template <int kHighBits>
struct AsBytes<SplitInt<kHighBits>> : ByteRange<(16 << kHighBits) - 1, 8 << kHighBits> {
  static INLINE void split(Codes codes, Words* quads) {
    // The high bits of a byte's two codes move to the bottom of that byte.
    Words high = codes.high & 0xFF;
    if (kHighBits == 1) high |= high << 6, high |= high << 12;
    else high |= codes.high << 8 & 0xFF0000, high |= high << 4;
    constexpr std::uint32_t kAbove = ((1 << kHighBits) - 1) * 0x10101010u;
    AsBytes<Int4>::split(codes, quads);
    quads[0] |= high << 4 & kAbove, quads[1] |= high << (4 - kHighBits) & kAbove;
  }
};

template <int kLargest, int kMiddle, int... kLevels>
struct LookedUp : ByteRange<kLargest, kMiddle> {
  static INLINE void split(Codes codes, Words* quads) {
    constexpr Table kTable{std::uint8_t(kLevels + (LookedUp::kSigned ? 0 : kMiddle))...};
    AsBytes<Int4>::split(codes, quads);
    quads[0] = look_up_bytes(kTable, quads[0]), quads[1] = look_up_bytes(kTable, quads[1]);
  }
};

template <>
struct AsBytes<Iq4> : LookedUp<255, 128, MOE_JAX_IQ4_LEVELS> {};

template <>
struct AsBytes<Fp4> : LookedUp<24, 12, 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12> {
  static constexpr float kUnit = 0.5;
};

// One cell of activations in each lane. Weights may have a scale for each half of a cell, and then so many `totals`.
struct ActivationCells {
  Words quads[kQuads];
  Floats scales;
  Words totals[2];  // What the weights' middle or offsets are multiplied by. See `Rounding`.
};

// What the weights ask of their activations.
struct Rounding {
  bool even_then_odd;  // The order of each 8 inputs, for weights that have 8 codes in a word.
  bool halves;         // Whether the weights have a scale for each half of a cell.
  bool offsets;        // If so, a total is the sum of the activations, as a float.
  int middle;          // If not, it is the integer at which a dot product starts: that sum times minus this.
};

// Rounds the cells that start at `from[lane]`, of which `bytes[lane]` exist. `F` is the activations' 16-bit format.
template <class F>
void round_cells(const char* const* from, const Size* bytes, Rounding rounding, ActivationCells& cells) {
  Floats pairs[kCellInputs / 2];
  UNROLL for (int first = 0; first < kCellInputs / 2; first += kLanes) {
    UNROLL for (int lane = 0; lane < kLanes; lane++) {
      Size left = bytes[lane] - 4 * first;
      pairs[first + lane] = left > 0 ? load<Floats>(from[lane] + 4 * first, left) : Floats{};
    }
    transpose(pairs + first);
  }
  // As integers, magnitudes keep their order and NaN is the largest. The floor keeps the scale from being subnormal.
  Ints largest = Ints(splat(0x1p-100f));
  UNROLL for (Floats pair : pairs) {
    Ints even = Ints(F::part(Words(pair), 0)) & INT32_MAX, odd = Ints(F::part(Words(pair), 1)) & INT32_MAX;
    Ints larger = even > odd ? even : odd;
    largest = larger > largest ? larger : largest;
  }
  Floats inverse = float{kLargestActivation} / Floats(largest);
  cells.scales = Floats(largest) * (1.f / kLargestActivation);

  Words sums[2] = {};
  UNROLL for (int eight = 0; eight < 4; eight++) {
    Words q[8];  // Each is its integer plus the bits of `kRounder`, whose low bytes are zeros.
    UNROLL for (int i = 0; i < 8; i++) {
      q[i] = Words(F::part(Words(pairs[4 * eight + i / 2]), i % 2) * inverse + kRounder);
      sums[eight / 2] += q[i];
    }
    auto quad = [&](int i, int step) {
      return (q[i] & 0xFF) | (q[i + step] << 8 & 0xFF00) | (q[i + 2 * step] << 16 & 0xFF0000) | q[i + 3 * step] << 24;
    };
    Words* quads = cells.quads + 2 * eight;
    if (rounding.even_then_odd) quads[0] = quad(0, 2), quads[1] = quad(1, 2);
    else quads[0] = quad(0, 1), quads[1] = quad(4, 1);
  }
  for (Words& sum : sums) sum -= Words(splat(kRounder)) * 16;
  if (!rounding.halves) sums[0] += sums[1];
  for (int half = 0; half < 2; half++) {
    Floats real = __builtin_convertvector(Ints(sums[half]), Floats) * cells.scales;
    cells.totals[half] = rounding.offsets ? Words(real) : sums[half] * -rounding.middle;
  }
}

// Sums of products of weights' quads with activations' quads. `add` may be called `kTerms` times before `finish`.
#if defined(__aarch64__)
template <int kLargest>
struct Dot {
  static constexpr int kTerms = kQuads;
  static INLINE Words begin(Words sum) { return sum; }
  static INLINE Words finish(Words, Words running) { return running; }
  static INLINE Words add(Words running, Words weights, Words x) {
    int8x16_t a = int8x16_t(weights), b = int8x16_t(x);
#if defined(__ARM_FEATURE_DOTPROD)
    return Words(vdotq_s32(int32x4_t(running), a, b));
#else
    int16x8_t in_twos = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
    return Words(vpadalq_s16(int32x4_t(running), in_twos));
#endif
  }
};
#elif defined(__AVX512VNNI__) || defined(__AVXVNNI__)
template <int kLargest>
struct Dot {
  static constexpr int kTerms = kQuads;
  static INLINE Words begin(Words sum) { return sum; }
  static INLINE Words finish(Words, Words running) { return running; }
  static INLINE Words add(Words running, Words weights, Words x) {
#if defined(__AVX512VNNI__)
    return Words(_mm512_dpbusd_epi32(__m512i(running), __m512i(weights), __m512i(x)));
#else
    return Words(_mm256_dpbusd_avx_epi32(__m256i(running), __m256i(weights), __m256i(x)));
#endif
  }
};
#else
// The products come in twos, as 16-bit sums. Those are added up for as long as they cannot overflow.
template <int kLargest>
struct Dot {
  using Shorts = std::int16_t __attribute__((vector_size(4 * kLanes)));
  static constexpr int kThatFit = INT16_MAX / (2 * kLargestActivation * min(kLargest, 128));
  static constexpr int kTerms = kThatFit >= 8 ? 8 : kThatFit >= 4 ? 4 : kThatFit;
  static INLINE Words begin(Words) { return Words{}; }
#if defined(__AVX512F__)
  static INLINE Words finish(Words sum, Words running) {
    return sum + Words(_mm512_madd_epi16(__m512i(running), _mm512_set1_epi16(1)));
  }
  static INLINE Words add(Words running, Words weights, Words x) {
    __m512i a = __m512i(weights), b = __m512i(x);
    if (kLargest > 127) b = _mm512_mask_sub_epi8(b, _mm512_movepi8_mask(a), __m512i{}, b), a = _mm512_abs_epi8(a);
    return Words(Shorts(running) + Shorts(_mm512_maddubs_epi16(a, b)));
  }
#else
  static INLINE Words finish(Words sum, Words running) {
    return sum + Words(_mm256_madd_epi16(__m256i(running), _mm256_set1_epi16(1)));
  }
  static INLINE Words add(Words running, Words weights, Words x) {
    __m256i a = __m256i(weights), b = __m256i(x);
    if (kLargest > 127) b = _mm256_sign_epi8(b, a), a = _mm256_abs_epi8(a);  // The first must be unsigned.
    return Words(Shorts(running) + Shorts(_mm256_maddubs_epi16(a, b)));
  }
#endif
};
#endif

}  // namespace
}  // namespace moe_jax
#endif
