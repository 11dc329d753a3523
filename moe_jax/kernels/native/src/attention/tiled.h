// Flash attention for many rows of one KV head, as in a prompt. Arithmetic is the limit, so each span of keys and
// values is copied once into the form that is multiplied, and serves every tile of rows.
//
// Each lane is a row. So the softmax never crosses lanes, and keys and values need no transposing: a number of theirs,
// or a pair, is broadcast to all lanes.
#pragma once

#include "spans.h"

namespace moe_jax {
namespace {
namespace tiled {

// The sums in registers: a tile's vectors of rows, by this many keys or numbers of a value.
constexpr int kTileVectors = 3, kAtOnce = kRegisters / 4;
constexpr Size kTileRows = kTileVectors * kLanes;
using Column = Floats[kTileVectors];

// A tile's softmax so far.
struct Running {
  Sight sight[kTileVectors];
  Column peak, total;
};

// A span's copy. In pairs, a word of a key has two of its numbers, and a word of values one number of two keys.
struct Copy {
  float *keys, *values;
  Size key_stride, value_stride;  // In words.
  Size depth, width;              // The words of a key, and the numbers of a value rounded up to `kAtOnce`.
};

// `sums[i] = the sum over k of columns[k] * numbers[i * apart + k * stride]`.
template <bool kPaired, int kVectors>
INLINE void multiply(const Column* columns, Size depth, const float* numbers, Size apart, Size stride,
                     Floats (&sums)[kAtOnce][kVectors]) {
  UNROLL for (int i = 0; i < kAtOnce; i++) {
    UNROLL for (int v = 0; v < kVectors; v++) sums[i][v] = Floats{};
  }
  const Column* end = columns + depth;
  do {
    UNROLL for (int i = 0; i < kAtOnce; i++) {
      Floats number = broadcast<kPaired>(numbers + i * apart);
      UNROLL for (int v = 0; v < kVectors; v++) sums[i][v] = multiply_add<kPaired>((*columns)[v], number, sums[i][v]);
    }
    numbers += stride;
  } while (++columns < end);
}

// Turns scores into weights in place, or into half as many pairs of them, and adds those to `total`.
template <bool kPaired, bool kPrecise, int kVectors>
INLINE void soften(Column* scores, Size count, float log2_scale, const Floats* peak, Floats* total) {
  for (Size key = 0; key < count; key += 2) {
    UNROLL for (int v = 0; v < kVectors; v++) {
      Floats even = power_of_two<kPrecise>((scores[key][v] - peak[v]) * log2_scale);
      Floats odd = power_of_two<kPrecise>((scores[key + 1][v] - peak[v]) * log2_scale);
      if (kPaired) total[v] = add_pairs(scores[key / 2][v] = top_halves(even, odd), total[v]);
      else total[v] += (scores[key][v] = even) + (scores[key + 1][v] = odd);
    }
  }
}

// Adds a span to a tile's softmax and to its sums of values. Keys that none of its rows sees are skipped.
template <bool kPaired, int kVectors>
__attribute__((noinline)) void add_span(const Attention& attention, const Span& span, const Copy& copy,
                                        const Column* queries, Running& running, Column* mixed, Prefetcher ahead, Size turns) {
  const Sight &top = running.sight[0], &bottom = running.sight[kVectors - 1];
  Size first = max(0, top.first[0] - span.first) / kAtOnce * kAtOnce;
  Size end = min(span.count, bottom.last[kLanes - 1] - span.first + 1);
  if (first >= end) return;
  Size all_see_from = bottom.first[kLanes - 1] - span.first, all_see_until = min(span.count, top.last[0] - span.first + 1);

  Column scores[kSpan];
  Floats sums[kAtOnce][kVectors], peak[kVectors], decay[kVectors], total[kVectors];
  UNROLL for (int v = 0; v < kVectors; v++) peak[v] = running.peak[v];
  for (Size key = first; key < end; key += kAtOnce) {
    ahead.fetch(turns);
    multiply<kPaired>(queries, copy.depth, copy.keys + key * copy.key_stride, copy.key_stride, 1, sums);
    Column* own = scores + (key - first);
    UNROLL for (int i = 0; i < kAtOnce; i++) {
      UNROLL for (int v = 0; v < kVectors; v++) own[i][v] = sums[i][v];
    }
    if (key < all_see_from || key + kAtOnce > all_see_until) {
      for (int i = 0; i < kAtOnce; i++) {
        UNROLL for (int v = 0; v < kVectors; v++) {
          peak[v] = max(peak[v], own[i][v] = running.sight[v].hide(span, Ints{} + std::int32_t(key + i), own[i][v]));
        }
      }
    } else {
      UNROLL for (int i = 0; i < kAtOnce; i++) {
        UNROLL for (int v = 0; v < kVectors; v++) peak[v] = max(peak[v], sums[i][v]);
      }
    }
  }

  Size count = round_up(end - first, 2);
  float log2_scale = attention.scale * kLog2E;
  UNROLL for (int v = 0; v < kVectors; v++) total[v] = Floats{};
  if (kPaired || attention.out.type == Type::bf16) soften<kPaired, false, kVectors>(scores, count, log2_scale, peak, total);
  else soften<false, true, kVectors>(scores, count, log2_scale, peak, total);
  UNROLL for (int v = 0; v < kVectors; v++) {
    decay[v] = power_of_two<true>((running.peak[v] - peak[v]) * log2_scale);
    running.peak[v] = peak[v], running.total[v] = running.total[v] * decay[v] + total[v];
  }

  const float* values = copy.values + (first >> kPaired) * copy.value_stride;
  for (Size number = 0; number < copy.width; number += kAtOnce) {
    multiply<kPaired>(scores, count >> kPaired, values + number, 1, copy.value_stride, sums);
    UNROLL for (int i = 0; i < kAtOnce; i++) {
      UNROLL for (int v = 0; v < kVectors; v++) mixed[number + i][v] = mixed[number + i][v] * decay[v] + sums[i][v];
    }
  }
}

// Keys and values past the span's end, up to a multiple of `kAtOnce`, are zeros.
template <bool kPaired>
void copy_span(const Attention& attention, const Span& span, const Copy& copy, Floats* spare) {
  auto copy_row = [&](const Rows& cache, Size key, Size length, void* to, Size vectors) __attribute__((always_inline)) {
    const char* from = cache.at(span.rows[min(key, span.count - 1)]);
    copy_as<kPaired>(cache.type, from, key < span.count ? length : 0, static_cast<Floats*>(to), vectors);
  };
  Size width = attention.out.length, vectors = ceil_div(width, kLanes << kPaired);
  for (Size key = 0; key < round_up(span.count, kAtOnce); key++) {
    copy_row(attention.keys, key, attention.keys.length, copy.keys + key * copy.key_stride, ceil_div(copy.depth, kLanes));
    auto* to = reinterpret_cast<Floats*>(copy.values + (key >> kPaired) * copy.value_stride);
    copy_row(attention.values, key, width, kPaired ? spare + key % 2 * vectors : to, vectors);
    if (!kPaired || key % 2 == 0) continue;
    auto *even = reinterpret_cast<const Halves*>(spare), *odd = even + 2 * vectors;
    for (Size i = 0; i < 2 * vectors; i++) {
      to[i] = Floats(extend(load<Halves>(even + i)) | extend(load<Halves>(odd + i)) << 16);
    }
  }
}

// `to[i * to_stride]` gets lane `i` of each of `kLanes` vectors that are `from_stride` apart, for `i` below `count`.
__attribute__((noinline)) void transpose_into(const Floats* from, Size from_stride, Floats* to, Size to_stride, Size count) {
  Floats square[kLanes];
  UNROLL for (int i = 0; i < kLanes; i++) square[i] = from[i * from_stride];
  transpose(square);
  UNROLL for (int i = 0; i < kLanes; i++) {
    if (i < count) to[i * to_stride] = square[i];
  }
}

template <bool kPaired>
void attend_as(const Attention& attention, const QueryBlock& block, Size next, Size end, const Partial& partial) {
  constexpr Size kLineVectors = kLineBytes / kVectorBytes;
  Size dim = attention.keys.length, rows = block.count * attention.sharing(), tiles = ceil_div(rows, kTileRows);
  Size depth = ceil_div(dim, 1 << kPaired), steps = ceil_div(depth, kLanes), vectors = ceil_div(attention.out.length, kLanes);
  // Values are read down their columns. An odd number of lines between rows spreads those over the L1 cache's sets.
  Size value_vectors = (ceil_div(round_up(vectors, 2), kLineVectors) | 1) * kLineVectors;
  Size query_columns = steps * kLanes, mixed_columns = round_up(vectors * kLanes, kAtOnce);

  Size each = (query_columns + mixed_columns) * kTileVectors + sizeof(Running) / kVectorBytes;
  Size spares = max(kLanes * steps, value_vectors), copied = kSpan * steps + (kSpan >> kPaired) * value_vectors;
  Carver memory{static_cast<Floats*>(scratch(Buffer::attention, (tiles * each + copied + spares) * kVectorBytes))};
  Copy copy{memory.take<float>(kSpan * steps), memory.take<float>((kSpan >> kPaired) * value_vectors), steps * kLanes,
            value_vectors * kLanes, depth, round_up(attention.out.length, kAtOnce)};
  Column* queries = memory.take<Column>(tiles * query_columns * kTileVectors);
  Column* mixed = memory.take<Column>(tiles * mixed_columns * kTileVectors);
  Floats* spare = memory.take(spares);
  Running* running = memory.take<Running>(0);

  // The rows of the next span, which are fetched during this one.
  Span spans[2];
  const char* upcoming[2 * kSpan];
  auto gather = [&](Span& span) {
    span.gather(attention, block, next, end);
    for (Size i = 0; i < span.count; i++) {
      upcoming[2 * i] = attention.keys.at(span.rows[i]), upcoming[2 * i + 1] = attention.values.at(span.rows[i]);
    }
    return 2 * span.count;
  };
  Size row_bytes = attention.keys.row_bytes();
  Prefetcher ahead{upcoming, upcoming + gather(spans[0]), row_bytes};
  prefetch_rows(attention, block, attention.queries, 0, kLanes);

  std::memset(mixed, 0, tiles * mixed_columns * sizeof(Column));
  for (Size first = 0; first < rows; first += kLanes) {
    Size tile = first / kTileRows, v = first / kLanes % kTileVectors;
    prefetch_rows(attention, block, attention.queries, first + kLanes, first + 2 * kLanes);
    running[tile].peak[v] = splat(kNoPeak), running[tile].total[v] = Floats{};
    for (int lane = 0; lane < kLanes; lane++) {
      ahead.fetch(1);
      running[tile].sight[v].set(lane, attention, block, first + lane);
      const char* query = attention.queries.at(place_of(attention, block, 0, min(first + lane, rows - 1)));
      copy_as<kPaired>(attention.queries.type, query, dim, spare + lane * steps, steps);
    }
    for (Size i = 0; i < steps; i++) {
      transpose_into(spare + i, steps, &queries[tile * query_columns + i * kLanes][v], kTileVectors, kLanes);
    }
  }

  for (int turn = 0; spans[turn % 2].count; turn++) {
    const Span& span = spans[turn % 2];
    copy_span<kPaired>(attention, span, copy, spare);
    // Only the last tiles fetch, each its share: rows that are fetched early are often evicted before their use.
    Size listed = gather(spans[1 - turn % 2]), fetching = min(tiles, 4), share = ceil_div(listed, fetching);
    Size turns = ceil_div(share * Prefetcher::turns(row_bytes), kSpan / kAtOnce);
    for (Size tile = 0; tile < tiles; tile++) {
      Size left = ceil_div(rows - tile * kTileRows, kLanes);
      auto add = left == 1 ? add_span<kPaired, 1> : left == 2 ? add_span<kPaired, 2> : add_span<kPaired, 3>;
      Size place = tile - (tiles - fetching);
      auto bound = [&](Size shares) { return upcoming + min(max(shares, 0) * share, listed); };
      add(attention, span, copy, queries + tile * query_columns, running[tile], mixed + tile * mixed_columns,
          Prefetcher{bound(place), bound(place + 1), row_bytes}, turns);
    }
  }

  for (Size first = 0; first < rows; first += kLanes) {
    Size tile = first / kTileRows, v = first / kLanes % kTileVectors, count = min(kLanes, rows - first);
    prefetch_rows(attention, block, attention.out, first, first + kLanes);
    for (Size i = 0; i < vectors; i++) {
      auto* to = reinterpret_cast<Floats*>(partial.sum(first)) + i;
      transpose_into(&mixed[tile * mixed_columns + i * kLanes][v], kTileVectors, to, partial.floats(1) / kLanes, count);
    }
    for (Size lane = 0; lane < count; lane++) {
      partial.peak(first + lane) = running[tile].peak[v][lane];
      partial.total(first + lane) = running[tile].total[v][lane];
    }
  }
}

void attend(const Attention& attention, const QueryBlock& block, Size first, Size end, const Partial& partial) {
  if (is_paired(attention)) attend_as<kHasPairs>(attention, block, first, end, partial);
  else attend_as<false>(attention, block, first, end, partial);
}

}  // namespace tiled
}  // namespace
}  // namespace moe_jax
