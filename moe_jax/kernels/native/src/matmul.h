// One expert's rows through a matmul, with its bias and activation; and the weighted sum of a token's results.
#pragma once

#include "fixed_point.h"
#include "offsets.h"
#include "panel.h"
#include "stream.h"

namespace moe_jax {
namespace {

INLINE Floats sigmoid(Floats x) { return 1 / (1 + exp(-x)); }

// The same functions as `ACTIVATIONS` in Python.
INLINE Floats activate(Activation activation, Floats gate, Floats up) {
  if (activation == Activation::silu) return gate * sigmoid(gate) * up;
  if (activation == Activation::gelu_tanh) {  // (1 + tanh(u)) / 2 is sigmoid(2u).
    return gate * sigmoid(1.5957691216f * (gate + 0.044715f * gate * gate * gate)) * up;
  }
  gate = min(gate, splat(7));
  return gate * sigmoid(1.702f * gate) * (min(max(up, splat(-7)), splat(7)) + 1);
}

// Words past the end of a row take its last scale.
const StepScales* locate_scales(Size row_bytes, Size words_per_scale) {
  Size steps = ceil_div(row_bytes, kStepBytes), scale = 0;
  auto* located = static_cast<StepScales*>(scratch(Buffer::scale_lanes, steps * sizeof(StepScales)));
  for (Size word = 0; word < steps * kLanes; word++) {
    if (word == (scale + 1) * words_per_scale && 4 * word < row_bytes) scale++;
    StepScales& step = located[word / kLanes];
    if (word % kLanes == 0) step.first = scale;
    step.lanes[word % kLanes] = scale - step.first;
  }
  return located;
}

// Points `block` at `count` outputs, repeating the last to fill it, and widens their scales to float32.
void select_outputs(const Matmul& matmul, const Projection& projection, Size expert, Size first, Size count,
                    Block& block) {
  const char* weights = projection.weights.at(expert * matmul.out.length + first);
  for (int o = 0; o < kBlockRows; o++) block.rows[o] = weights + min(o, count - 1) * block.row_bytes;
  if (const Rows& high = projection.high_bits; high.data) {
    for (int o = 0; o < kBlockRows; o++) {
      block.high_bits[o] = high.at(expert * matmul.out.length + first + min(o, count - 1));
    }
  }
  const Rows& scales = projection.scales;
  if (!scales.data) return;

  Size height = matmul.block_outputs, first_row = first / height;
  Size total = ((first + count - 1) / height + 1 - first_row) * scales.length, item_bytes = bits_of(scales.type) / 8;
  const char* from = scales.at(expert * ceil_div(matmul.out.length, height) + first_row);
  auto* wide = static_cast<Floats*>(scratch(Buffer::scales, 4 * (total + 2 * kLanes)));
  for (Size i = 0; i < total; i += kLanes) {
    __builtin_prefetch(from + (total + i) * item_bytes);
    wide[i / kLanes] = widen(scales.type, from + i * item_bytes, total - i);
  }
  const float* row = reinterpret_cast<float*>(wide);
  for (Size o = 0, next_row_at = (first_row + 1) * height - first; o < kBlockRows; o++) {
    if (o == next_row_at && o < count) row += scales.length, next_row_at += height;
    block.scales[o] = row;
  }
}

using Products = void (*)(const Block&, const Arranged&, Floats (*)[2]);

template <class F>
void multiply_as(Products products, const Matmul& matmul, const Group& group, Size first_output, Size end_output) {
  Arranged x{static_cast<float*>(scratch(Buffer::activations, Arranged::bytes(group.count, matmul.x.length))),
             group.count};
  for (Size r = 0; r < group.count; r++) arrange<F>(matmul.x, group.x_rows[r], x, r);
  Arranged group_sums = matmul.projections[0].offsets.data ? sum_groups(matmul, group) : Arranged{};
  Block block;
  block.row_bytes = matmul.projections[0].weights.row_bytes();
  if (F::kScaled) block.step_scales = locate_scales(block.row_bytes, matmul.block_inputs / F::kPerWord);

  bool gated = matmul.activation != Activation::none;
  float overall_scales[2] = {1, 1};
  for (int i = 0; i < 1 + gated; i++) {
    const Rows& scale = matmul.projections[i].overall_scale;
    if (scale.data) overall_scales[i] = load<float>(scale.at(group.expert));
  }
  for (Size first = first_output; first < end_output; first += kBlockRows) {
    Size count = min(kBlockRows, end_output - first);
    Floats sums[2][kMaxGroupRows][2];
    for (int i = 0; i < 1 + gated; i++) {
      select_outputs(matmul, matmul.projections[i], group.expert, first, count, block);
      products(block, x, sums[i]);
      if (group_sums.data) {
        add_offsets(matmul.projections[i], group.expert * matmul.out.length + first, count, block, group_sums, sums[i]);
      }
    }
    for (Size half = 0; half * kLanes < count; half++) {
      Size output = first + half * kLanes, left = end_output - output;
      Floats biases[2] = {};
      for (int i = 0; i < 1 + gated; i++) {
        const Rows& bias = matmul.projections[i].bias;
        if (bias.data) biases[i] = widen(bias.type, bias.at(group.expert, output), left);
      }
      for (Size r = 0; r < group.count; r++) {
        Floats result = sums[0][r][half] * overall_scales[0] + biases[0];
        if (gated) result = activate(matmul.activation, result, sums[1][r][half] * overall_scales[1] + biases[1]);
        narrow(matmul.out.type, matmul.out.at(group.out_rows[r], output), result, left);
      }
    }
  }
}

// Picks the format and the method for these types and this many rows.
void multiply(const Matmul& matmul, const Group& group, Size first_output, Size end_output) {
  Type weights = matmul.projections[0].weights.type, activations = matmul.x.type;
  bool few_rows = group.count <= most_streamed_rows(matmul.projections[0].scales.data);
  auto streamed = [&](auto format) {
    multiply_as<decltype(format)>(stream<decltype(format)>, matmul, group, first_output, end_output);
  };
  auto panelled = [&](auto format) {
    multiply_as<decltype(format)>(through_panels<decltype(format)>, matmul, group, first_output, end_output);
  };
  auto either = [&](auto format) { few_rows ? streamed(format) : panelled(format); };
  auto fastest = [&](auto format) {
#if defined(__AVX2__)
    if (few_rows && activations != Type::f32) return streamed(FixedPoint<decltype(format)>{});
#endif
#if defined(__AVX512BF16__)
    if (activations == Type::bf16) return panelled(Paired<decltype(format)>{});
#endif
    either(format);
  };
  if (weights == Type::int4) return fastest(Int4{});
  if (weights == Type::int5) return fastest(SplitInt<1>{});
  if (weights == Type::int6) return fastest(SplitInt<2>{});
  if (weights == Type::int8) return fastest(Int8{});
  if (weights == Type::iq4) return fastest(Iq4{});
  if (weights == Type::fp4) return fastest(Fp4{});
  if (weights == Type::fp8) return either(Fp8{});
  with_float_format(weights, activations, either);
}

void combine(const Rows& rows, const std::int32_t* row, const float* weights, Size k, const Rows& out, Size token) {
  for (Size column = 0; column < out.length; column += kLanes) {
    Floats total = {};
    for (Size pair = token * k; pair < (token + 1) * k; pair++) {
      if (row[pair] < 0 || row[pair] >= rows.count) continue;
      total += weights[pair] * widen(rows.type, rows.at(row[pair], column), out.length - column);
    }
    narrow(out.type, out.at(token, column), total, out.length - column);
  }
}

}  // namespace
}  // namespace moe_jax
