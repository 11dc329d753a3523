// Cutting a batch's attention into tasks. The cuts depend on the batch alone, so any number of threads gives the same
// bits.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <vector>

#include "kernels.h"

namespace moe_jax {

class Schedule {
 public:
  // `top_k` is the number of chosen keys for each token, or 0.
  Schedule(const Attention& attention, const std::int32_t* chosen, Size top_k)
      : attention_(attention), chosen_(chosen), top_k_(top_k) {}

  // A sequence's `count` new tokens, the last of which is at position `end - 1`.
  void add_sequence(Size first_token, Size count, Size end, const std::int32_t* pages) {
    Size sharing = attention_.sharing();
    Size size = top_k_ ? 1 : std::max<Size>(1, kBlockRows / sharing);  // No two queries share their chosen keys.
    for (Size i = 0; i < count; i += size) {
      Size token = first_token + i, position = end - count + i, taken = std::min(size, count - i);
      Size first_key = top_k_ ? 0 : attention_.first_key(token, position);
      Size end_key = top_k_ ? std::min(top_k_, position + 1) : position + taken;
      Size kv_heads = taken * sharing <= kMostStreamedRows ? attention_.kv_heads : 1;
      for (Size head = 0; head < attention_.kv_heads; head += kv_heads) {
        QueryBlock queries{token, position, taken, head, kv_heads, pages, top_k_ ? chosen_ + token * top_k_ : nullptr};
        blocks_.push_back({queries, first_key, end_key - first_key, count <= kMostSplitTokens});
      }
    }
  }

  // Makes the tasks, once all sequences are added. A prompt has enough blocks for all threads, but a decoding sequence
  // has one, so its keys are cut into pieces. Those are short only if there would otherwise be few.
  void cut() {
    Size keys = 0, floats = 0;
    for (const Block& block : blocks_) keys += block.may_split ? block.keys : 0;
    Size longest = std::max(std::clamp(keys / 4, kShortPiece, kLongPiece), keys / kMostPieces);
    for (Size i = 0; i < Size(blocks_.size()); i++) {
      Block& block = blocks_[i];
      Size length = block.may_split ? round_up(ceil_div(block.keys, ceil_div(block.keys, longest)), 16) : block.keys;
      block.pieces = ceil_div(block.keys, length), block.first_float = floats;
      for (Size first = 0; first < block.keys; first += length) {
        Size taken = std::min(length, block.keys - first), rows = rows_of(block);
        tasks_.push_back({i, block.first_key + first, taken, floats, taken * rows});
        if (block.pieces > 1) floats += Partial::of(attention_, nullptr).floats(rows);
      }
    }
    // The largest go first, so that the threads finish together.
    std::stable_sort(tasks_.begin(), tasks_.end(), [](const Task& a, const Task& b) { return a.scores > b.scores; });
    if (floats) {
      partials_.reset(new Line[floats / 16]);
      finished_ = std::vector<std::atomic<Size>>(blocks_.size());
    }
  }

  Size tasks() const { return tasks_.size(); }

  // In multiply-adds, with `reading` of them for each number of the cache that is read.
  Size work(Size reading) const {
    Size sum = 0;
    for (const Block& block : blocks_) sum += block.keys * (rows_of(block) + reading * block.queries.kv_heads);
    return sum * (attention_.keys.length + attention_.out.length);
  }

  // Runs tasks until none is left to begin. Any threads may call it at once. The one that ends a block merges it.
  void run(const AttentionKernels& kernels) {
    auto* partials = reinterpret_cast<float*>(partials_.get());
    for (Size i = begun_++; i < tasks(); i = begun_++) {
      const Task& task = tasks_[i];
      const Block& block = blocks_[task.block];
      float* partial = block.pieces > 1 ? partials + task.first_float : nullptr;
      kernels.attend(attention_, block.queries, task.first_key, task.first_key + task.keys, partial);
      if (partial && ++finished_[task.block] == block.pieces) {
        kernels.merge(attention_, block.queries, partials + block.first_float, block.pieces);
      }
    }
  }

 private:
  static constexpr Size kBlockRows = 768;  // That share each copy of a span of keys.
  static constexpr Size kMostSplitTokens = 16, kShortPiece = 64, kLongPiece = 512, kMostPieces = 128;

  struct Block {
    QueryBlock queries;
    Size first_key, keys;
    bool may_split;
    Size pieces = 1, first_float = 0;  // Of its partial results.
  };
  struct Task {
    Size block, first_key, keys, first_float, scores;
  };
  struct alignas(64) Line {
    float numbers[16];
  };

  Size rows_of(const Block& block) const { return block.queries.kv_heads * block.queries.count * attention_.sharing(); }

  const Attention& attention_;
  const std::int32_t* chosen_;
  Size top_k_;
  std::vector<Block> blocks_;
  std::vector<Task> tasks_;
  std::unique_ptr<Line[]> partials_;
  std::vector<std::atomic<Size>> finished_;  // Each block's pieces.
  std::atomic<Size> begun_ = 0;
};

}  // namespace moe_jax
