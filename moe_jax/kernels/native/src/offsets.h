// What the offsets or zero points of integer weights add to a product.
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

// Adds to `out[row]` what `count` outputs lack. `block` has their scales, which follow each other: blocks of weights
// with offsets are one row high.
void add_offsets(const Projection& projection, Size first_row, Size count, const Block& block, const Arranged& sums,
                 Floats (*out)[2]) {
  const Rows& offsets = projection.offsets;
  Type codes = projection.weights.type;
  float middle = codes == Type::int8 ? 128 : codes == Type::int6 ? 32 : codes == Type::int5 ? 16 : 8;
  Size total = count * offsets.length, item_bytes = bits_of(offsets.type) / 8;
  const char* from = offsets.at(first_row);
  auto* rests = static_cast<Floats*>(scratch(Buffer::offsets, 4 * (total + kLanes)));
  for (Size i = 0; i < total; i += kLanes) {
    __builtin_prefetch(from + (total + i) * item_bytes);
    Floats scales = load<Floats>(block.scales[0] + i), given = widen(offsets.type, from + i * item_bytes, total - i);
    rests[i / kLanes] = offsets.type == Type::u8 ? scales * (middle - given) : scales * middle + given;
  }
  Block of_rests;
  of_rests.row_bytes = 4 * offsets.length;
  for (int o = 0; o < kBlockRows; o++) {
    of_rests.rows[o] = reinterpret_cast<char*>(rests) + min(o, count - 1) * of_rests.row_bytes;
  }
  Floats lacking[kMaxGroupRows][2];
  if (sums.count <= most_streamed_rows(false)) stream<Float32>(of_rests, sums, lacking);
  else through_panels<Float32>(of_rests, sums, lacking);
  for (Size i = 0; i < 2 * sums.count; i++) out[i / 2][i % 2] += lacking[i / 2][i % 2];
}

}  // namespace
}  // namespace moe_jax
