// What is done to one token's row between the matmuls: the sum of its experts' results, and the residual sum and norm.
#pragma once

#include "formats.h"

namespace moe_jax {
namespace {

void write_row(const Floats* values, const Rows& to, Size row) {
  Type type = to.type;
  char* start = to.at(row);
  for (Size done = 0, length = to.length; done < length; done += 2 * kLanes) {
    narrow_two(type, start + done * bits_of(type) / 8, values + done / kLanes, length - done);
  }
}

// Room for a row in float32, in an even number of vectors.
Floats* wide_row(Size length) { return static_cast<Floats*>(scratch(Buffer::activations, 4 * (length + 2 * kLanes))); }

void combine(const Rows& rows, const std::int32_t* row, const float* weights, Size k, const Rows& out, Size token) {
  auto is_routed = [&](Size pair) { return row[pair] >= 0 && row[pair] < rows.count; };
  for (Size pair = token * k; pair < (token + 1) * k; pair++) {
    if (is_routed(pair)) prefetch(rows.at(row[pair]), min(rows.row_bytes(), 512));  // The CPU then follows each.
  }
  Floats* totals = wide_row(out.length);
  std::memset(totals, 0, ceil_div(out.length, kLanes) * sizeof *totals);
  for (Size pair = token * k; pair < (token + 1) * k; pair++) {
    if (!is_routed(pair)) continue;
    float weight = weights[pair];
    for_each_widened(rows, row[pair], out.length, [&](Size i, Floats values) { totals[i] += weight * values; });
  }
  write_row(totals, out, token);
}

void add_and_norm(const AddNorm& given, Size token) {
  Size length = given.stream.length;
  Floats* wide = wide_row(length);
  float scale = given.scale;
  for_each_widened(given.stream, token, length, [&](Size i, Floats values) { wide[i] = values; });
  for_each_widened(given.update, token, length, [&](Size i, Floats values) { wide[i] += scale * values; });
  write_row(wide, given.total, token);

  Floats squares = {};  // Of the total as it was rounded.
  for_each_widened(given.total, token, length, [&](Size i, Floats total) {
    wide[i] = total, squares += total * total;
  });
  float sum = 0;
  UNROLL for (int lane = 0; lane < kLanes; lane++) sum += squares[lane];
  float factor = 1 / __builtin_sqrtf(sum / length + given.eps);
  for_each_widened(given.weight, 0, length, [&](Size i, Floats values) { wide[i] = wide[i] * factor * values; });
  write_row(wide, given.normed, token);
}

}  // namespace
}  // namespace moe_jax
