// The two sides of a product: a block of rows of weights where they lie, and activations arranged to match them.
#pragma once

#include <type_traits>

#include "../formats.h"

namespace moe_jax {
namespace {

constexpr int kBlockRows = 2 * kLanes;
constexpr int kPanelDepth = 128;
constexpr Size kStepBytes = sizeof(Words);  // A step takes one vector of words from each row of weights.

// Where a vector of scales is in their row: lane `i` takes the one at `first + lanes[i]`.
struct StepScales {
  Words lanes;
  Size first;
};

// Some outputs of one projection. A weight is `scale * (code - zero) + rest`, where its method chooses `zero`.
struct Block {
  const char* rows[kBlockRows];
  Size row_bytes;
  const char* high_bits[kBlockRows];
  const float* scales[kBlockRows];
  Size to_rests;  // From a scale, if the weights have offsets.
  const StepScales* step_scales;
  Size rows_ahead = 0;  // To the block that will be read next, whose weights are fetched meanwhile.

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
  INLINE Floats rests_of(int row, Size step) const {
    return permute(load<Floats>(scales[row] + to_rests + step_scales[step].first), step_scales[step].lanes);
  }
};

// For `vectors` in which each lane covers `per_lane` inputs. Lanes past the end of a row take its last scale.
const StepScales* locate_scales(const Matmul& matmul, Size per_lane, Size vectors) {
  auto* located = static_cast<StepScales*>(scratch(Buffer::scale_lanes, vectors * sizeof(StepScales)));
  for (Size lane = 0, scale = 0; lane < vectors * kLanes; lane++) {
    Size input = lane * per_lane;
    if (input == (scale + 1) * matmul.block_inputs && input < matmul.x.length) scale++;
    StepScales& step = located[lane / kLanes];
    if (lane % kLanes == 0) step.first = scale;
    step.lanes[lane % kLanes] = scale - step.first;
  }
  return located;
}

// Points at `count` rows, repeating the last. If `reach` inputs from a row's start would leave the array, at a copy.
void point_at_rows(const Rows& array, Size first, Size count, Size inputs, Size reach, Buffer copy, const char** rows) {
  Size row_bytes = array.row_bytes(), beyond = row_bytes * reach / inputs - row_bytes;
  const char* start = array.at(first);
  if (beyond > (array.count - first - count) * row_bytes) {
    start = static_cast<char*>(std::memcpy(scratch(copy, count * row_bytes + beyond), start, count * row_bytes));
  }
  for (int o = 0; o < kBlockRows; o++) rows[o] = start + min(o, count - 1) * row_bytes;
}

INLINE void prefetch(const char* from, Size bytes) {
  for (Size done = 0; done < bytes; done += 64) __builtin_prefetch(from + done, 0, 2);
}

// How a method reads weights.
struct Reading {
  Size reach;  // The inputs that it reads of each row, which may be more than there are.
  float zero;  // The code that it takes for 0, where there are offsets.
};

// Points `block` at `count` outputs, repeating the last to fill it, and widens their scales and rests to float32.
void select_outputs(const Matmul& matmul, const Projection& projection, Size expert, Size first, Size count,
                    Reading reading, Block& block) {
  Size row = expert * matmul.out.length + first, inputs = matmul.x.length;
  block.row_bytes = projection.weights.row_bytes();
  point_at_rows(projection.weights, row, count, inputs, reading.reach, Buffer::last_words, block.rows);
  if (projection.high_bits.data) {
    point_at_rows(projection.high_bits, row, count, inputs, reading.reach, Buffer::last_high_bits, block.high_bits);
  }
  const Rows &scales = projection.scales, &offsets = projection.offsets;
  if (!scales.data) return;

  Size height = matmul.block_outputs, first_row = first / height;
  Size total = ((first + count - 1) / height + 1 - first_row) * scales.length, vectors = total / kLanes + 2;
  auto* wide = static_cast<Floats*>(scratch(Buffer::scales, 2 * vectors * sizeof(Floats)));
  Size of_scales = expert * ceil_div(matmul.out.length, height) + first_row;
  prefetch(scales.at(of_scales + block.rows_ahead / height), total * bits_of(scales.type) / 8);
  for_each_widened(scales, of_scales, total, [&](Size i, Floats values) { wide[i] = values; });
  if (offsets.data) {
    prefetch(offsets.at(of_scales + block.rows_ahead), total * bits_of(offsets.type) / 8);
    bool are_zero_points = offsets.type == Type::u8;
    for_each_widened(offsets, of_scales, total, [&](Size i, Floats given) {
      wide[vectors + i] = are_zero_points ? wide[i] * (reading.zero - given) : wide[i] * reading.zero + given;
    });
  }
  block.to_rests = vectors * kLanes;
  const float* own = reinterpret_cast<float*>(wide);
  for (Size o = 0, next_row_at = (first_row + 1) * height - first; o < kBlockRows; o++) {
    if (o == next_row_at && o < count) own += scales.length, next_row_at += height;
    block.scales[o] = own;
  }
}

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
  if constexpr (F::kPaired) {  // The activations are already in these pairs.
    for (Size done = 0, bytes = from.row_bytes(); done < bytes; done += kStepBytes) {
      *reinterpret_cast<Floats*>(to.at(to_row, done / 4)) = load<Floats>(row + done, bytes - done);
    }
    return;
  }
  Size item_bytes = bits_of(from.type) / 8;
  for (Size step = 0; step * F::kParts * kLanes < from.length; step++) {
    Floats parts[F::kParts] = {};
    UNROLL for (int p = 0; p < F::kParts; p++) {
      Size column = (step * F::kParts + p) * kLanes;
      if (column < from.length) parts[p] = widen(from.type, row + column * item_bytes, from.length - column);
    }
    deal<F::kParts>(parts);
    std::memcpy(to.at(to_row, step * F::kParts * kLanes), parts, sizeof parts);
  }
}

}  // namespace
}  // namespace moe_jax
