// Sharing work among the threads of XLA's own pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <memory>
#include <thread>

#include "kernels.h"
#include "xla/ffi/api/ffi.h"

namespace moe_jax {

// Work is counted in multiply-adds, and reading a weight from memory counts as several. Waking a thread for less than
// this costs more than it saves.
constexpr Size kWorkWorthAThread = 1 << 19;
constexpr Size kWorkOfReading = 4;

// Calls `run(first, end)` on ranges that together cover [0, count). The ranges start long, so that a thread reads
// memory in order, and get shorter, so that the threads finish together.
//
// The caller works too, and waits only for ranges that a helper has begun. So a busy pool cannot deadlock it.
inline void parallel_for(xla::ffi::ThreadPool& pool, Size count, Size work, std::function<void(Size, Size)> run) {
  // With simulated devices, the pool has more threads than there are cores.
  static const Size cores = std::thread::hardware_concurrency();
  Size threads = std::min({pool.num_threads(), cores, count, work / kWorkWorthAThread});
  if (threads <= 1) return run(0, count);
  struct Job {
    std::function<void(Size, Size)> run;
    std::atomic<Size> claimed = 0, finished = 0;
  };
  auto job = std::make_shared<Job>();  // A helper may start after the caller has returned.
  job->run = std::move(run);
  auto help = [job, count, threads] {
    for (Size first = job->claimed; first < count;) {
      Size end = first + ceil_div(count - first, 2 * threads);
      if (!job->claimed.compare_exchange_weak(first, end)) continue;
      job->run(first, end);
      job->finished += end - first;
      first = job->claimed;
    }
  };
  for (Size i = 1; i < threads; i++) pool.Schedule(decltype(help)(help));
  help();
  while (job->finished < count) std::this_thread::yield();
}

}  // namespace moe_jax
