// What the offsets or zero points of integer weights add to a product of floats.
//
// A weight is `scale * (code - middle)`, which the other kernels multiply, plus a `rest` that its whole group shares.
// So a product lacks only each group's rest times the sum of that group's activations. That is a small float32 matmul.
#pragma once

#include "panel.h"
#include "stream.h"

namespace moe_jax {
namespace {

// For each row of the group, the sums of its activations by the weights' groups.
Arranged sum_groups(const Matmul& matmul, const Group& group) {
  Size groups = matmul.projections[0].offsets.length, item_bytes = bits_of(matmul.x.type) / 8;
  Arranged sums{static_cast<float*>(scratch(Buffer::group_sums, Arranged::bytes(group.count, groups))), group.count};
  for (Size r = 0; r < group.count; r++) {
    const char* row = matmul.x.at(group.x_rows[r]);
    for (Size first = 0; first < groups; first += kLanes) {
      Floats totals[kLanes] = {};
      for (Size g = 0; g < kLanes; g++) {
        Size start = (first + g) * matmul.block_inputs, end = min(start + matmul.block_inputs, matmul.x.length);
        for (Size i = start; i < end; i += kLanes) totals[g] += widen(matmul.x.type, row + i * item_bytes, end - i);
      }
      *reinterpret_cast<Floats*>(sums.at(r, first)) = sum_each(totals);
    }
  }
  return sums;
}

// The code that the float kernels take for 0.
constexpr float middle_of(Type codes) {
  return codes == Type::int8 ? 128 : codes == Type::int6 ? 32 : codes == Type::int5 ? 16 : 8;
}

// Adds to `out[row]` what the block's outputs lack. Each has `groups` rests, which follow each other: blocks of
// weights with offsets are one row high.
void add_rests(const Block& block, Size groups, const Arranged& sums, Floats (*out)[2]) {
  Block of_rests;
  of_rests.words = {reinterpret_cast<const char*>(block.scales[0] + block.to_rests), 4 * groups};
  Floats lacking[kMaxGroupRows][2];
  if (sums.count <= most_streamed_rows(false)) stream<Float32>(of_rests, sums, lacking);
  else through_panels<Float32>(of_rests, sums, lacking);
  for (Size i = 0; i < 2 * sums.count; i++) out[i / 2][i % 2] += lacking[i / 2][i % 2];
}

}  // namespace
}  // namespace moe_jax
