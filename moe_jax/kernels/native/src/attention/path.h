// Attention's vector code, for the instruction set that is being compiled.
#pragma once

#include "heads.h"
#include "streamed.h"
#include "tiled.h"

namespace moe_jax {
namespace {
namespace attending {

// Adds the partial results in their order, onto the first.
void merge_partials(const Attention& attention, const QueryBlock& block, float* partials, Size count) {
  Size own_rows = block.count * attention.sharing(), rows = block.kv_heads * own_rows;
  Size vectors = ceil_div(attention.out.length, kLanes);
  Partial partial = Partial::of(attention, partials);
  for (Size row = 0; row < rows; row++) {
    Size place = place_of(attention, block, row / own_rows, row % own_rows);
    float peak = partial.peak(row), total = count > 1 ? 0 : partial.total(row);
    for (Size at = rows + row; at < count * rows; at += rows) peak = partial.peak(at) > peak ? partial.peak(at) : peak;
    auto* sum = reinterpret_cast<Floats*>(partial.sum(row));
    for (Size i = 0, at = row; i < count && count > 1; i++, at += rows) {
      float share = exp(splat((partial.peak(at) - peak) * attention.scale))[0];
      total += share * partial.total(at);
      auto* own = reinterpret_cast<const Floats*>(partial.sum(at));
      for (Size v = 0; v < vectors; v++) sum[v] = i ? own[v] * share + sum[v] : own[v] * share;
    }
    if (const Rows& sinks = attention.sinks; sinks.data) {  // A sink is one more key, which has no value.
      total += __builtin_expf(widen(sinks.type, sinks.at(0, place % attention.heads), 1)[0] - peak * attention.scale);
    }
    if (attention.lse) attention.lse[place] = peak * attention.scale + __builtin_logf(total);
    float factor = total == 0 ? 0 : 1 / total;
    for (Size v = 0; v < vectors; v++) sum[v] *= factor;
    store_row(attention.out, place, partial.sum(row));
  }
}

void attend(const Attention& attention, const QueryBlock& block, Size first, Size end, float* kept) {
  Size rows = block.count * attention.sharing();
  Partial partial = Partial::of(attention, kept);
  if (!kept) partial.data = static_cast<float*>(scratch(Buffer::partial, 4 * partial.floats(block.kv_heads * rows)));
  (rows <= kMostStreamedRows ? streamed::attend : tiled::attend)(attention, block, first, end, partial);
  if (!kept) merge_partials(attention, block, partial.data, 1);
}

}  // namespace attending

constexpr AttentionKernels kAttention = {attending::attend, attending::merge_partials, attending::finish_heads};

}  // namespace
}  // namespace moe_jax
