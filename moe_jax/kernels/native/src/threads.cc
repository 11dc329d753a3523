// A decode step has hundreds of short jobs, and waking a thread takes about as long as one of them. So a helper that
// has finished a job stays awake for a moment, and watches a board on which callers post the next.
#include "threads.h"

#include <chrono>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace moe_jax {
namespace {

constexpr auto kStayAwake = std::chrono::microseconds(100);

struct Job {
  std::function<void(Size, Size)> run;
  Size count, threads;
  std::atomic<Size> claimed = 0, finished = 0;
  Size helpers = 0;

  void work() {
    for (Size first = claimed; first < count;) {
      Size end = first + ceil_div(count - first, 2 * threads);
      if (!claimed.compare_exchange_weak(first, end)) continue;
      run(first, end);
      finished += end - first;
      first = claimed;
    }
  }
};

// A mutex that keeps its waiters awake.
class SpinLock {
 public:
  void lock() {
    while (taken_.exchange(true, std::memory_order_acquire)) {
      while (taken_.load(std::memory_order_relaxed)) std::this_thread::yield();
    }
  }
  void unlock() { taken_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> taken_ = false;
};

// The jobs in progress. There are several if several devices are simulated.
class Board {
 public:
  // Returns the number of helpers to start, so that the jobs have all that they want, or `most`.
  Size post(const std::shared_ptr<Job>& job, Size most) {
    std::lock_guard guard(lock_);
    jobs_.push_back(job);
    Size wanted = 0;
    for (const auto& open : jobs_) wanted += open->threads - 1;
    Size lacking = std::max<Size>(0, std::min(wanted, most) - helpers_);
    helpers_ += lacking;
    posts_++;
    return lacking;
  }

  void remove(const std::shared_ptr<Job>& job) {
    std::lock_guard guard(lock_);
    jobs_.erase(std::find(jobs_.begin(), jobs_.end(), job));
  }

  // A helper's whole life.
  void help() {
    using Clock = std::chrono::steady_clock;
    for (auto leave_at = Clock::now() + kStayAwake;;) {
      Size seen = posts_;
      bool may_leave = Clock::now() >= leave_at;
      if (std::shared_ptr<Job> job = join(may_leave)) {
        job->work();
        leave_at = Clock::now() + kStayAwake;
      } else if (may_leave) {
        return;
      } else {
        while (posts_ == seen && Clock::now() < leave_at) std::this_thread::yield();
      }
    }
  }

 private:
  // The job that has fewest helpers, of those that want another. If there is none, a helper that may leave has left.
  std::shared_ptr<Job> join(bool may_leave) {
    std::lock_guard guard(lock_);
    std::shared_ptr<Job> chosen;
    for (const auto& job : jobs_) {
      bool wants_help = job->claimed < job->count && job->helpers < job->threads - 1;
      if (wants_help && (!chosen || job->helpers < chosen->helpers)) chosen = job;
    }
    if (chosen) chosen->helpers++;
    else if (may_leave) helpers_--;
    return chosen;
  }

  SpinLock lock_;
  std::vector<std::shared_ptr<Job>> jobs_;  // A helper may still hold one after its caller has returned.
  Size helpers_ = 0;                        // Those that are awake, or in the pool's queue.
  std::atomic<Size> posts_ = 0;
};

}  // namespace

void parallel_for(xla::ffi::ThreadPool& pool, Size count, Size work, std::function<void(Size, Size)> run) {
  static Board& board = *new Board;  // It is never destroyed, since a helper may be awake as the process exits.
  // With simulated devices, the pool has more threads than there are cores.
  static const Size cores = std::thread::hardware_concurrency();
  Size most = std::min(pool.num_threads(), cores), threads = std::min({most, count, work / kWorkWorthAThread});
  if (threads <= 1) return run(0, count);
  auto job = std::make_shared<Job>();
  job->run = std::move(run), job->count = count, job->threads = threads;
  for (Size i = board.post(job, most - 1); i; i--) pool.Schedule([] { board.help(); });
  job->work();
  board.remove(job);
  while (job->finished < count) std::this_thread::yield();
}

}  // namespace moe_jax
