// What attention's handlers ask of its vector code.
#pragma once

#include "../kernels.h"

namespace moe_jax {

struct Attention {
  Rows queries, out;  // [tokens * heads, dim]
  Rows keys, values;  // [cache rows * kv_heads, dim]. Only the first `out.length` lanes of a value are used.
  const float* sinks;
  Size heads, kv_heads, page_size, window;
  float scale;
};

// Consecutive queries of one sequence, which attend to the keys of one KV head. Their heads make about this many rows.
constexpr Size kAttentionRows = 96;
struct QueryBlock {
  Size first_token, first_position, count, kv_head;
  const std::int32_t* pages;
  const std::int32_t* chosen;  // If not null, the only positions that are attended to.
  Size num_chosen;
};

struct AttentionKernels {
  void (*attend)(const Attention&, const QueryBlock&);
};

}  // namespace moe_jax
