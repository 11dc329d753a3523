// The products of many rows with a block of weights. Arithmetic is the limit, so a piece of the weights is first
// decoded into a panel that stays in the L1 cache.
#pragma once

#include "operands.h"

namespace moe_jax {
namespace {

constexpr int kPanelRows = kRegisters == 32 ? 12 : 6;  // Their sums take three quarters of the registers.

// Decodes some steps of a block, so that a vector holds one input's weights for `kLanes` outputs.
template <class F>
void fill_panel(const Block& block, Size first_step, Size steps, Floats (*panel)[2]) {
  for (Size step = first_step; step < first_step + steps; step++, panel += F::kParts * kLanes) {
    for (int half = 0; half < 2; half++) {
      Floats words[kLanes], high[kLanes], scales[kLanes] = {};
      Size left = block.words.stride - step * kStepBytes;
      auto load_row = [&](int o, Size bytes) __attribute__((always_inline)) {
        Codes codes = block.codes_of<F>(half * kLanes + o, step, bytes);
        words[o] = Floats(codes.words), high[o] = Floats(codes.high);
      };
      if (F::kScaled) {
        UNROLL for (int o = 0; o < kLanes; o++) scales[o] = block.widened_scales(half * kLanes + o, step);
        transpose(scales);
      }
      if (left >= kStepBytes) {
        UNROLL for (int o = 0; o < kLanes; o++) load_row(o, kStepBytes);
      } else {
        for (int o = 0; o < kLanes; o++) load_row(o, left);
      }
      transpose(words);
      if (F::kHighBits) transpose(high);
      for (int word = 0; word < kLanes; word++) {
        Codes codes{Words(words[word]), F::kHighBits ? Words(high[word]) : Words{}};
        UNROLL for (int p = 0; p < F::kParts; p++) {
          panel[p * kLanes + word][half] = F::kScaled ? part<F>(codes, p) * scales[word] : part<F>(codes, p);
        }
      }
    }
  }
}

// Weights that will be needed soon. They are fetched a little at a time, while the multipliers are busy.
struct Upcoming {
  const char* next = nullptr;
  Size stride = 0;
};

// `out[row] += x[row] @ panel`. The depth is a multiple of 2.
template <bool kPaired, int kRows = kPanelRows>
void multiply_panel(const Floats (*panel)[2], Size depth, const float* x, Size rows, Floats (*out)[2], Upcoming& soon) {
  const char* next = soon.next;
  for (; rows >= kRows; rows -= kRows, x += kRows * kPanelDepth, out += kRows) {
    Floats totals[kRows][2];
    UNROLL for (int i = 0; i < 2 * kRows; i++) totals[i / 2][i % 2] = out[i / 2][i % 2];
    for (Size k = 0; k < depth; k += 2) {
      UNROLL for (int j = 0; j < 2; j++, next += soon.stride) {
        __builtin_prefetch(next, 0, 2);
        UNROLL for (int r = 0; r < kRows; r++) {
          Floats input = Floats(load<std::uint32_t>(x + r * kPanelDepth + k + j) + Words{});
          totals[r][0] = multiply_add<kPaired>(panel[k + j][0], input, totals[r][0]);
          totals[r][1] = multiply_add<kPaired>(panel[k + j][1], input, totals[r][1]);
        }
      }
    }
    UNROLL for (int i = 0; i < 2 * kRows; i++) out[i / 2][i % 2] = totals[i / 2][i % 2];
  }
  soon.next = next;
  if constexpr (kRows > 1) {
    if (rows) multiply_panel<kPaired, kRows - 1>(panel, depth, x, rows, out, soon);
  }
}

// `out[row] = x[row] @ block.T`.
template <class F>
void through_panels(const Block& block, const Arranged& x, Floats (*out)[2]) {
  constexpr Size kStepDepth = F::kParts * kLanes, kPanelSteps = kPanelDepth / kStepDepth;
  Size turns = ceil_div(x.count, kPanelRows) * block.steps() * kStepDepth;
  Upcoming soon{block.words.at(block.rows_ahead), min(64, ceil_div(kBlockRows * block.words.stride, turns))};
  Floats panel[kPanelDepth][2];
  std::memset(out, 0, x.count * sizeof *out);
  for (Size step = 0; step < block.steps(); step += kPanelSteps) {
    Size steps = min(kPanelSteps, block.steps() - step);
    fill_panel<F>(block, step, steps, panel);
    multiply_panel<F::kPaired>(panel, steps * kStepDepth, x.at(0, step * kStepDepth), x.count, out, soon);
  }
}

}  // namespace
}  // namespace moe_jax
