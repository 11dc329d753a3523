// What the handlers of attention and of the cache write ask of the vector code.
#pragma once

#include "../kernels.h"

namespace moe_jax {

constexpr Size round_up(Size a, Size b) { return ceil_div(a, b) * b; }

struct Attention {
  Rows queries, out;  // [tokens * heads, dim]
  Rows keys, values;  // [cache rows * kv_heads, dim], of one type. Only the first `out.length` of a value are used.
  Rows sinks;         // [1, heads]
  Size heads, kv_heads, page_size, window;
  float scale;  // Positive.
  const std::int32_t* first_keys = nullptr;  // With no cache, each token has its first key in place of a window.
  float* lse = nullptr;                      // Each row's log-sum-exp, if it is wanted.

  Size sharing() const { return heads / kv_heads; }
  Size first_key(Size token, Size position) const {
    Size first = first_keys ? first_keys[token] : window ? position - window + 1 : 0;
    return first < 0 ? 0 : first > position ? position : first;
  }
  // Whether the softmax's weights need only be as exact as bfloat16.
  bool is_rough() const { return queries.type == Type::bf16 && !lse; }
};

// Consecutive queries of one sequence, and some of the KV heads. A KV head's rows are the heads that share it, of one
// query after another.
struct QueryBlock {
  Size first_token, first_position, count, first_kv_head, kv_heads;
  const std::int32_t* pages;
  const std::int32_t* chosen;  // If not null, there is one query, and it sees only these positions.
};

// A block of up to this many rows for each KV head is streamed. One with more is tiled, and has a single KV head.
constexpr Size kMostStreamedRows = 32;

// A block's attention to some of its keys, for one KV head's rows after another's. A row has its weighted sum of
// values, then its largest score, and then the sum of its weights. The weights are relative to that score's.
struct Partial {
  float* data;  // Aligned for any vector.
  Size width;   // Of a sum of values, with padding.

  static Partial of(const Attention& attention, float* data) { return {data, round_up(attention.out.length, 64)}; }
  Size floats(Size rows) const { return rows * (width + 16); }
  float* sum(Size row) const { return data + floats(row); }
  float& peak(Size row) const { return sum(row)[width]; }
  float& total(Size row) const { return sum(row)[width + 1]; }
};

// A projection's result and what is still to be done to it, as `Heads` in Python.
struct Heads {
  Rows x, out;        // [tokens * heads, dim], and the same or [cache rows * heads, dim]
  Rows weight, bias;  // Of the norm, if there is one: [1, its lanes]. A norm with a bias is centred.
  Rows turns;         // Of RoPE, if there is any: [tokens, a cosine for each pair and then a sine], in float32.
  Size count, first_turned;
  bool interleaved, cached;
  float eps;
};

// Each function runs on one thread.
struct AttentionKernels {
  // Attends to the keys numbered [first, end): positions, or places in `chosen`. If `partial` is null, those are all of
  // the block's keys, and it writes the block's results.
  void (*attend)(const Attention&, const QueryBlock&, Size first, Size end, float* partial);
  // Writes a block's results from `count` partial ones that lie end to end.
  void (*merge)(const Attention&, const QueryBlock&, float* partials, Size count);
  // Norms and turns one token's heads, and stores them as token or cache row `place` of `out`.
  void (*finish_heads)(const Heads&, Size token, Size place);
};

}  // namespace moe_jax
