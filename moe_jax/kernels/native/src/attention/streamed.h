// Attention for a few rows, as in decoding. Memory is the limit, so whole rows of the cache are read, in order and for
// all KV heads at once, and pass through registers with no copy. A vector's lanes run along a head.
#pragma once

#include "spans.h"

namespace moe_jax {
namespace {
namespace streamed {

constexpr int kChunk = 16;             // Keys that one KV head takes before the next one does.
constexpr int kSums = kRegisters / 2;  // Vectors that are summed at once.

// The next chunk of the cache. Each load from this one fetches a little of it, so that memory is never idle.
struct Ahead {
  const char* next;
  Size stride;

  INLINE void fetch() { __builtin_prefetch(std::exchange(next, next + stride)); }
};

// How a vector of the cache is multiplied: as float32, as its even and its odd bfloat16 numbers, or in pairs of those.
enum class Reading { floats, halves, pairs };

template <Reading kReading>
INLINE Floats part_of(Words words, int part) {
  return Floats(kReading != Reading::halves ? words : part ? words & 0xFFFF0000u : words << 16);
}

// The scores of a chunk of keys, as [key, row]. `queries` is [step, part, row].
template <Reading kReading, int kRows>
INLINE void score(const char* const* keys, Size offset, Size steps, const Floats* queries, Floats* scores,
                  Ahead& ahead) {
  constexpr int kKeys = kSums / kRows, kParts = kReading == Reading::halves ? 2 : 1;
  for (int first = 0; first < kChunk; first += kKeys) {
    Floats sums[kSums];
    UNROLL for (Floats& sum : sums) sum = Floats{};
    const Floats* query = queries;
    Size at = offset, end = offset + steps * kVectorBytes;
    do {
      UNROLL for (int key = 0; key < kKeys; key++) {
        ahead.fetch();
        Words words = load<Words>(keys[first + key] + at);
        UNROLL for (int i = 0; i < kParts * kRows; i++) {
          Floats& sum = sums[key * kRows + i % kRows];
          sum = multiply_add<kReading == Reading::pairs>(part_of<kReading>(words, i / kRows), query[i], sum);
        }
      }
      query += kParts * kRows;
    } while ((at += kVectorBytes) < end);
    UNROLL for (int i = 0; i < kSums; i += kLanes) *scores++ = sum_each(sums + i);
  }
}

// Vectors of a row's sum of values that are in registers at once.
template <int kRows>
constexpr int kColumns = min(kSums / kRows, 64 / kLanes);

// `sums[row] += weights[:, row] @ values`, for a chunk of keys. Unless the values are float32, vectors of even numbers
// and of odd ones take turns in the sums. A pair of weights is for two keys that are half a chunk apart.
template <Reading kReading, int kRows>
INLINE void mix(const char* const* values, Size offset, Size vectors, const float* weights, Floats* sums,
                Ahead& ahead) {
  constexpr bool kPaired = kReading == Reading::pairs;
  constexpr int kParts = kReading == Reading::floats ? 1 : 2, kCount = kColumns<kRows>;
  for (Size column = 0; column < vectors; column += kCount, offset += kCount / kParts * kVectorBytes) {
    Floats own[kRows * kCount];
    UNROLL for (int i = 0; i < kRows * kCount; i++) own[i] = sums[i];
    for (int key = 0; key < (kPaired ? kChunk / 2 : kChunk); key++) {
      UNROLL for (int i = 0; i < kCount; i++) {
        if (kPaired || i % kParts == 0) ahead.fetch();
        Size at = offset + i / kParts * kVectorBytes;
        Words words = load<Words>(values[key] + at);
        Floats value = part_of<kReading>(words, i % kParts);
        if (kPaired) {
          Words other = load<Words>(values[key + kChunk / 2] + at);
          value = i % 2 ? top_halves(Floats(words), Floats(other)) : Floats((words & 0xFFFF) | other << 16);
        }
        UNROLL for (int row = 0; row < kRows; row++) {
          Floats& sum = own[i * kRows + row];
          sum = multiply_add<kPaired>(value, broadcast<kPaired>(weights + key * kRows + row), sum);
        }
      }
    }
    UNROLL for (int i = 0; i < kRows * kCount; i++) *sums++ = own[i];
  }
}

// Combines the lanes that are a multiple of `kRun` apart.
template <int kRun, class Combine>
INLINE Floats across(Floats x, Combine combine) {
  if constexpr (kRun < kLanes) {
    Floats other = x;
    swap_runs<kRun>(x, other, kEachLane);
    return across<2 * kRun>(combine(x, other), combine);
  }
  return x;
}

// The reverse of `deal<2>`.
template <int... kLane>
INLINE void interleave(Floats& evens, Floats& odds, std::integer_sequence<int, kLane...>) {
  Floats first = shuffle<(kLane / 2 + kLane % 2 * kLanes)...>(evens, odds);
  odds = shuffle<((kLanes + kLane) / 2 + kLane % 2 * kLanes)...>(evens, odds);
  evens = first;
}

// The softmax so far of `kRows` rows of one KV head. Lane `i` is about row `i % kRows`.
struct Running {
  Sight sight;
  Floats peak, total;
};

// Turns a span's scores into weights in place, and shrinks the earlier sums to match.
template <bool kPaired, int kRows>
void soften(const Span& span, float log2_scale, Floats* scores, Running& running, Floats* sums, Size vectors) {
  constexpr int kInChunk = kChunk * kRows / kLanes;
  Size count = ceil_div(span.count, kChunk) * kInChunk;
  Ints key;
  UNROLL for (int lane = 0; lane < kLanes; lane++) key[lane] = lane / kRows;
  Floats peak = running.peak;
  for (Size i = 0; i < count; i++, key += kLanes / kRows) {
    peak = max(peak, scores[i] = running.sight.hide(span, key, scores[i]));
  }
  peak = across<kRows>(peak, [](Floats a, Floats b) { return max(a, b); });
  auto weight = [&](Floats score) { return power_of_two<!kPaired>((score - peak) * log2_scale); };
  Floats decay = weight(running.peak), total = running.total * decay;
  for (Floats* chunk = scores; chunk < scores + count; chunk += kInChunk) {
    for (int i = 0; i < (kPaired ? kInChunk / 2 : kInChunk); i++) {
      if (kPaired) total = add_pairs(chunk[i] = top_halves(weight(chunk[i]), weight(chunk[i + kInChunk / 2])), total);
      else total += chunk[i] = weight(chunk[i]);
    }
  }
  running.peak = peak, running.total = total;
  for (Size i = 0; i < vectors; i++, sums += kRows) {
    UNROLL for (int row = 0; row < kRows; row++) sums[row] *= decay[row];
  }
}

// Gives the kernels a chunk of one KV head's keys or values. If they cannot read those where they lie, because of the
// type or because a head is no whole number of their steps, it makes a copy.
struct Source {
  Type type;
  Size head_bytes, length, vectors;  // `length` numbers of a head are read, as that many vectors.
  bool direct;
  const char* copies[kChunk];

  template <bool kPaired>
  INLINE const char* const* chunk(const char* const* rows, Size kv_head, Size& offset) const {
    offset = kv_head * head_bytes;
    if (direct) return rows;
    for (int key = 0; key < kChunk; key++) {
      copy_as<kPaired>(type, rows[key] + offset, length, (Floats*)copies[key], vectors);
    }
    offset = 0;
    return copies;
  }
};

// Lists a span's rows in whole chunks, with the last one repeated to fill them.
inline void list_rows(const Span& span, const Rows& rows, Size count, const char** to) {
  Size row_bytes = rows.row_bytes();
  for (Size i = 0; i < count; i++) to[i] = rows.data + span.rows[min(i, span.count - 1)] * row_bytes;
}

template <Reading kReading, int kRows>
void attend_as(const Attention& attention, const QueryBlock& block, Size next, Size end, const Partial& partial) {
  constexpr bool kPaired = kReading == Reading::pairs;
  constexpr Size kPerVector = kReading == Reading::floats ? kLanes : 2 * kLanes, kScores = kSpan * kRows / kLanes;
  Size dim = attention.keys.length, width = attention.out.length, rows = block.count * attention.sharing();
  Size steps = ceil_div(dim, kPerVector), parts = kReading == Reading::halves ? 2 * steps : steps;
  Size vectors = round_up(ceil_div(width, kLanes), kColumns<kRows>), most = max(parts, vectors);
  Size per_head = ceil_div(rows, kRows), groups = block.kv_heads * per_head;  // Of `kRows` rows.

  Size each = (parts + vectors) * kRows + kScores + sizeof(Running) / kVectorBytes;
  Carver memory{static_cast<Floats*>(scratch(Buffer::attention, (groups * each + kChunk * most) * kVectorBytes))};
  Floats *queries = memory.take(groups * parts * kRows), *sums = memory.take(groups * vectors * kRows);
  Floats *scores = memory.take(groups * kScores), *copies = memory.take(kChunk * most);
  Running* running = memory.take<Running>(0);

  auto source_of = [&](const Rows& cache, Size length, Size read) {
    bool as_stored = cache.type == (kReading == Reading::floats ? Type::f32 : Type::bf16);
    Source source{cache.type, cache.row_bytes(), length, read, as_stored && length == read * kPerVector, {}};
    for (int key = 0; key < kChunk; key++) source.copies[key] = reinterpret_cast<char*>(copies + key * read);
    return source;
  };
  Source keys = source_of(attention.keys, dim, steps);
  Source values = source_of(attention.values, width, vectors * kLanes / kPerVector);

  std::memset(sums, 0, groups * vectors * kRows * kVectorBytes);
  for (Size group = 0; group < groups; group++) {
    Size first_row = group % per_head * kRows;
    if (group < per_head) {
      running[group].peak = splat(kNoPeak), running[group].total = Floats{};
      for (int lane = 0; lane < kLanes; lane++) running[group].sight.set(lane, attention, block, first_row + lane % kRows);
    } else {
      running[group] = running[group - per_head];
    }
    for (int row = 0; row < kRows; row++) {
      Size place = place_of(attention, block, group / per_head, min(first_row + row, rows - 1));
      copy_as<kPaired>(attention.queries.type, attention.queries.at(place), dim, copies, parts);
      for (Size i = 0; i < parts; i++) {
        if (kReading == Reading::halves && i % 2 == 0) deal<2>(copies + i);
        queries[(group * parts + i) * kRows + row] = copies[i];
      }
    }
  }

  // `loads` is how many each key costs each group. Rows that do not lie end to end are fetched at once.
  Size row_bytes = block.kv_heads * keys.head_bytes;
  auto fetch_chunk = [&](const char* const* chunk, Size count, Size loads) {
    if (loads && count && chunk[count - 1] - chunk[0] == (count - 1) * row_bytes) {
      return Ahead{chunk[0], ceil_div(count * row_bytes, kChunk * groups * loads)};
    }
    Prefetcher{chunk, chunk + count, row_bytes}.fetch(INT32_MAX);
    return Ahead{reinterpret_cast<char*>(queries), 0};
  };
  Span spans[2];
  spans[0].gather(attention, block, next, end);
  for (int turn = 0; spans[turn % 2].count; turn++) {
    Span &span = spans[turn % 2], &following = spans[1 - turn % 2];
    following.gather(attention, block, next, end);
    // The rows in the order of their use: the span's keys, its values, and the first keys of the next.
    const char* order[2 * kSpan + kChunk];
    Size count = round_up(span.count, kChunk), upcoming = min(following.count, kChunk);
    list_rows(span, attention.keys, count, order);
    list_rows(span, attention.values, count, order + count);
    list_rows(following, attention.keys, upcoming, order + 2 * count);
    auto chunk_at = [&](Size at, Size loads) {
      return fetch_chunk(order + at, at == 2 * count ? upcoming : min(kChunk, span.count - at % count), loads);
    };
    if (!turn) chunk_at(0, 0);

    for (Size first = 0; first < count; first += kChunk) {
      Ahead ahead = chunk_at(first + kChunk, keys.vectors);
      for (Size head = 0, group = 0, offset; head < block.kv_heads; head++) {
        const char* const* chunk = keys.chunk<kPaired>(order + first, head, offset);
        for (Size i = 0; i < per_head; i++, group++) {
          Floats* own = scores + group * kScores + first * kRows / kLanes;
          score<kReading, kRows>(chunk, offset, steps, queries + group * parts * kRows, own, ahead);
        }
      }
    }
    for (Size group = 0; group < groups; group++) {
      soften<kPaired, kRows>(span, attention.scale * kLog2E, scores + group * kScores, running[group],
                             sums + group * vectors * kRows, turn ? vectors : 0);
    }
    for (Size first = 0; first < count; first += kChunk) {
      Ahead ahead = chunk_at(count + first + kChunk, values.vectors);
      for (Size head = 0, group = 0, offset; head < block.kv_heads; head++) {
        const char* const* chunk = values.chunk<kPaired>(order + count + first, head, offset);
        for (Size i = 0; i < per_head; i++, group++) {
          const float* weights = reinterpret_cast<float*>(scores + group * kScores) + first * kRows;
          mix<kReading, kRows>(chunk, offset, vectors, weights, sums + group * vectors * kRows, ahead);
        }
      }
    }
  }

  for (Size group = 0; group < groups; group++) {
    Floats total = across<kRows>(running[group].total, [](Floats a, Floats b) { return a + b; });
    Size first_row = group % per_head * kRows;
    for (Size row = 0; row < min(kRows, rows - first_row); row++) {
      Size at = group / per_head * rows + first_row + row;
      partial.peak(at) = running[group].peak[row], partial.total(at) = total[row];
      auto* to = reinterpret_cast<Floats*>(partial.sum(at));
      for (Size i = 0; i < vectors; i++) {
        to[i] = sums[(group * vectors + i) * kRows + row];
        if (kReading != Reading::floats && i % 2) interleave(to[i - 1], to[i], kEachLane);
      }
    }
  }
}

template <int kRows>
void attend_in_groups(const Attention& attention, const QueryBlock& block, Size first, Size end, const Partial& partial) {
  if (is_paired(attention)) {
    if constexpr (kHasPairs) attend_as<Reading::pairs, kRows>(attention, block, first, end, partial);
  } else if (!kHasPairs && attention.keys.type == Type::bf16 && attention.out.length % 64 == 0 &&
             attention.keys.length % (2 * kLanes) == 0) {  // Then there is no copy, which would be float32.
    if constexpr (!kHasPairs) attend_as<Reading::halves, kRows>(attention, block, first, end, partial);
  } else {
    attend_as<Reading::floats, kRows>(attention, block, first, end, partial);
  }
}

void attend(const Attention& attention, const QueryBlock& block, Size first, Size end, const Partial& partial) {
  if (block.count * attention.sharing() <= 2) attend_in_groups<2>(attention, block, first, end, partial);
  else attend_in_groups<4>(attention, block, first, end, partial);
}

}  // namespace streamed
}  // namespace
}  // namespace moe_jax
