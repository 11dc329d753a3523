// The products of rows with weights that are stored an input to a row. A panel is in that order, so filling one
// transposes nothing.
#pragma once

#include "panel.h"

namespace moe_jax {
namespace {

// A word for each of `count` outputs, with the weights of `input` and, if two fit, of the next input.
template <class F>
INLINE Words words_of(const Rows& weights, Size input, Size output, Size count) {
  if (count <= 0 || input >= weights.count) return Words{};
  if constexpr (F::kPerWord == 1) return load<Words>(weights.at(input, output), 4 * count);
  Words words = extend(load<Halves>(weights.at(input, output), 2 * count));
  return input + 1 < weights.count ? words | extend(load<Halves>(weights.at(input + 1, output), 2 * count)) << 16 : words;
}

// `out[row] = x[row] @ weights[:, first : first + count]`, for one expert's weights.
template <class F>
void through_panels_by_input(const Rows& weights, Size first, Size count, const Arranged& x, Floats (*out)[2]) {
  constexpr Size kStepDepth = F::kParts * kLanes, kStepInputs = F::kPerWord * kLanes;
  constexpr Size kPanelInputs = kPanelDepth / kStepDepth * kStepInputs;
  Floats panel[kPanelDepth][2];
  std::memset(out, 0, x.count * sizeof *out);
  for (Size start = 0; start < weights.count; start += kPanelInputs) {
    Size steps = ceil_div(min(kPanelInputs, weights.count - start), kStepInputs);
    for (Size word = 0; word < steps * kLanes; word++) {
      UNROLL for (int half = 0; half < 2; half++) {
        Words words = words_of<F>(weights, start + word * F::kPerWord, first + half * kLanes, count - half * kLanes);
        UNROLL for (int p = 0; p < F::kParts; p++) {
          panel[word / kLanes * kStepDepth + p * kLanes + word % kLanes][half] = F::part(words, p);
        }
      }
    }
    // The next panel's weights are a cache line from each of many rows. A few are fetched for each run of `x`'s rows.
    bool is_last = start + kPanelInputs >= weights.count;
    const char* next = is_last ? weights.at(0, first + count) : weights.at(start + kPanelInputs, first);
    Size each = ceil_div(kPanelInputs, ceil_div(x.count, kPanelRows));
    for (Size row = 0; row < x.count; row += kPanelRows) {
      for (Size i = 0; i < each; i++, next += weights.row_bytes()) prefetch(next, kBlockRows * 4 / F::kPerWord);
      Upcoming none{reinterpret_cast<const char*>(panel)};
      const float* rows = x.at(row, start / kStepInputs * kStepDepth);
      multiply_panel<F::kPaired>(panel, steps * kStepDepth, rows, min(kPanelRows, x.count - row), out + row, none);
    }
  }
}

template <class F>
void multiply_by_input(const Matmul& matmul, const Share& share) {
  const Group& group = share.group;
  Rows weights = matmul.projections[0].weights;
  weights.count = matmul.x.length, weights.data = weights.at(group.expert * weights.count);
  Arranged x{static_cast<float*>(scratch(Buffer::activations, Arranged::bytes(group.count, weights.count))), group.count};
  for (Size r = 0; r < group.count && !share.has_the_same_rows; r++) arrange<F>(matmul.x, group.x_rows[r], x, r);
  for (Size first = share.first_output; first < share.end_output; first += kBlockRows) {
    Size count = min(kBlockRows, share.end_output - first);
    Floats sums[kMaxGroupRows][2];
    through_panels_by_input<F>(weights, first, count, x, sums);
    for (Size r = 0; r < group.count; r++) {
      narrow_two(matmul.out.type, matmul.out.at(group.out_rows[r], first), sums[r], count);
    }
  }
}

}  // namespace
}  // namespace moe_jax
