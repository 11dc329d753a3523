// Causal attention over cached pages, a span of keys at a time with a running softmax.
//
// The keys take the place of a matmul's weights. Its rows are the heads, of all a block's queries, that share a KV
// head.
#pragma once

#include "../matmul/panel.h"
#include "../matmul/stream.h"
#include "kernels.h"

namespace moe_jax {
namespace {

constexpr int kSpan = kPanelDepth;

// For one row: its largest score so far, and lane by lane the sum of its weights relative to that.
struct Running {
  Floats total;
  float peak;
};

struct Span {
  Size count = 0;
  Size rows[kSpan];  // In the cache.
  alignas(Ints) std::int32_t positions[kSpan];
};

// The keys from number `next` on that any query of the block can see. No other row of the cache is read, for it may
// hold anything.
Span next_span(const Attention& attention, const QueryBlock& block, Size& next, Size end) {
  Span span;
  for (; next < end && span.count < kSpan; next++) {
    Size position = block.chosen ? block.chosen[next] : next;
    if (position < 0 || position >= block.first_position + block.count) continue;
    Size slot = block.pages[position / attention.page_size] * attention.page_size + position % attention.page_size;
    span.rows[span.count] = min(max(slot * attention.kv_heads + block.kv_head, 0), attention.keys.count - 1);
    span.positions[span.count++] = position;
  }
  for (Size i = span.count; i < kSpan; i++) span.positions[i] = INT32_MAX;  // Later than every query.
  return span;
}

// Turns one row's scores into weights in place, and returns the factor by which its earlier sums shrink.
float soften(const Attention& attention, const Span& span, std::int32_t position, Floats* scores, Running& running) {
  Size vectors = ceil_div(span.count, kLanes);
  std::int32_t earliest = attention.window ? max(0, position - attention.window + 1) : 0;
  Floats peaks = splat(running.peak);
  for (Size i = 0; i < vectors; i++) {
    Ints key = load<Ints>(span.positions + i * kLanes);
    scores[i] = (key <= position) & (key >= earliest) ? scores[i] * attention.scale : splat(-__builtin_inff());
    peaks = max(peaks, scores[i]);
  }
  float peak = running.peak;
  UNROLL for (int lane = 0; lane < kLanes; lane++) peak = peaks[lane] > peak ? peaks[lane] : peak;
  float decay = exp(splat(running.peak - peak))[0];
  running = {running.total * decay, peak};
  for (Size i = 0; i < vectors; i++) running.total += scores[i] = exp(scores[i] - peak);
  return decay;
}

// `mixed[row] += weights[row] @ values`, for the `kBlockRows` lanes from `first` on.
void mix_values(const Rows& values, const Span& span, Size first, Size end, const Arranged& weights,
                Floats (*mixed)[2]) {
  Floats panel[kSpan][2];
  Size depth = span.count + span.count % 2;
  for (Size i = 0; i < depth; i++) {
    for (Size half = 0, lane = first; half < 2; half++, lane += kLanes) {
      bool exists = i < span.count && lane < end;
      panel[i][half] = exists ? widen(values.type, values.at(span.rows[i], lane), end - lane) : Floats{};
    }
  }
  Upcoming nothing{values.data};
  multiply_panel<false>(panel, depth, weights.data, weights.count, mixed, nothing);
}

template <class F>
void attend_as(const Attention& attention, const QueryBlock& block) {
  Size sharing = attention.heads / attention.kv_heads, rows = block.count * sharing;
  Size width = attention.out.length, pieces = ceil_div(width, kBlockRows);
  auto head_of = [&](Size row) { return block.kv_head * sharing + row % sharing; };
  auto place_of = [&](Size row) { return (block.first_token + row / sharing) * attention.heads + head_of(row); };

  Size query_bytes = Arranged::bytes(rows, attention.queries.length);
  Arranged queries{static_cast<float*>(scratch(Buffer::activations, query_bytes)), rows};
  Size row_bytes = (pieces + 1) * 2 * sizeof(Floats) + sizeof(Running) + 4 * kSpan;
  auto* mixed = static_cast<Floats(*)[2]>(scratch(Buffer::attention, rows * row_bytes));  // [pieces, rows]
  Floats(*scores)[2] = mixed + pieces * rows;
  auto* running = reinterpret_cast<Running*>(scores + rows);
  Arranged weights{reinterpret_cast<float*>(running + rows), rows};

  std::memset(mixed, 0, pieces * rows * sizeof *mixed);
  for (Size r = 0; r < rows; r++) {
    arrange<F>(attention.queries, place_of(r), queries, r);
    // A sink is a first key that has no value. Otherwise a finite peak keeps -inf - -inf out of a span with no key.
    running[r] = attention.sinks ? Running{Floats{1}, attention.sinks[head_of(r)]} : Running{Floats{}, -1e30f};
  }

  Size next = attention.window ? max(0, block.first_position - attention.window + 1) : 0;
  Size end = block.chosen ? block.num_chosen : block.first_position + block.count;
  while (next < end) {
    Span span = next_span(attention, block, next, end);
    Block keys;
    keys.row_bytes = attention.keys.row_bytes();
    for (Size first = 0; first < span.count; first += kBlockRows) {
      for (int i = 0; i < kBlockRows; i++) keys.rows[i] = attention.keys.at(span.rows[min(first + i, span.count - 1)]);
      if (rows <= most_streamed_rows(false)) stream<F>(keys, queries, scores);
      else through_panels<F>(keys, queries, scores);
      for (Size r = 0; r < rows; r++) std::memcpy(weights.at(r, first), scores[r], sizeof *scores);
    }
    for (Size r = 0; r < rows; r++) {
      auto* own = reinterpret_cast<Floats*>(weights.at(r, 0));
      float decay = soften(attention, span, block.first_position + r / sharing, own, running[r]);
      for (Size piece = 0; piece < pieces; piece++) {
        for (Floats& half : mixed[piece * rows + r]) half *= decay;
      }
    }
    for (Size piece = 0; piece < pieces; piece++) {
      mix_values(attention.values, span, piece * kBlockRows, width, weights, mixed + piece * rows);
    }
  }

  for (Size r = 0; r < rows; r++) {
    float total = 0;
    UNROLL for (int lane = 0; lane < kLanes; lane++) total += running[r].total[lane];
    for (Size lane = 0; lane < width; lane += kLanes) {
      Floats sum = mixed[lane / kBlockRows * rows + r][lane / kLanes % 2];
      narrow(attention.out.type, attention.out.at(place_of(r), lane), total == 0 ? sum : sum / total, width - lane);
    }
  }
}

void attend(const Attention& attention, const QueryBlock& block) {
  if (attention.keys.type == Type::fp8) return attend_as<BareFp8>(attention, block);
  with_float_format(attention.keys.type, attention.queries.type,
                    [&](auto format) { attend_as<decltype(format)>(attention, block); });
}

}  // namespace
}  // namespace moe_jax
