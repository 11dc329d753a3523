// The norms of heads, RoPE and the cache write, for one token. A head is rounded once, when it is stored.
#pragma once

#include "numbers.h"

namespace moe_jax {
namespace {
namespace attending {

INLINE float sum_of_lanes(Floats x) {
  float sum = 0;
  UNROLL for (int lane = 0; lane < kLanes; lane++) sum += x[lane];
  return sum;
}

// In place. `weight` and `bias` are float32, and `bias` may be null.
void norm_head(float* head, Size lanes, const Floats* weight, const Floats* bias, float eps) {
  auto part = [&](Size lane) { return load<Floats>(head + lane, 4 * (lanes - lane)); };
  if (bias) {
    Floats sum = {};
    for (Size lane = 0; lane < lanes; lane += kLanes) sum += part(lane);
    float mean = sum_of_lanes(sum) / lanes;
    for (Size lane = 0; lane < lanes; lane += kLanes) store(head + lane, part(lane) - mean, 4 * (lanes - lane));
  }
  Floats squares = {};
  for (Size lane = 0; lane < lanes; lane += kLanes) squares += part(lane) * part(lane);
  float factor = 1 / __builtin_sqrtf(sum_of_lanes(squares) / lanes + eps);
  for (Size lane = 0; lane < lanes; lane += kLanes) {
    Floats normed = part(lane) * factor * weight[lane / kLanes];
    store(head + lane, bias ? normed + bias[lane / kLanes] : normed, 4 * (lanes - lane));
  }
}

// In place. `turns` has the pairs' cosines and then their sines, and `spare` has room for as many numbers.
void turn_head(float* head, Size pairs, const float* turns, bool interleaved, float* spare) {
  const float* from = head;
  if (interleaved) {
    for (Size i = 0; i < pairs; i++) spare[i] = head[2 * i], spare[pairs + i] = head[2 * i + 1];
    from = spare;
  }
  for (Size i = 0; i < pairs; i += kLanes) {
    Size bytes = 4 * (pairs - i);
    Floats first = load<Floats>(from + i, bytes), second = load<Floats>(from + pairs + i, bytes);
    Floats cosine = load<Floats>(turns + i, bytes), sine = load<Floats>(turns + pairs + i, bytes);
    store(head + i, first * cosine - second * sine, bytes);
    store(head + pairs + i, second * cosine + first * sine, bytes);
  }
}

void finish_heads(const Heads& heads, Size token, Size place) {
  const Rows &x = heads.x, &weight = heads.weight, &bias = heads.bias, &turns = heads.turns;
  if (!weight.data && !turns.data && x.type == heads.out.type) {
    std::memcpy(heads.out.at(place * heads.count), x.at(token * heads.count), heads.count * x.row_bytes());
    return;
  }
  Size vectors = vectors_for<false>(x.length);
  auto* wide = static_cast<Floats*>(scratch(Buffer::attention, 4 * vectors * kVectorBytes));
  Floats *wide_weight = wide + vectors, *wide_bias = bias.data ? wide + 2 * vectors : nullptr;
  auto *head = reinterpret_cast<float*>(wide), *spare = reinterpret_cast<float*>(wide + 3 * vectors);
  if (weight.data) copy_row<false>(weight, 0, wide_weight);
  if (bias.data) copy_row<false>(bias, 0, wide_bias);
  for (Size i = 0; i < heads.count; i++) {
    copy_row<false>(x, token * heads.count + i, wide);
    if (weight.data) norm_head(head, weight.length, wide_weight, wide_bias, heads.eps);
    if (turns.data) {
      auto* own = reinterpret_cast<const float*>(turns.at(token));
      turn_head(head + heads.first_turned, turns.length / 2, own, heads.interleaved, spare);
    }
    store_row(heads.out, place * heads.count + i, head);
  }
}

}  // namespace attending
}  // namespace
}  // namespace moe_jax
