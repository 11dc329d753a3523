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

// `kBlockRows` rows of an array, all of which may be read.
struct Strided {
  const char* data = nullptr;
  Size stride = 0;

  INLINE const char* at(Size row) const { return data + row * stride; }
};

// Some outputs of one projection. A weight is `scale * (code - zero) + rest`, where its method chooses `zero`. If there
// are fewer than `kBlockRows` outputs, the other rows may hold anything.
struct Block {
  Strided words, high_bits;
  Size rows_ahead = 0;  // To the block that will be read next, whose weights are fetched meanwhile.

  // Scales and rests are read where they lie if they have this 16-bit type. With float32, they have been widened.
  Type scale_type = Type::f32;
  Strided stored_scales, stored_rests;
  const float* scales[kBlockRows];
  Size to_rests;  // From a widened scale.
  const StepScales* step_scales;

  // A stream fetches so many rows ahead: about 4 KiB, which hides the memory's latency and stays in the L1 cache.
  int lead() const {
    int rows = kBlockRows;
    while (rows > 4 && rows * words.stride > 6 << 10) rows /= 2;
    return rows;
  }
  // The row that is read in this place, counting on into the next block.
  Size in_reading_order(int place) const { return place < kBlockRows ? place : place - kBlockRows + rows_ahead; }

  Size steps() const { return ceil_div(words.stride, kStepBytes); }
  // The step takes `bytes` of the row's words, since the last may be short.
  template <class F>
  INLINE Codes codes_of(int row, Size step, Size bytes = kStepBytes) const {
    Codes codes{load<Words>(words.at(row) + step * kStepBytes, bytes), {}};
    if constexpr (F::kHighBits) {
      using High = std::conditional_t<F::kHighBits == 1, Bytes, Halves>;
      codes.high = extend(load<High>(high_bits.at(row) + step * sizeof(High), bytes / 4 * F::kHighBits));
    }
    return codes;
  }
  INLINE Floats widened_scales(int row, Size step, bool rests = false) const {
    return permute(load<Floats>(scales[row] + rests * to_rests + step_scales[step].first), step_scales[step].lanes);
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

// The rows from `first` on, of which `reach` bytes each will be read. If that would leave the array, a copy.
Strided rows_from(const Rows& array, Size first, Size reach, Buffer copy) {
  Size stride = array.row_bytes(), needed = (kBlockRows - 1) * stride + reach, there = (array.count - first) * stride;
  if (!array.data || needed <= there) return {array.data ? array.at(first) : nullptr, stride};
  return {static_cast<char*>(std::memcpy(scratch(copy, needed), array.at(first), there)), stride};
}

// How a method reads weights.
struct Reading {
  Size reach;     // The inputs that it reads of each row, which may be more than there are.
  Size per_lane;  // The inputs that a lane of its scales is for.
  float zero;     // The code that it takes for 0, where there are offsets.
  bool may_read_stored_scales;
};

// Whether a projection's scales and rests are already what a method needs, but for their width.
bool reads_stored_scales(const Matmul& matmul, const Projection& projection, Reading reading) {
  Type type = projection.scales.type;
  bool offsets_are_rests = !projection.offsets.data || (projection.offsets.type == type && reading.zero == 0);
  return reading.may_read_stored_scales && bits_of(type) == 16 && offsets_are_rests && matmul.block_outputs == 1 &&
         matmul.block_inputs == reading.per_lane;
}

// Widens to float32 the scales and rests of `count` outputs. The block's other rows get the last one's.
void widen_scales(const Matmul& matmul, const Projection& projection, Size expert, Size first, Size count, float zero,
                  Block& block) {
  const Rows &scales = projection.scales, &offsets = projection.offsets;
  Size height = matmul.block_outputs, first_row = first / height;
  Size total = ((first + count - 1) / height + 1 - first_row) * scales.length;
  Size vectors = kBlockRows * scales.length / kLanes + 1;
  auto* wide = static_cast<Floats*>(scratch(Buffer::scales, 2 * vectors * sizeof(Floats)));
  Size row = expert * ceil_div(matmul.out.length, height) + first_row;
  prefetch(scales.at(row + block.rows_ahead / height), total * bits_of(scales.type) / 8);
  for_each_widened(scales, row, total, [&](Size i, Floats values) { wide[i] = values; });
  if (offsets.data) {
    prefetch(offsets.at(row + block.rows_ahead), total * bits_of(offsets.type) / 8);
    bool are_zero_points = offsets.type == Type::u8;
    for_each_widened(offsets, row, total, [&](Size i, Floats given) {
      wide[vectors + i] = are_zero_points ? wide[i] * (zero - given) : wide[i] * zero + given;
    });
  }
  block.to_rests = vectors * kLanes;
  const float* own = reinterpret_cast<float*>(wide);
  for (Size o = 0, next_row_at = (first_row + 1) * height - first; o < kBlockRows; o++) {
    if (o == next_row_at && o < count) own += scales.length, next_row_at += height;
    block.scales[o] = own;
  }
}

// Points `block` at `count` outputs.
void select_outputs(const Matmul& matmul, const Projection& projection, Size expert, Size first, Size count,
                    Reading reading, Block& block) {
  Size row = expert * matmul.out.length + first;
  Type codes = projection.weights.type;
  block.words = rows_from(projection.weights, row, reading.reach * bits_of(codes) / 8, Buffer::last_words);
  block.high_bits = rows_from(projection.high_bits, row, reading.reach * high_bits_of(codes) / 8, Buffer::last_high_bits);
  if (reads_stored_scales(matmul, projection, reading)) {
    Size reach = 2 * reading.reach / reading.per_lane;
    block.scale_type = projection.scales.type;
    block.stored_scales = rows_from(projection.scales, row, reach, Buffer::scales);
    block.stored_rests = rows_from(projection.offsets, row, reach, Buffer::last_offsets);
  } else if (projection.scales.data) {
    widen_scales(matmul, projection, expert, first, count, reading.zero, block);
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
