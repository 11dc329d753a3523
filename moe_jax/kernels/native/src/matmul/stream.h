// The products of a few rows with a block of weights. Memory is the limit, so the weights pass through registers once.
#pragma once

#include "operands.h"

namespace moe_jax {
namespace {

constexpr int most_streamed_rows(bool scaled) { return kRegisters == 32 && !scaled ? 12 : 6; }

// Adds one step's products to `totals[output][row]`.
template <class F, int kRows, int kOutputs>
INLINE void add_products(const Codes* codes, const Floats* scales, const float* inputs, Floats (*totals)[kRows]) {
  Floats unscaled[kOutputs][kRows] = {};  // A word has one scale, so it multiplies the sum of the word's products.
  UNROLL for (int o = 0; o < kOutputs; o++) {
    UNROLL for (int p = 0; p < F::kParts; p++) {
      Floats weights = part<F>(codes[o], p);
      UNROLL for (int r = 0; r < kRows; r++) {
        Floats& total = F::kScaled ? unscaled[o][r] : totals[o][r];
        total = multiply_add<F::kPaired>(weights, load<Floats>(inputs + r * kPanelDepth + p * kLanes), total);
      }
    }
    UNROLL for (int r = 0; r < F::kScaled * kRows; r++) totals[o][r] += unscaled[o][r] * scales[o];
  }
}

// Leaves in `sums[row][output]` a vector whose lanes add up to the product, for `kOutputs` evenly spaced outputs.
//
// So each of them, from one call to the next, reads memory in order. Neighbouring rows read side by side would defeat
// the CPU's prefetcher.
template <class F, int kRows, int kOutputs>
INLINE void stream_outputs(const Block& block, int first, const Arranged& x, Floats (*sums)[kBlockRows]) {
  constexpr int kSpacing = kBlockRows / kOutputs;
  Size ahead = block.rows_ahead;
  Floats totals[kOutputs][kRows] = {};
  auto add_step = [&](Size step, Size bytes) __attribute__((always_inline)) {
    Codes codes[kOutputs];
    Floats scales[kOutputs] = {};
    UNROLL for (int o = 0; o < kOutputs; o++) {
      int row = first + o * kSpacing;
      codes[o] = block.codes_of<F>(row, step, bytes);
      __builtin_prefetch(block.words.at(row + ahead) + step * kStepBytes, 0, 2);
      if (F::kHighBits) __builtin_prefetch(block.high_bits.at(row + ahead) + step * kLanes * F::kHighBits, 0, 2);
      if (F::kScaled) scales[o] = block.widened_scales(row, step);
    }
    add_products<F, kRows, kOutputs>(codes, scales, x.at(0, step * F::kParts * kLanes), totals);
  };
  Size whole = block.words.stride / kStepBytes;
  for (Size step = 0; step < whole; step++) add_step(step, kStepBytes);
  if (Size rest = block.words.stride % kStepBytes) add_step(whole, rest);
  UNROLL for (int o = 0; o < kOutputs; o++) {
    UNROLL for (int r = 0; r < kRows; r++) sums[r][first + o * kSpacing] = totals[o][r];
  }
}

// `out[row] = x[row] @ block.T`, for at most `kRows` rows.
template <class F, int kRows = most_streamed_rows(F::kScaled)>
void stream(const Block& block, const Arranged& x, Floats (*out)[2]) {
  if constexpr (kRows > 1) {
    if (x.count < kRows) return stream<F, kRows - 1>(block, x, out);
  }
  constexpr int kThatFit = kRegisters * 3 / 4 / (F::kScaled ? 2 * kRows + 2 : kRows);
  constexpr int kOutputs = kThatFit >= 4 ? 4 : kThatFit >= 2 ? 2 : 1;
  Floats sums[kRows][kBlockRows];
  for (int first = 0; first < kBlockRows / kOutputs; first++) stream_outputs<F, kRows, kOutputs>(block, first, x, sums);
  for (int i = 0; i < 2 * kRows; i++) out[i / 2][i % 2] = sum_each(sums[i / 2] + i % 2 * kLanes);
}

}  // namespace
}  // namespace moe_jax
