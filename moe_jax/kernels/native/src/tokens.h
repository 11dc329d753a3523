// What is done to one token's row between the matmuls: the sum of its experts' results, and the residual sum and norm.
#pragma once

#include "formats.h"

namespace moe_jax {
namespace {

void combine(const Rows& rows, const std::int32_t* row, const float* weights, Size k, const Rows& out, Size token) {
  Size vectors = ceil_div(out.length, kLanes);
  auto* totals = static_cast<Floats*>(scratch(Buffer::activations, vectors * sizeof(Floats)));
  std::memset(totals, 0, vectors * sizeof(Floats));
  for (Size pair = token * k; pair < (token + 1) * k; pair++) {
    if (row[pair] < 0 || row[pair] >= rows.count) continue;
    float weight = weights[pair];
    for_each_widened(rows, row[pair], out.length, [&](Size i, Floats values) { totals[i] += weight * values; });
  }
  for (Size i = 0; i < vectors; i++) narrow(out.type, out.at(token, i * kLanes), totals[i], out.length - i * kLanes);
}

void add_and_norm(const AddNorm& given, Size token) {
  Size length = given.stream.length, vectors = ceil_div(length, kLanes);
  auto* wide = static_cast<Floats*>(scratch(Buffer::activations, vectors * sizeof(Floats)));
  auto write = [&, length](const Rows& to) {
    Type type = to.type;
    char* row = to.at(token);
    for (Size i = 0; i < vectors; i++) narrow(type, row + i * kLanes * bits_of(type) / 8, wide[i], length - i * kLanes);
  };
  float scale = given.scale;
  for_each_widened(given.stream, token, length, [&](Size i, Floats values) { wide[i] = values; });
  for_each_widened(given.update, token, length, [&](Size i, Floats values) { wide[i] += scale * values; });
  write(given.total);

  Floats squares = {};  // Of the total as it was rounded.
  for_each_widened(given.total, token, length, [&](Size i, Floats values) { wide[i] = values, squares += values * values; });
  float sum = 0;
  UNROLL for (int lane = 0; lane < kLanes; lane++) sum += squares[lane];
  float factor = 1 / __builtin_sqrtf(sum / length + given.eps);
  for_each_widened(given.weight, 0, length, [&](Size i, Floats values) { wide[i] = wide[i] * factor * values; });
  write(given.normed);
}

}  // namespace
}  // namespace moe_jax
