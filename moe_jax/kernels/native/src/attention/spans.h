// What streamed and tiled attention share. Both take a block's keys a span at a time, with a running softmax.
#pragma once

#include "numbers.h"

namespace moe_jax {
namespace {
namespace attending {

constexpr Size kSpan = 128;
constexpr Size kLineBytes = 64;

// The row of `queries` and of `out` for a row of a block's KV head.
inline Size place_of(const Attention& attention, const QueryBlock& block, Size kv_head, Size row) {
  Size sharing = attention.sharing();
  return (block.first_token + row / sharing) * attention.heads + (block.first_kv_head + kv_head) * sharing +
         row % sharing;
}

// Fetches the rows [first, end) of a block's first KV head. They are too far apart for the CPU to foresee.
inline void prefetch_rows(const Attention& attention, const QueryBlock& block, const Rows& rows, Size first, Size end) {
  Size sharing = attention.sharing(), bytes = sharing * rows.row_bytes();
  for (Size query = first / sharing; query < min(ceil_div(end, sharing), block.count); query++) {
    const char* from = rows.at((block.first_token + query) * attention.heads + block.first_kv_head * sharing);
    for (Size at = 0; at < min(bytes, 4096); at += kLineBytes) __builtin_prefetch(from + at);
  }
}

// Keys that some query of a block sees. No other row of the cache is read, for it may hold anything.
struct Span {
  Size first, count;  // The first key's number.
  Size rows[kSpan];   // In `keys` and `values`, for the block's first KV head.

  // Takes keys from number `next` on, and moves that past them.
  void gather(const Attention& attention, const QueryBlock& block, Size& next, Size end) {
    Size page_size = attention.page_size, last = attention.keys.count / attention.kv_heads - 1, found = 0;
    Size earliest = attention.first_key(block.first_token, block.first_position);
    first = next;
    while (next < end && found < kSpan) {
      Size position = block.chosen ? block.chosen[next] : next;
      if (block.chosen && (position < earliest || position > block.first_position)) {
        next++;
        continue;
      }
      Size within = position % page_size, row = block.pages[position / page_size] * page_size + within;
      Size run = block.chosen ? 1 : min(page_size - within, min(end - next, kSpan - found));
      for (next += run; run; run--, row++) {
        rows[found++] = min(max(row, 0), last) * attention.kv_heads + block.first_kv_head;
      }
    }
    count = found;
  }

  // The addresses of `total` of its keys or values. The last is repeated if there are fewer, and must get no weight.
  void list(const Rows& cache, Size total, const char** to) const {
    const char* data = cache.data;
    for (Size i = 0, row_bytes = cache.row_bytes(); i < total; i++) to[i] = data + rows[min(i, count - 1)] * row_bytes;
  }
};

// The numbers of the first and the last key that each lane's query sees.
struct Sight {
  Ints first, last;

  // A lane past the block's rows is given the last row's.
  void set(int lane, const Attention& attention, const QueryBlock& block, Size row) {
    Size query = min(row / attention.sharing(), block.count - 1), position = block.first_position + query;
    first[lane] = block.chosen ? 0 : attention.first_key(block.first_token + query, position);
    last[lane] = block.chosen ? INT32_MAX : position;
  }

  // `key` counts from the span's start, and may be past its end.
  INLINE Floats hide(const Span& span, Ints key, Floats scores) const {
    Ints number = key + std::int32_t(span.first);
    return (key < std::int32_t(span.count)) & (number >= first) & (number <= last) ? scores : splat(-kInfinity);
  }
};

// Rows that will be needed soon. They are fetched a little at a time, while the multipliers are busy.
struct Prefetcher {
  static constexpr int kLines = 2;  // In one turn.
  const char *const *row, *const *end;
  Size row_bytes, offset = 0;

  // The turns that a row takes.
  static Size turns(Size row_bytes) { return ceil_div(row_bytes, kLines * kLineBytes); }

  INLINE void fetch(Size turns) {
    for (; turns && row < end; turns--) {
      UNROLL for (int i = 0; i < kLines; i++) __builtin_prefetch(*row + offset + i * kLineBytes);
      if ((offset += kLines * kLineBytes) >= row_bytes) row++, offset = 0;
    }
  }
};

// Shares out a thread's scratch memory: to each pointer, a number of vectors.
template <class... Items>
INLINE void share_scratch(std::pair<Items**, Size>... parts) {
  auto* next = static_cast<Floats*>(scratch(Buffer::attention, (parts.second + ...) * kVectorBytes));
  ((*parts.first = reinterpret_cast<Items*>(next), next += parts.second), ...);
}

}  // namespace attending
}  // namespace
}  // namespace moe_jax
