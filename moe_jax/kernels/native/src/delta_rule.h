// The rule of linear attention for one head, a token at a time. `kernels/gated_delta` in Python explains it.
#pragma once

#include "formats.h"

namespace moe_jax {
namespace {

// One token's inputs in float32.
struct DeltaToken {
  const float *query, *key, *decay;
  const float* beta;  // Or null.
  const Floats* values;
  Floats* out;
  Size key_dim, value_dim;
};

// Updates and reads `kVectors` of the memory's columns, from vector `first` on. Only the last may be cut short.
template <int kVectors>
INLINE void update_columns(const DeltaToken& token, float* memory, Size first) {
  const Size bytes = kVectors > 1 ? Size{sizeof(Floats)} : 4 * (token.value_dim - first * kLanes);
  float* columns = memory + first * kLanes;
  Floats added[kVectors], out[kVectors] = {};
  UNROLL for (int v = 0; v < kVectors; v++) added[v] = token.values[first + v];
  if (token.beta) {
    for (Size i = 0; i < token.key_dim; i++) {
      float weight = token.key[i] * token.decay[i];
      const float* row = columns + i * token.value_dim;
      UNROLL for (int v = 0; v < kVectors; v++) added[v] -= weight * load<Floats>(row + v * kLanes, bytes);
    }
    UNROLL for (int v = 0; v < kVectors; v++) added[v] *= *token.beta;
  }
  for (Size i = 0; i < token.key_dim; i++) {
    float decay = token.decay[i], key = token.key[i], query = token.query[i];
    float* row = columns + i * token.value_dim;
    UNROLL for (int v = 0; v < kVectors; v++) {
      Floats updated = decay * load<Floats>(row + v * kLanes, bytes) + key * added[v];
      store(row + v * kLanes, updated, bytes);
      out[v] += query * updated;
    }
  }
  UNROLL for (int v = 0; v < kVectors; v++) token.out[first + v] = out[v];
}

void update_memory(const DeltaRule& rule, float* memory, Size row, Size count) {
  constexpr int kAtOnce = 4;
  Size key_dim = rule.keys.length, value_dim = rule.values.length;
  Size key_vectors = ceil_div(key_dim, kLanes), value_vectors = ceil_div(value_dim, kLanes);
  auto* query = static_cast<Floats*>(scratch(Buffer::attention, (3 * key_vectors + 2 * value_vectors) * sizeof(Floats)));
  Floats *key = query + key_vectors, *decay = key + key_vectors, *values = decay + key_vectors;
  auto numbers = [](const Floats* vectors) { return reinterpret_cast<const float*>(vectors); };
  DeltaToken token{numbers(query), numbers(key), numbers(decay), nullptr, values, values + value_vectors, key_dim,
                   value_dim};
  for (; count--; row += rule.heads) {
    for_each_widened(rule.queries, row, key_dim, [&](Size i, Floats x) { query[i] = x; });
    for_each_widened(rule.keys, row, key_dim, [&](Size i, Floats x) { key[i] = x; });
    for_each_widened(rule.values, row, value_dim, [&](Size i, Floats x) { values[i] = x; });
    if (rule.log_decays.length > 1) {
      for_each_widened(rule.log_decays, row, key_dim, [&](Size i, Floats x) { decay[i] = exp(x); });
    } else {
      Floats shared = exp(splat(load<float>(rule.log_decays.at(row))));
      for (Size i = 0; i < key_vectors; i++) decay[i] = shared;
    }
    if (rule.betas.data) token.beta = reinterpret_cast<const float*>(rule.betas.at(row));

    Size first = 0;
    for (; (first + kAtOnce) * kLanes <= value_dim; first += kAtOnce) update_columns<kAtOnce>(token, memory, first);
    for (; first < value_vectors; first++) update_columns<1>(token, memory, first);
    for (Size i = 0; i < value_vectors; i++) {
      narrow(rule.out.type, rule.out.at(row, i * kLanes), token.out[i], value_dim - i * kLanes);
    }
  }
}

}  // namespace
}  // namespace moe_jax
