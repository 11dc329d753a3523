// The two sides of a product: a block of rows of weights where they lie, and activations arranged to match them.
#pragma once

#include <type_traits>

#include "formats.h"

namespace moe_jax {
namespace {

constexpr int kBlockRows = 2 * kLanes;
constexpr int kPanelDepth = 128;
constexpr Size kStepBytes = sizeof(Words);  // A step takes one vector of words from each row of weights.

// Where a step's scales are in their row: lane `i` takes the one at `first + lanes[i]`.
struct StepScales {
  Words lanes;
  Size first;
};

struct Block {
  const char* rows[kBlockRows];
  Size row_bytes;
  const char* high_bits[kBlockRows];
  const float* scales[kBlockRows];
  const StepScales* step_scales;

  Size steps() const { return ceil_div(row_bytes, kStepBytes); }
  // The step takes `bytes` of the row's words, since the last may be short.
  template <class F>
  INLINE Codes codes_of(int row, Size step, Size bytes = kStepBytes) const {
    Codes codes{load<Words>(rows[row] + step * kStepBytes, bytes), {}};
    if constexpr (F::kHighBits) {
      using High = std::conditional_t<F::kHighBits == 1, Bytes, Halves>;
      codes.high = extend(load<High>(high_bits[row] + step * sizeof(High), bytes / 4 * F::kHighBits));
    }
    return codes;
  }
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
  if constexpr (F::kPaired && F::kPerWord == 2) {  // The activations are already in these pairs.
    for (Size done = 0, bytes = from.row_bytes(); done < bytes; done += kStepBytes) {
      *reinterpret_cast<Floats*>(to.at(to_row, done / 4)) = load<Floats>(row + done, bytes - done);
    }
    return;
  }
  Size item_bytes = bits_of(from.type) / 8;
  for (Size step = 0; step * F::kPerWord * kLanes < from.length; step++) {
    Floats parts[F::kPerWord] = {};
    UNROLL for (int p = 0; p < F::kPerWord; p++) {
      Size column = (step * F::kPerWord + p) * kLanes;
      if (column < from.length) parts[p] = widen(from.type, row + column * item_bytes, from.length - column);
    }
    deal<F::kPerWord>(parts);
    auto* out = reinterpret_cast<Floats*>(to.at(to_row, step * F::kParts * kLanes));
    if constexpr (F::kFixedPoint) {
      F::convert(parts, out);
    } else {
      UNROLL for (int p = 0; p < F::kParts; p++) out[p] = F::kPaired ? pair(parts[p], parts[p + F::kParts]) : parts[p];
    }
  }
}

}  // namespace
}  // namespace moe_jax
