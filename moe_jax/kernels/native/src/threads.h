// Sharing work among the threads of XLA's own pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>

#include "kernels.h"
#include "xla/ffi/api/ffi.h"

namespace moe_jax {

// Work is counted in multiply-adds, and reading a weight from memory counts as several. Giving a thread less than this
// costs more than it saves.
constexpr Size kWorkWorthAThread = 1 << 18;
constexpr Size kWorkOfReading = 4;

// Calls `run(first, end)` on ranges that together cover [0, count). The ranges start long, so that a thread reads
// memory in order, and get shorter, so that the threads finish together. A thread takes no other call's ranges between
// two of this one's.
//
// The caller works too, and waits only for ranges that a helper has begun. So a busy pool cannot deadlock it.
void parallel_for(xla::ffi::ThreadPool& pool, Size count, Size work, std::function<void(Size, Size)> run);

}  // namespace moe_jax
