// One expert's rows through a matmul, with its bias and activation.
#pragma once

#include "../activation.h"
#include "by_input.h"
#include "integer.h"
#include "offsets.h"
#include "panel.h"
#include "stream.h"

namespace moe_jax {
namespace {

// Takes a share's outputs a block at a time. `products(block, sums)` multiplies its rows by one, in units of `unit`.
template <class Products>
void multiply_blocks(const Matmul& matmul, const Share& share, Reading reading, float unit, Products products) {
  const Group& group = share.group;
  Block block;
  if (matmul.projections[0].scales.data && !reads_stored_scales(matmul, matmul.projections[0], reading)) {
    block.step_scales = locate_scales(matmul, reading.per_lane, ceil_div(reading.reach, reading.per_lane * kLanes));
  }
  bool gated = matmul.activation.kind != Activation::Kind::none;
  float factors[2] = {unit, unit};
  for (int i = 0; i < 1 + gated; i++) {
    const Rows& scale = matmul.projections[i].overall_scale;
    if (scale.data) factors[i] *= load<float>(scale.at(group.expert));
  }
  for (Size first = share.first_output; first < share.end_output; first += kBlockRows) {
    Size count = min(kBlockRows, share.end_output - first);
    Floats sums[2][kMaxGroupRows][2];
    Size next = first + count < share.end_output ? group.expert * matmul.out.length + first + count : share.next_row;
    block.rows_ahead = next < 0 ? 0 : next - (group.expert * matmul.out.length + first);
    for (int i = 0; i < 1 + gated; i++) {
      select_outputs(matmul, matmul.projections[i], group.expert, first, count, reading, block);
      products(block, sums[i]);
    }
    Floats biases[2][2] = {};
    for (int i = 0; i < 2 * (1 + gated); i++) {
      const Rows& bias = matmul.projections[i / 2].bias;
      Size output = first + i % 2 * kLanes, left = first + count - output;
      if (bias.data && left > 0) biases[i / 2][i % 2] = widen(bias.type, bias.at(group.expert, output), left);
    }
    const Rows out = matmul.out;
    const Activation activation = matmul.activation;
    char* column = out.at(0, first);
    for (Size r = 0, rows = group.count, row_bytes = out.row_bytes(); r < rows; r++) {
      Floats results[2];
      UNROLL for (int half = 0; half < 2; half++) {
        results[half] = sums[0][r][half] * factors[0] + biases[0][half];
        if (!gated) continue;
        Floats up = sums[1][r][half] * factors[1] + biases[1][half];
        results[half] = activate(activation, results[half], up);
      }
      narrow_two(out.type, column + group.out_rows[r] * row_bytes, results, count);
    }
  }
}

// The code of one format, as plain functions, so that the code around them is compiled once for all formats.
struct FloatMethod {
  void (*arrange)(const Rows&, Size, const Arranged&, Size);
  void (*products)(const Block&, const Arranged&, Floats (*)[2]);
  Size per_word;
};

template <class F>
FloatMethod float_method(Size rows) {
  return {arrange<F>, rows <= most_streamed_rows(F::kScaled) ? stream<F> : through_panels<F>, F::kPerWord};
}

void multiply_floats(FloatMethod method, const Matmul& matmul, const Share& share) {
  const Group& group = share.group;
  const Projection& projection = matmul.projections[0];
  Size inputs = matmul.x.length;
  Arranged x{static_cast<float*>(scratch(Buffer::activations, Arranged::bytes(group.count, inputs))), group.count};
  for (Size r = 0; r < group.count && !share.has_the_same_rows; r++) method.arrange(matmul.x, group.x_rows[r], x, r);
  Arranged group_sums = projection.offsets.data ? sum_groups(matmul, group) : Arranged{};
  Reading reading{inputs, method.per_word, middle_of(projection.weights.type), false};
  multiply_blocks(matmul, share, reading, 1, [&](const Block& block, Floats (*sums)[2]) {
    method.products(block, x, sums);
    if (group_sums.data) add_rests(block, projection.offsets.length, group_sums, sums);
  });
}

#if defined(MOE_JAX_HAS_BYTE_DOTS)
struct ByteMethod {
  void (*products)(const Block&, const Rounded&, Floats (*)[2]);
  Rounding rounding;
  float zero, unit;
};

template <class F>
ByteMethod byte_method(bool halves, bool offsets, bool streamed) {
  using B = AsBytes<F>;
  constexpr int kZero = B::kSigned ? 128 : 0;
  constexpr int kLargest = kHasVnni ? 255 : B::kLargest;  // With VNNI, all formats have the same arithmetic.
  auto products = [&](auto with_offsets) {
    auto of = [&](auto a) { return streamed ? stream_bytes<F, decltype(a)> : multiply_repacked<F, decltype(a)>; };
    return halves ? of(Arithmetic<kLargest, true, with_offsets>{}) : of(Arithmetic<kLargest, false, with_offsets>{});
  };
  constexpr bool kMayHaveOffsets = !std::is_same_v<F, Fp4> && !std::is_same_v<F, Iq4>;
  Rounding rounding{F::kPerWord == 8, halves, offsets, B::kMiddle - kZero};
  return {offsets ? products(std::bool_constant<kMayHaveOffsets>{}) : products(std::false_type{}), rounding, kZero,
          B::kUnit};
}

// Returns false if these types or blocks have to be multiplied as floats.
bool multiply_bytes(const Matmul& matmul, const Share& share) {
  Size inputs = matmul.x.length, per_scale = matmul.block_inputs < inputs ? matmul.block_inputs : kCellInputs;
  if (matmul.x.type == Type::f32 || per_scale % (kCellInputs / 2)) return false;
  Rounded x{nullptr, share.group.count, ceil_div(inputs, kCellInputs)};
  ByteMethod (*make)(bool, bool, bool) = nullptr;
  switch (matmul.projections[0].weights.type) {
    case Type::int4: make = byte_method<Int4>; break;
    case Type::int5: make = byte_method<SplitInt<1>>; break;
    case Type::int6: make = byte_method<SplitInt<2>>; break;
    case Type::int8: make = byte_method<Int8>; break;
    case Type::iq4: make = byte_method<Iq4>; break;
    case Type::fp4: make = byte_method<Fp4>; break;
    default: return false;
  }
  Size halves = per_scale % kCellInputs ? 2 : 1;
  ByteMethod method = make(halves == 2, matmul.projections[0].offsets.data, x.is_streamed());
  x.data = static_cast<ActivationCells*>(scratch(Buffer::activations, x.size() * sizeof *x.data));
  if (!share.has_the_same_rows) round_rows(matmul.x, share.group, method.rounding, x);
  Reading reading{x.stretches() * kLanes * kCellInputs, kCellInputs / halves, method.zero, true};
  multiply_blocks(matmul, share, reading, method.unit,
                  [&](const Block& block, Floats (*sums)[2]) { method.products(block, x, sums); });
  return true;
}
#endif

// Picks the format and the method for these types and this many rows.
void multiply(const Matmul& matmul, const Share& share) {
  if (matmul.by_input) {
    auto as = [&](auto format) { multiply_by_input<decltype(format)>(matmul, share); };
    return with_float_format(matmul.projections[0].weights.type, matmul.x.type, as);
  }
#if defined(MOE_JAX_HAS_BYTE_DOTS)
  if (multiply_bytes(matmul, share)) return;
#endif
  auto as = [&](auto format) { multiply_floats(float_method<decltype(format)>(share.group.count), matmul, share); };
  switch (Type weights = matmul.projections[0].weights.type) {
    case Type::int4: return as(Int4{});
    case Type::int5: return as(SplitInt<1>{});
    case Type::int6: return as(SplitInt<2>{});
    case Type::int8: return as(Int8{});
    case Type::iq4: return as(Iq4{});
    case Type::fp4: return as(Fp4{});
    case Type::fp8: return as(Fp8{});
    default: return with_float_format(weights, matmul.x.type, as);
  }
}

}  // namespace
}  // namespace moe_jax
