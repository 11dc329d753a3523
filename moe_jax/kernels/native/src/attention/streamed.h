// Attention for a few rows, as in decoding. Memory is the limit, so whole rows of the cache are read, in order and for
// all KV heads at once, and pass through registers with no copy. A vector's lanes run along a head.
#pragma once

#include "spans.h"

namespace moe_jax {
namespace {
namespace attending::streamed {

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
  constexpr Power kPower = kPaired ? Power::for_pairs : Power::precise;
  auto weight = [&](Floats score) { return power_of_two<kPower>((score - peak) * log2_scale); };
  Floats decay = power_of_two<Power::precise>((running.peak - peak) * log2_scale);
  Floats total = running.total * decay;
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

// A block's attention to some of its keys. A group is `kRows` rows of one KV head, of which the last may be repeated.
template <Reading kReading, int kRows>
class Task {
 public:
  Task(const Attention& attention, const QueryBlock& block) : attention_(attention), block_(block) {
    share_scratch(std::pair{&queries_, groups_ * query_vectors_ * kRows}, std::pair{&scores_, groups_ * kScores},
                  std::pair{&sums_, groups_ * sum_vectors_ * kRows}, std::pair{&copy_, kChunk * copy_stride_},
                  std::pair{&running_, groups_ * Size{sizeof(Running) / kVectorBytes}});
    for (int key = 0; key < kChunk; key++) copied_[key] = reinterpret_cast<char*>(copy_ + key * copy_stride_);
  }

  void run(Size next, Size end, const Partial& partial) {
    Span spans[2];
    spans[0].gather(attention_, block_, next, end);
    spans[0].list(attention_.keys, min(spans[0].count, kChunk), order_);
    fetch_at_once(order_, min(spans[0].count, kChunk));
    start();
    for (int turn = 0; spans[turn].count; turn = 1 - turn) {
      spans[1 - turn].gather(attention_, block_, next, end);
      add_span(spans[turn], spans[1 - turn]);
    }
    finish(partial);
  }

 private:
  static constexpr bool kPaired = kReading == Reading::pairs;
  static constexpr Size kPerLoad = kReading == Reading::floats ? kLanes : 2 * kLanes;  // Numbers.
  static constexpr Size kScores = kSpan * kRows / kLanes;                              // Vectors, for a group.

  void start() {
    std::memset(sums_, 0, groups_ * sum_vectors_ * kRows * kVectorBytes);
    for (Size group = 0; group < per_head_; group++) {
      Running& running = running_[group] = Running{Sight{}, splat(kNoPeak), Floats{}};
      for (int i = 0; i < kLanes; i++) running.sight.set(i, attention_, block_, group * kRows + i % kRows);
    }
    for (Size group = per_head_; group < groups_; group++) running_[group] = running_[group - per_head_];
    for (Size group = 0; group < groups_; group++) {
      for (int row = 0; row < kRows; row++) {
        Size place = place_of(attention_, block_, group / per_head_, min(group % per_head_ * kRows + row, rows_ - 1));
        copy_row<kPaired>(attention_.queries, place, copy_);
        for (Size i = 0; i < query_vectors_; i++) {
          if (kReading == Reading::halves && i % 2 == 0) deal<2>(copy_ + i);
          queries_[(group * query_vectors_ + i) * kRows + row] = copy_[i];
        }
      }
    }
  }

  void add_span(const Span& span, const Span& following) {
    Size count = round_up(span.count, kChunk), upcoming = min(following.count, 2 * kChunk);
    Size in_page = max(1, 4096 / row_bytes_);
    span.list(attention_.keys, count, order_);
    span.list(attention_.values, count, order_ + count);
    following.list(attention_.keys, upcoming, order_ + 2 * count);

    // Calls `use` on each chunk from `order_[start]` on, for each group. It makes `loads` loads of each head.
    auto read = [&](Size start, Type type, Size length, Size loads, auto use) __attribute__((always_inline)) {
      bool in_place = type == (kReading == Reading::floats ? Type::f32 : Type::bf16) && length == loads * kPerLoad;
      for (Size first = 0; first < count; first += kChunk) {
        const char* const* chunk = order_ + start + first;
        Size rest = first + kChunk < count ? span.count - first - kChunk : start ? upcoming : span.count;
        Ahead ahead = fetch_slowly(chunk + kChunk, min(rest, kChunk), loads);
        // The first read from a page of memory waits for its address to be translated, so that comes earlier still.
        for (Size i = start + first + 2 * kChunk, end = min(i + kChunk, 2 * count + upcoming); i < end; i += in_page) {
          __builtin_prefetch(order_[i], 0, 2);
        }
        for (Size head = 0, group = 0; head < block_.kv_heads; head++) {
          Size offset = head * (start ? attention_.values : attention_.keys).row_bytes();
          if (!in_place) copy_rows<kPaired>(type, chunk, kChunk, offset, length, copy_, copy_stride_);
          for (Size i = 0; i < per_head_; i++, group++) {
            Floats* scores = scores_ + group * kScores + first * kRows / kLanes;
            use(in_place ? chunk : copied_, in_place ? offset : 0, group, scores, ahead);
          }
        }
      }
    };
    Size steps = kReading == Reading::halves ? query_vectors_ / 2 : query_vectors_;
    read(0, attention_.keys.type, attention_.keys.length, steps,
         [&](const char* const* keys, Size offset, Size group, Floats* scores, Ahead& ahead) {
           score<kReading, kRows>(keys, offset, steps, queries_ + group * query_vectors_ * kRows, scores, ahead);
         });
    for (Size group = 0; group < groups_; group++) {
      soften<kPaired, kRows>(span, attention_.scale * kLog2E, scores_ + group * kScores, running_[group],
                             sums_of(group), sum_vectors_);
    }
    read(count, attention_.values.type, attention_.out.length, sum_vectors_ * kLanes / kPerLoad,
         [&](const char* const* values, Size offset, Size group, Floats* weights, Ahead& ahead) {
           mix<kReading, kRows>(values, offset, sum_vectors_, reinterpret_cast<float*>(weights), sums_of(group), ahead);
         });
  }

  void finish(const Partial& partial) const {
    for (Size group = 0; group < groups_; group++) {
      Floats total = across<kRows>(running_[group].total, [](Floats a, Floats b) { return a + b; });
      Size first_row = group % per_head_ * kRows;
      for (Size row = 0; row < min(kRows, rows_ - first_row); row++) {
        Size at = group / per_head_ * rows_ + first_row + row;
        partial.peak(at) = running_[group].peak[row], partial.total(at) = total[row];
        auto* to = reinterpret_cast<Floats*>(partial.sum(at));
        for (Size i = 0; i < sum_vectors_; i++) {
          to[i] = sums_of(group)[i * kRows + row];
          if (kReading != Reading::floats && i % 2) interleave(to[i - 1], to[i], kEachLane);
        }
      }
    }
  }

  Floats* sums_of(Size group) const { return sums_ + group * sum_vectors_ * kRows; }

  void fetch_at_once(const char* const* rows, Size count) const {
    Prefetcher{rows, rows + count, row_bytes_}.fetch(INT32_MAX);
  }

  // Rows that do not lie end to end are fetched at once after all.
  Ahead fetch_slowly(const char* const* rows, Size count, Size loads) const {
    if (count && rows[count - 1] - rows[0] == (count - 1) * row_bytes_) {
      return {rows[0], ceil_div(count * row_bytes_, kChunk * groups_ * loads)};
    }
    fetch_at_once(rows, count);
    return {copied_[0], 0};
  }

  const Attention& attention_;
  const QueryBlock& block_;
  const Size rows_ = block_.count * attention_.sharing();  // Of each KV head.
  const Size per_head_ = ceil_div(rows_, kRows), groups_ = block_.kv_heads * per_head_;
  const Size row_bytes_ = block_.kv_heads * attention_.keys.row_bytes();
  const Size query_vectors_ = vectors_for<kPaired>(attention_.keys.length);  // These two are for one row.
  const Size sum_vectors_ = round_up(ceil_div(attention_.out.length, kLanes), kColumns<kRows>);
  Floats *queries_, *scores_, *sums_;
  Running* running_;
  // A chunk of one KV head is copied if it is of another type than is read, or is no whole number of loads.
  const Size copy_stride_ = max(query_vectors_, sum_vectors_);
  Floats* copy_;
  const char* copied_[kChunk];
  const char* order_[2 * kSpan + 2 * kChunk];  // Of reading: a span's keys, its values, and the next one's first keys.
};

template <int kRows>
void attend_as(const Attention& attention, const QueryBlock& block, Size first, Size end, const Partial& partial) {
  if constexpr (kHasPairs) {
    if (is_paired(attention)) return Task<Reading::pairs, kRows>(attention, block).run(first, end, partial);
  } else if (attention.keys.type == Type::bf16 && attention.keys.length % (2 * kLanes) == 0 &&
             attention.out.length % (kColumns<kRows> * kLanes) == 0) {  // A copy would be float32.
    return Task<Reading::halves, kRows>(attention, block).run(first, end, partial);
  }
  Task<Reading::floats, kRows>(attention, block).run(first, end, partial);
}

void attend(const Attention& attention, const QueryBlock& block, Size first, Size end, const Partial& partial) {
  (block.count * attention.sharing() <= 2 ? attend_as<2> : attend_as<4>)(attention, block, first, end, partial);
}

}  // namespace attending::streamed
}  // namespace
}  // namespace moe_jax
