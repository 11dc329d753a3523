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

// Leaves in `sums[row][output]` a vector whose lanes add up to the product, for `kOutputs` outputs. As many from row
// `ahead` on are fetched meanwhile, since the CPU's own prefetcher cannot follow rows that are read side by side.
template <class F, int kRows, int kOutputs>
INLINE void stream_outputs(const Block& block, int first, Size ahead, const Arranged& x, Floats (*sums)[kBlockRows]) {
  const char *words = block.words.at(ahead), *high_bits = block.high_bits.at(ahead);
  const bool once = kStreamsPastCaches;
  Floats totals[kOutputs][kRows] = {};
  auto add_step = [&](Size step, Size bytes) INLINED {
    Codes codes[kOutputs];
    Floats scales[kOutputs] = {};
    constexpr Size kBytes = kOutputs * kStepBytes, kHighBytes = kBytes / 4 * F::kHighBits;
    prefetch(words + step * kBytes, kBytes, once), prefetch(high_bits + step * kHighBytes, kHighBytes, once);
    UNROLL for (int o = 0; o < kOutputs; o++) {
      codes[o] = block.codes_of<F>(first + o, step, bytes);
      if (F::kScaled) scales[o] = block.widened_scales(first + o, step);
    }
    add_products<F, kRows, kOutputs>(codes, scales, x.at(0, step * F::kParts * kLanes), totals);
  };
  Size whole = block.words.stride / kStepBytes;
  for (Size step = 0; step < whole; step++) add_step(step, kStepBytes);
  if (Size rest = block.words.stride % kStepBytes) add_step(whole, rest);
  UNROLL for (int o = 0; o < kOutputs; o++) {
    UNROLL for (int r = 0; r < kRows; r++) sums[r][first + o] = totals[o][r];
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
  for (int first = 0, lead = block.lead(); first < kBlockRows; first += kOutputs) {
    stream_outputs<F, kRows, kOutputs>(block, first, block.in_reading_order(first + lead), x, sums);
  }
  for (int i = 0; i < 2 * kRows; i++) out[i / 2][i % 2] = sum_each(sums[i / 2] + i % 2 * kLanes);
}

}  // namespace
}  // namespace moe_jax
