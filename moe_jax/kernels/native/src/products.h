// The products of some rows of activations with a block of rows of weights.
//
// A few rows are limited by memory, so the weights stream through registers once. Many rows are limited by arithmetic,
// so a piece of the weights is first decoded into a panel that stays in the L1 cache.
#pragma once

#include "formats.h"

namespace moe_jax {
namespace {

constexpr int kBlockRows = 2 * kLanes;
constexpr int kPanelDepth = 128;
constexpr int kMostStreamedRows = 4;
constexpr int kPanelRows = kRegisters == 32 ? 12 : 6;  // Their sums take three quarters of the registers.
constexpr Size kStepBytes = sizeof(Words);             // A step takes one vector of words from each row of weights.

// Where a step's scales are in their row: lane `i` takes the one at `first + lanes[i]`.
struct StepScales {
  Words lanes;
  Size first;
};

struct Block {
  const char* rows[kBlockRows];
  Size row_bytes;
  const float* scales[kBlockRows];
  const StepScales* step_scales;

  Size steps() const { return ceil_div(row_bytes, kStepBytes); }
  INLINE Floats scales_of(int row, Size step) const {
    return permute(load<Floats>(scales[row] + step_scales[step].first), step_scales[step].lanes);
  }
};

// Rows of float32 in the order of a format's parts, cut into pieces as deep as a panel: [pieces, count, kPanelDepth].
struct Arranged {
  float* data;
  Size count;

  static Size bytes(Size count, Size inputs) { return ceil_div(inputs, kPanelDepth) * count * kPanelDepth * 4; }
  INLINE float* at(Size row, std::uint64_t column) const {
    return data + (column / kPanelDepth * count + row) * kPanelDepth + column % kPanelDepth;
  }
};

// Copies a row of `from` to a row of `to`, with zeros up to a whole step.
template <class F>
void arrange(const Rows& from, Size from_row, const Arranged& to, Size to_row) {
  const char* row = from.at(from_row);
  if constexpr (F::kPaired) {
    for (Size done = 0, bytes = from.row_bytes(); done < bytes; done += kStepBytes) {
      *reinterpret_cast<Floats*>(to.at(to_row, done / 4)) = load<Floats>(row + done, bytes - done);
    }
    return;
  }
  Size item_bytes = bits_of(from.type) / 8;
  for (Size first = 0; first < from.length; first += F::kParts * kLanes) {
    Floats parts[F::kParts] = {};
    UNROLL for (int p = 0; p < F::kParts; p++) {
      Size column = first + p * kLanes;
      if (column < from.length) parts[p] = widen(from.type, row + column * item_bytes, from.length - column);
    }
    deal<F::kParts>(parts);
    std::memcpy(to.at(to_row, first), parts, sizeof parts);
  }
}

// Leaves in `sums[row][output]` a vector whose lanes add up to the product.
template <class F, int kRows, int kOutputs>
INLINE void stream_outputs(const Block& block, int first, const Arranged& x, Floats (*sums)[kBlockRows]) {
  Floats totals[kOutputs][kRows] = {};
  Size ahead = max(kOutputs, ceil_div(4096, block.row_bytes)) * block.row_bytes;
  auto add_step = [&](Size step, Size bytes) __attribute__((always_inline)) {
    const float* inputs = x.at(0, step * F::kParts * kLanes);
    Words words[kOutputs];
    Floats scales[kOutputs], unscaled[kOutputs] = {};
    UNROLL for (int o = 0; o < kOutputs; o++) {
      const char* from = block.rows[first + o] + step * kStepBytes;
      words[o] = load<Words>(from, bytes);
      __builtin_prefetch(from + ahead);
      if (F::kScaled) scales[o] = block.scales_of(first + o, step);
    }
    constexpr bool kScaleLast = F::kScaled && kRows == 1;  // One multiplication for each word, not for each weight.
    UNROLL for (int p = 0; p < F::kParts; p++) {
      UNROLL for (int o = 0; o < kOutputs; o++) {
        Floats weights = F::part(words[o], p);
        if (F::kScaled && !kScaleLast) weights *= scales[o];
        UNROLL for (int r = 0; r < kRows; r++) {
          Floats& total = kScaleLast ? unscaled[o] : totals[o][r];
          total = multiply_add<F::kPaired>(weights, load<Floats>(inputs + r * kPanelDepth + p * kLanes), total);
        }
      }
    }
    UNROLL for (int o = 0; o < kOutputs; o++) {
      if (kScaleLast) totals[o][0] += unscaled[o] * scales[o];
    }
  };
  Size whole = block.row_bytes / kStepBytes;
  if (Size rest = block.row_bytes % kStepBytes) add_step(whole, rest);
  for (Size step = 0; step < whole; step++) add_step(step, kStepBytes);
  UNROLL for (int o = 0; o < kOutputs; o++) {
    UNROLL for (int r = 0; r < kRows; r++) sums[r][first + o] = totals[o][r];
  }
}

template <class F, int kRows = kMostStreamedRows>
void stream(const Block& block, const Arranged& x, Floats (*out)[2]) {
  if constexpr (kRows > 1) {
    if (x.count < kRows) return stream<F, kRows - 1>(block, x, out);
  }
  constexpr int kOutputs = kRegisters == 32 || (kRows <= 2 && !F::kScaled) ? 4 : 2;
  Floats sums[kRows][kBlockRows];
  for (int first = 0; first < kBlockRows; first += kOutputs) stream_outputs<F, kRows, kOutputs>(block, first, x, sums);
  for (int i = 0; i < 2 * kRows; i++) out[i / 2][i % 2] = sum_each(sums[i / 2] + i % 2 * kLanes);
}

// Decodes some steps of a block, so that a vector holds one input's weights for `kLanes` outputs.
template <class F>
void fill_panel(const Block& block, Size first_step, Size steps, Floats (*panel)[2]) {
  for (Size step = first_step; step < first_step + steps; step++, panel += F::kParts * kLanes) {
    for (int half = 0; half < 2; half++) {
      Floats words[kLanes], scales[kLanes];
      Size done = step * kStepBytes, left = block.row_bytes - done;
      if (F::kScaled) {
        UNROLL for (int o = 0; o < kLanes; o++) scales[o] = block.scales_of(half * kLanes + o, step);
        transpose(scales);
      }
      if (left >= kStepBytes) {
        UNROLL for (int o = 0; o < kLanes; o++) words[o] = load<Floats>(block.rows[half * kLanes + o] + done);
      } else {
        for (int o = 0; o < kLanes; o++) words[o] = load<Floats>(block.rows[half * kLanes + o] + done, left);
      }
      transpose(words);
      for (int word = 0; word < kLanes; word++) {
        UNROLL for (int p = 0; p < F::kParts; p++) {
          Floats weights = F::part(Words(words[word]), p);
          panel[p * kLanes + word][half] = F::kScaled ? weights * scales[word] : weights;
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
    for (Size k = 0; k < depth; k += 2, next += soon.stride) {
      __builtin_prefetch(next, 0, 2);
      UNROLL for (int j = 0; j < 2; j++) {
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
void products(const Block& block, const Arranged& x, Floats (*out)[2]) {
  if (x.count <= kMostStreamedRows) return stream<F>(block, x, out);
  constexpr Size kStepDepth = F::kParts * kLanes, kPanelSteps = kPanelDepth / kStepDepth;
  Size turns = ceil_div(x.count, kPanelRows) * block.steps() * kStepDepth / 2;
  Upcoming soon{block.rows[kBlockRows - 1] + block.row_bytes, min(64, ceil_div(kBlockRows * block.row_bytes, turns))};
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
