// Flash attention for many rows of one KV head, as in a prompt. Arithmetic is the limit, so each span of keys and
// values is copied once into the form that is multiplied, and serves every tile of rows.
//
// Each lane is a row. So the softmax never crosses lanes, and keys and values need no transposing: a number of theirs,
// or a pair, is broadcast to all lanes.
#pragma once

#include "spans.h"

namespace moe_jax {
namespace {
namespace attending::tiled {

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
  Floats *keys, *values;
  Size key_stride, value_stride;  // In vectors.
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
#if defined(__aarch64__)  // It multiplies by any lane of a register, and would run out of them with one number in each.
      if (apart == 1) number = splat(load<Floats>(numbers + i / kLanes * kLanes)[i % kLanes]);
#endif
      UNROLL for (int v = 0; v < kVectors; v++) sums[i][v] = multiply_add<kPaired>((*columns)[v], number, sums[i][v]);
    }
    numbers += stride;
  } while (++columns < end);
}

// Turns scores into weights in place, or into half as many pairs of them, and adds those to `total`.
template <Power kPower, int kVectors>
INLINE void soften(Column* scores, Size count, float log2_scale, const Floats* peak, Floats* total) {
  for (Size key = 0; key < count; key += 2) {
    UNROLL for (int v = 0; v < kVectors; v++) {
      Floats even = power_of_two<kPower>((scores[key][v] - peak[v]) * log2_scale);
      Floats odd = power_of_two<kPower>((scores[key + 1][v] - peak[v]) * log2_scale);
      if (kPower == Power::for_pairs) total[v] = add_pairs(scores[key / 2][v] = top_halves(even, odd), total[v]);
      else total[v] += (scores[key][v] = even) + (scores[key + 1][v] = odd);
    }
  }
}

// Adds a span to a tile's softmax and to its sums of values. Keys that none of its rows sees are skipped. `ahead` gets
// `turns` for every `kAtOnce` keys.
template <bool kPaired, int kVectors>
void add_span(const Attention& attention, const Span& span, const Copy& copy, const Column* queries, Running& running,
              Column* mixed, Prefetcher ahead, Size turns) {
  const Sight &top = running.sight[0], &bottom = running.sight[kVectors - 1];
  Size first = max(0, top.first[0] - span.first) / kAtOnce * kAtOnce;
  Size end = min(span.count, bottom.last[kLanes - 1] - span.first + 1);
  if (first >= end) return;
  Size all_see_from = bottom.first[kLanes - 1] - span.first;
  Size all_see_until = min(span.count, top.last[0] - span.first + 1);

  Column scores[kSpan];
  Floats sums[kAtOnce][kVectors], peak[kVectors], decay[kVectors], total[kVectors];
  UNROLL for (int v = 0; v < kVectors; v++) peak[v] = running.peak[v];
  for (Size key = first; key < end; key += kAtOnce) {
    ahead.fetch(turns);
    auto* keys = reinterpret_cast<const float*>(copy.keys + key * copy.key_stride);
    multiply<kPaired>(queries, copy.depth, keys, copy.key_stride * kLanes, 1, sums);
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
  if (kPaired) soften<Power::for_pairs, kVectors>(scores, count, log2_scale, peak, total);
  else if (attention.is_rough()) soften<Power::rough, kVectors>(scores, count, log2_scale, peak, total);
  else soften<Power::precise, kVectors>(scores, count, log2_scale, peak, total);
  UNROLL for (int v = 0; v < kVectors; v++) {
    decay[v] = power_of_two<Power::precise>((running.peak[v] - peak[v]) * log2_scale);
    running.peak[v] = peak[v], running.total[v] = running.total[v] * decay[v] + total[v];
  }

  auto* values = reinterpret_cast<const float*>(copy.values + (first >> kPaired) * copy.value_stride);
  for (Size number = 0; number < copy.width; number += kAtOnce) {
    multiply<kPaired>(scores, count >> kPaired, values + number, 1, copy.value_stride * kLanes, sums);
    UNROLL for (int i = 0; i < kAtOnce; i++) {
      UNROLL for (int v = 0; v < kVectors; v++) mixed[number + i][v] = mixed[number + i][v] * decay[v] + sums[i][v];
    }
  }
}

// `to[i * to_stride]` gets lane `i` of each of `kLanes` vectors that are `from_stride` apart, for `i` below `count`.
void transpose_into(const Floats* from, Size from_stride, Floats* to, Size to_stride, Size count) {
  Floats square[kLanes];
  UNROLL for (int i = 0; i < kLanes; i++) square[i] = from[i * from_stride];
  transpose(square);
  UNROLL for (int i = 0; i < kLanes; i++) {
    if (i < count) to[i * to_stride] = square[i];
  }
}

// A block's attention to some of its keys.
template <bool kPaired>
class Task {
 public:
  Task(const Attention& attention, const QueryBlock& block) : attention_(attention), block_(block) {
    // Values are read down their columns. An odd number of lines between rows spreads those over the L1 cache's sets.
    constexpr Size kInLine = kLineBytes / kVectorBytes;
    Size value_stride = (ceil_div(vectors_for<false>(attention.out.length), kInLine) | 1) * kInLine;
    copy_ = {nullptr, nullptr, key_vectors_, value_stride, ceil_div(attention.keys.length, kPaired ? 2 : 1),
             round_up(attention.out.length, kAtOnce)};
    share_scratch(std::pair{&copy_.keys, kSpan * key_vectors_},
                  std::pair{&copy_.values, (kSpan >> kPaired) * value_stride},
                  std::pair{&queries_, tiles_ * key_vectors_ * kTileRows},
                  std::pair{&mixed_, tiles_ * sum_vectors_ * kTileRows},
                  std::pair{&spare_, max(kLanes * key_vectors_, kAtOnce * value_stride)},
                  std::pair{&running_, tiles_ * Size{sizeof(Running) / kVectorBytes}});
  }

  void run(Size next, Size end, const Partial& partial) {
    Span spans[2];
    gather(spans[0], next, end);
    start();
    for (int turn = 0; spans[turn].count; turn = 1 - turn) {
      copy_listed();
      gather(spans[1 - turn], next, end);
      add_to_tiles(spans[turn]);
    }
    finish(partial);
  }

 private:
  // Only the last tiles fetch the next span. Rows that are fetched earlier are often evicted before their use.
  static constexpr Size kFetchingTiles = 4;

  void gather(Span& span, Size& next, Size end) {
    span.gather(attention_, block_, next, end);
    listed_ = round_up(span.count, kAtOnce);
    span.list(attention_.keys, listed_, list_);
    span.list(attention_.values, listed_, list_ + listed_);
  }

  void start() {
    Prefetcher ahead{list_, list_ + 2 * listed_, attention_.keys.row_bytes()};
    prefetch_rows(attention_, block_, attention_.queries, 0, kLanes);
    std::memset(mixed_, 0, tiles_ * sum_vectors_ * kTileRows * kVectorBytes);
    for (Size first = 0; first < rows_; first += kLanes) {
      prefetch_rows(attention_, block_, attention_.queries, first + kLanes, first + 2 * kLanes);
      ahead.fetch(kLanes);
      Size tile = first / kTileRows, v = first / kLanes % kTileVectors;
      running_[tile].peak[v] = splat(kNoPeak), running_[tile].total[v] = Floats{};
      const char* own[kLanes];
      for (int lane = 0; lane < kLanes; lane++) {
        running_[tile].sight[v].set(lane, attention_, block_, first + lane);
        own[lane] = attention_.queries.at(place_of(attention_, block_, 0, min(first + lane, rows_ - 1)));
      }
      copy_rows<kPaired>(attention_.queries.type, own, kLanes, 0, attention_.keys.length, spare_, key_vectors_);
      for (Size i = 0; i < key_vectors_; i++) {
        transpose_into(spare_ + i, key_vectors_, &queries_of(tile)[i * kLanes][v], kTileVectors, kLanes);
      }
    }
  }

  void copy_listed() const {
    Size width = attention_.out.length, vectors = vectors_for<kPaired>(width), stride = copy_.value_stride;
    Type type = attention_.keys.type;
    Floats* values = copy_.values;
    copy_rows<kPaired>(type, list_, listed_, 0, attention_.keys.length, copy_.keys, copy_.key_stride);
    if (!kPaired) return copy_rows<kPaired>(type, list_ + listed_, listed_, 0, width, values, stride);
    for (Size first = 0; first < listed_; first += kAtOnce) {
      copy_rows<kPaired>(type, list_ + listed_ + first, kAtOnce, 0, width, spare_, vectors);
      for (Size key = 0; key < kAtOnce; key += 2, values += stride) {
        auto *even = reinterpret_cast<const Halves*>(spare_ + key * vectors), *odd = even + 2 * vectors;
        for (Size i = 0; i < 2 * vectors; i++) {
          values[i] = Floats(extend(load<Halves>(even + i)) | extend(load<Halves>(odd + i)) << 16);
        }
      }
    }
  }

  void add_to_tiles(const Span& span) const {
    Size fetching = min(tiles_, kFetchingTiles), share = ceil_div(2 * listed_, fetching);
    Size row_bytes = attention_.keys.row_bytes();
    Size turns = ceil_div(share * Prefetcher::turns(row_bytes), kSpan / kAtOnce);
    auto start_of = [&](Size tile) { return list_ + min(max(tile - (tiles_ - fetching), 0) * share, 2 * listed_); };
    for (Size tile = 0; tile < tiles_; tile++) {
      Size left = ceil_div(rows_ - tile * kTileRows, kLanes);
      auto add = left == 1 ? add_span<kPaired, 1> : left == 2 ? add_span<kPaired, 2> : add_span<kPaired, 3>;
      Prefetcher ahead{start_of(tile), start_of(tile + 1), row_bytes};
      add(attention_, span, copy_, queries_of(tile), running_[tile], mixed_of(tile), ahead, turns);
    }
  }

  void finish(const Partial& partial) const {
    for (Size first = 0; first < rows_; first += kLanes) {
      Size tile = first / kTileRows, v = first / kLanes % kTileVectors, count = min(kLanes, rows_ - first);
      prefetch_rows(attention_, block_, attention_.out, first, first + kLanes);
      for (Size i = 0; i < sum_vectors_; i++) {
        auto* to = reinterpret_cast<Floats*>(partial.sum(first)) + i;
        transpose_into(&mixed_of(tile)[i * kLanes][v], kTileVectors, to, partial.floats(1) / kLanes, count);
      }
      for (Size lane = 0; lane < count; lane++) {
        partial.peak(first + lane) = running_[tile].peak[v][lane];
        partial.total(first + lane) = running_[tile].total[v][lane];
      }
    }
  }

  Column* queries_of(Size tile) const { return queries_ + tile * key_vectors_ * kLanes; }
  Column* mixed_of(Size tile) const { return mixed_ + tile * sum_vectors_ * kLanes; }

  const Attention& attention_;
  const QueryBlock& block_;
  const Size rows_ = block_.count * attention_.sharing(), tiles_ = ceil_div(rows_, kTileRows);
  const Size key_vectors_ = vectors_for<kPaired>(attention_.keys.length);
  const Size sum_vectors_ = vectors_for<false>(attention_.out.length);
  Copy copy_;
  Column *queries_, *mixed_;
  Running* running_;
  Floats* spare_;
  const char* list_[2 * kSpan];  // The latest span that was gathered: `listed_` keys, and then their values.
  Size listed_;
};

void attend(const Attention& attention, const QueryBlock& block, Size first, Size end, const Partial& partial) {
  if (is_paired(attention)) Task<kHasPairs>(attention, block).run(first, end, partial);
  else Task<false>(attention, block).run(first, end, partial);
}

}  // namespace attending::tiled
}  // namespace
}  // namespace moe_jax
