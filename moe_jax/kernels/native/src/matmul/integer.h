// The products of rows with a block of packed weights, by dot products of bytes.
//
// Both methods multiply tiles, in which each lane has one cell of weights, and they differ in which cells those are.
// For a few rows they are consecutive cells of one output, since that is how weights lie in memory. For many rows the
// weights are repacked so that each lane has another output, which saves adding up the lanes.
#pragma once

#include "bytes.h"
#include "operands.h"

#if defined(MOE_JAX_HAS_BYTE_DOTS)
namespace moe_jax {
namespace {

constexpr int kMostStreamedAsBytes = 8;

// What the arithmetic depends on. Formats that agree in this share its code.
template <int kLargestByte, bool kScaleForEachHalf, bool kHasOffsets>
struct Arithmetic {
  static constexpr int kLargest = kLargestByte, kHalves = 1 + kScaleForEachHalf;
  static constexpr bool kOffsets = kHasOffsets;
};

struct Tile {
  Words quads[kQuads];
  Floats scales[2], rests[2];  // For each half of the cell, if they differ.
};

// Fills a tile's quads from a cell's words and its words of high bits.
template <class F>
INLINE void split_cell(const Floats* words, const Floats* high, Tile& tile) {
  constexpr int kWords = AsBytes<F>::kWords;
  UNROLL for (int w = 0; w < kWords; w++) {
    Codes codes{Words(words[w]), {}};
    if constexpr (F::kHighBits) codes.high = Words(high[w * F::kHighBits / 4]) >> 8 * F::kHighBits * w % 32;
    AsBytes<F>::split(codes, tile.quads + w * kQuads / kWords);
  }
}

// Adds to `sum(row, tile)` the products of some tiles with `kRows` rows. `read(row, member)` gives the vector that a
// row has for a member of `ActivationCells`, which it names by the same member of `x`.
template <class A, int kRows, int kTiles, class Read, class Sum>
INLINE void multiply_tiles(const Tile* tiles, const ActivationCells& x, Read read, Sum sum) {
  using D = Dot<A::kLargest>;
  constexpr int kDepth = kQuads / A::kHalves, kTerms = min(D::kTerms, kDepth), kCount = kRows * kTiles;
  UNROLL for (int half = 0; half < A::kHalves; half++) {
    Words dots[kCount], running[kCount];
    UNROLL for (int i = 0; i < kCount; i++) dots[i] = A::kOffsets ? Words{} : read(i / kTiles, &x.totals[half]);
    UNROLL for (int first = half * kDepth; first < (half + 1) * kDepth; first += kTerms) {
      UNROLL for (int i = 0; i < kCount; i++) running[i] = D::begin(dots[i]);
      UNROLL for (int q = first; q < first + kTerms; q++) {
        UNROLL for (int r = 0; r < kRows; r++) {
          Words inputs = read(r, &x.quads[q]);
          UNROLL for (int t = 0; t < kTiles; t++) {
            running[r * kTiles + t] = in_order(D::add(running[r * kTiles + t], tiles[t].quads[q], inputs));
          }
        }
      }
      UNROLL for (int i = 0; i < kCount; i++) dots[i] = D::finish(dots[i], running[i]);
    }
    UNROLL for (int r = 0; r < kRows; r++) {
      Floats scale = Floats(read(r, &x.scales)), total = A::kOffsets ? Floats(read(r, &x.totals[half])) : Floats{};
      UNROLL for (int t = 0; t < kTiles; t++) {
        Floats result = sum(r, t);
        if (A::kOffsets) result += tiles[t].rests[half] * total;
        sum(r, t) = result + __builtin_convertvector(Ints(dots[r * kTiles + t]), Floats) * (tiles[t].scales[half] * scale);
      }
    }
  }
}

// A group's rows, rounded. A "stretch" is `kLanes` cells of a row.
struct Rounded {
  // Streamed: [stretches, rows], with a cell in each lane. In panels: [cells, rows / kLanes], with a row in each lane.
  ActivationCells* data;
  Size count, cells;

  bool is_streamed() const { return count <= kMostStreamedAsBytes; }
  Size stretches() const { return ceil_div(cells, kLanes); }
  Size size() const { return is_streamed() ? stretches() * count : cells * ceil_div(count, kLanes); }
};

void round_rows(const Rows& x, const Group& group, Rounding rounding, const Rounded& to) {
  constexpr Size kCellBytes = 2 * kCellInputs;
  Size across = to.is_streamed() ? to.count : ceil_div(to.count, kLanes), down = to.size() / across;
  for (Size i = 0; i < across; i++) {
    const char *rows[kLanes], *from[kLanes];
    Size bytes[kLanes];
    for (int lane = 0; lane < kLanes; lane++) {
      rows[lane] = x.at(group.x_rows[to.is_streamed() ? i : min(i * kLanes + lane, to.count - 1)]);
    }
    for (Size j = 0, row_bytes = x.row_bytes(); j < down; j++) {
      for (int lane = 0; lane < kLanes; lane++) {
        Size start = min((to.is_streamed() ? j * kLanes + lane : j) * kCellBytes, row_bytes);
        from[lane] = rows[lane] + start, bytes[lane] = row_bytes - start;
      }
      (x.type == Type::bf16 ? round_cells<Bfloat16> : round_cells<Float16>)(from, bytes, rounding, to.data[j * across + i]);
    }
  }
}

// Calls `use(read)`, where `read(output, i, rests)` gives an output's vector `i` of scales or of rests. Those past the
// end of its row are finite.
template <class Use>
INLINE void with_scales(const Block& block, Use use) {
  auto stored = [&](Type type) INLINED {
    use([&](int output, Size i, bool rests) INLINED {
      const Strided& rows = rests ? block.stored_rests : block.stored_scales;
      Floats values = widen(type, rows.data + output * block.stored_scales.stride + i * sizeof(Halves), kLanes);
      return lane_numbers(kEachLane) < std::int32_t(block.stored_scales.stride / 2 - i * kLanes) ? values : Floats{};
    });
  };
  if (block.scale_type == Type::f16) stored(Type::f16);
  else if (block.scale_type == Type::bf16) stored(Type::bf16);
  else use([&](int output, Size i, bool rests) INLINED { return block.widened_scales(output, i, rests); });
}

// Fetches a block's arrays in order from some row on, as fast as stretches are multiplied.
template <class F, class A>
struct Fetcher {
  const char *words, *high_bits, *scales, *rests;

  // Scales that are widened have been asked for already, and the words are asked for again in their place.
  INLINE Fetcher(const Block& block, Size row)
      : words(block.words.at(row)),
        high_bits(block.high_bits.at(row)),
        scales(block.stored_scales.data ? block.stored_scales.at(row) : words),
        rests(block.stored_rests.data ? block.stored_rests.at(row) : words) {}

  template <int kStretches>
  INLINE void advance(bool once) {
    auto fetch = [&](const char*& next, Size bytes) INLINED { prefetch(next, bytes, once), next += bytes; };
    fetch(words, kStretches * AsBytes<F>::kWords * kStepBytes);
    fetch(high_bits, kStretches * F::kHighBits * kStepBytes);
    fetch(scales, kStretches * A::kHalves * sizeof(Halves));
    fetch(rests, kStretches * A::kHalves * A::kOffsets * sizeof(Halves));
  }
};

// `out[row] = x[row] @ block.T`, for a few rows.
template <class F, class A>
void stream_bytes(const Block& block, const Rounded& x, Floats (*out)[2]) {
  constexpr int kTiles = kRegisters == 32 ? 2 : 1, kWords = AsBytes<F>::kWords;
  Floats sums[kMostStreamedAsBytes][kBlockRows];
  std::memset(sums, 0, x.count * sizeof *sums);
  const int lead = block.lead();
  const bool once = kStreamsPastCaches;
  Fetcher<F, A> ahead(block, lead);
  const Strided words = block.words, high_bits = block.high_bits;
  const Size rows = x.count, stretches = x.stretches();
  for (int first = 0; first < kBlockRows; first += kTiles) {
    if (first + lead == kBlockRows) ahead = {block, block.rows_ahead};
    const ActivationCells* cells = x.data;
    for (Size stretch = 0; stretch < stretches; stretch++) {
      once ? ahead.template advance<kTiles>(true) : ahead.template advance<kTiles>(false);
      Tile tiles[kTiles];
      with_scales(block, [&](auto read) INLINED {
        UNROLL for (int i = 0; i < kTiles * A::kHalves; i++) {
          int t = i / A::kHalves, half = i % A::kHalves;
          tiles[t].scales[half] = read(first + t, stretch * A::kHalves + half, false);
          if (A::kOffsets) tiles[t].rests[half] = read(first + t, stretch * A::kHalves + half, true);
        }
      });
      UNROLL for (int t = 0; t < kTiles; t++) {
        Floats low[kWords], high[2];
        UNROLL for (int w = 0; w < kWords; w++) {
          low[w] = load<Floats>(words.at(first + t) + (stretch * kWords + w) * kStepBytes);
        }
        UNROLL for (int w = 0; w < F::kHighBits; w++) {
          high[w] = load<Floats>(high_bits.at(first + t) + (stretch * F::kHighBits + w) * kStepBytes);
        }
        deal<kWords>(low), deal<F::kHighBits>(high);
        deal<A::kHalves>(tiles[t].scales), deal<A::kHalves * A::kOffsets>(tiles[t].rests);
        split_cell<F>(low, high, tiles[t]);
      }
      auto read = [](int r, const void* member) { return load<Words>(static_cast<const char*>(member) + r * sizeof *cells); };
      Floats(*to)[kBlockRows] = sums;
      auto sum = [&](int r, int t) -> Floats& { return to[r][first + t]; };
      Size left = rows;
      for (; left >= 2; left -= 2, cells += 2, to += 2) multiply_tiles<A, 2, kTiles>(tiles, *cells, read, sum);
      if (left) multiply_tiles<A, 1, kTiles>(tiles, *cells++, read, sum);
    }
  }
  for (int i = 0; i < 2 * x.count; i++) out[i / 2][i % 2] = sum_each(sums[i / 2] + i % 2 * kLanes);
}

// Adds to `out[row]` the products of one cell of a block's outputs with that cell of every row, and of a few more.
template <class A>
__attribute__((noinline)) void multiply_cell(const Tile* given, const ActivationCells* x, Size rows,
                                             Floats (*__restrict out)[2]) {
  constexpr int kRows = 4;
  Tile tiles[2] = {given[0], given[1]};
  for (Size row = 0; row < rows; row += kRows, out += kRows) {
    auto read = [&](int r, const void* member) {
      return load<std::uint32_t>(static_cast<const char*>(member) + 4 * (row % kLanes + r)) + Words{};
    };
    multiply_tiles<A, kRows, 2>(tiles, x[row / kLanes], read, [&](int r, int t) -> Floats& { return out[r][t]; });
  }
}

// A stretch of `kLanes` outputs, transposed so that each lane has one of them.
struct Repacked {
  Floats words[kQuads * kLanes], high[2 * kLanes], scales[2 * kLanes], rests[2 * kLanes];
};

// Transposes `count` squares. `read(lane, square)` gives a row of one.
template <class Read>
INLINE void transpose_squares(int count, Read read, Floats* to) {
  for (int square = 0; square < count; square++, to += kLanes) {
    Floats rows[kLanes];
    UNROLL for (int lane = 0; lane < kLanes; lane++) rows[lane] = read(lane, square);
    transpose(rows);
    UNROLL for (int lane = 0; lane < kLanes; lane++) to[lane] = rows[lane];
  }
}

// It has no template, so that all formats share its code.
__attribute__((noinline)) void repack(const Block& block, int first, Size stretch, int words, int high_words,
                                      int halves, bool offsets, Repacked& to) {
  auto of_codes = [&](Strided rows, int count, Floats* squares) {
    auto read = [&](int lane, int i) INLINED { return load<Floats>(rows.at(first + lane) + (stretch * count + i) * kStepBytes); };
    transpose_squares(count, read, squares);
  };
  of_codes(block.words, words, to.words);
  of_codes(block.high_bits, high_words, to.high);
  with_scales(block, [&](auto read) INLINED {
    for (int rests = 0; rests <= offsets; rests++) {
      auto of_lane = [&](int lane, int i) INLINED { return read(first + lane, stretch * halves + i, rests); };
      transpose_squares(halves, of_lane, rests ? to.rests : to.scales);
    }
  });
}

// `out[row] = x[row] @ block.T`, for many rows.
template <class F, class A>
void multiply_repacked(const Block& block, const Rounded& x, Floats (*out)[2]) {
  constexpr int kWords = AsBytes<F>::kWords;
  std::memset(out, 0, ceil_div(x.count, 4) * 4 * sizeof *out);
  Repacked repacked[2];
  Fetcher<F, A> ahead(block, block.rows_ahead);
  for (Size cell = 0; cell < x.cells; cell++) {
    Size stretch = cell / kLanes, lane = cell % kLanes;
    ahead.template advance<2>(false);
    Tile tiles[2];
    UNROLL for (int t = 0; t < 2; t++) {
      Repacked& own = repacked[t];
      if (!lane) repack(block, t * kLanes, stretch, kWords, F::kHighBits, A::kHalves, A::kOffsets, own);
      split_cell<F>(own.words + lane * kWords, own.high + lane * F::kHighBits, tiles[t]);
      UNROLL for (int half = 0; half < A::kHalves; half++) {
        tiles[t].scales[half] = own.scales[lane * A::kHalves + half];
        if (A::kOffsets) tiles[t].rests[half] = own.rests[lane * A::kHalves + half];
      }
    }
    multiply_cell<A>(tiles, x.data + cell * ceil_div(x.count, kLanes), x.count, out);
  }
}

}  // namespace
}  // namespace moe_jax
#endif
