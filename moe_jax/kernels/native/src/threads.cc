// A decode step has hundreds of short jobs, and waking a thread takes about as long as one of them. So a helper that
// has finished a job stays awake for a moment, and watches a board on which callers post the next.
#include "threads.h"

#include <chrono>
#include <condition_variable>
#include <fstream>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace moe_jax {
namespace {

using Clock = std::chrono::steady_clock;
constexpr auto kStayAwake = std::chrono::microseconds(100);
constexpr Size kPartsOfTheRest = 3;  // A range is this fraction of what is left of its stretch.

struct Job {
  // Each thread starts on a stretch of its own, so that its ranges follow each other. Then it helps with the others.
  struct alignas(64) Stretch {
    std::atomic<Size> next;
    Size end;
  };
  std::function<void(Size, Size)> run;
  std::vector<Stretch> stretches;
  Size threads, helpers = 0;
  std::atomic<Size> unfinished;
  std::mutex mutex;
  std::condition_variable finished;

  Job(std::function<void(Size, Size)> run, Size count, Size threads)
      : run(std::move(run)), stretches(threads), threads(threads), unfinished(count) {
    for (Size i = 0; i < threads; i++) {
      stretches[i].next = i * count / threads, stretches[i].end = (i + 1) * count / threads;
    }
  }

  void work(Size thread) {
    for (Size i = 0; i < threads; i++) {
      Stretch& stretch = stretches[(thread + i) % threads];
      for (Size first = stretch.next; first < stretch.end;) {
        Size end = first + ceil_div(stretch.end - first, kPartsOfTheRest);
        if (!stretch.next.compare_exchange_weak(first, end)) continue;
        run(first, end);
        if (!(unfinished -= end - first)) {
          std::lock_guard guard(mutex);
          finished.notify_one();
        }
        first = stretch.next;
      }
    }
  }

  // A helper that is late has probably lost its core, as to Python's thread. Sleeping gives it this one.
  void wait() {
    for (auto sleep_at = Clock::now() + kStayAwake / 2; unfinished && Clock::now() < sleep_at;) continue;
    if (!unfinished) return;
    std::unique_lock guard(mutex);
    finished.wait(guard, [&] { return !unfinished; });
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
    for (auto leave_at = Clock::now() + kStayAwake;;) {
      Size seen = posts_;
      bool may_leave = Clock::now() >= leave_at;
      if (auto [job, thread] = join(may_leave); job) {
        job->work(thread);
        leave_at = Clock::now() + kStayAwake;
      } else if (may_leave) {
        return;
      } else {
        while (posts_ == seen && Clock::now() < leave_at) std::this_thread::yield();
      }
    }
  }

 private:
  // The job that has fewest helpers, of those that want another, and this thread's number in it. If there is none, a
  // helper that may leave has left.
  std::pair<std::shared_ptr<Job>, Size> join(bool may_leave) {
    std::lock_guard guard(lock_);
    std::shared_ptr<Job> chosen;
    for (const auto& job : jobs_) {
      bool wants_help = job->helpers < job->threads - 1;
      if (wants_help && (!chosen || job->helpers < chosen->helpers)) chosen = job;
    }
    if (chosen) return {chosen, ++chosen->helpers};
    if (may_leave) helpers_--;
    return {};
  }

  SpinLock lock_;
  std::vector<std::shared_ptr<Job>> jobs_;  // A helper may still hold one after its caller has returned.
  Size helpers_ = 0;                        // Those that are awake, or in the pool's queue.
  std::atomic<Size> posts_ = 0;
};

// A container may see all the machine's cores and have the time of only a few. More threads would use it up waiting.
Size usable_cores() {
  Size cores = std::thread::hardware_concurrency(), quota = 0, period = 0;
  std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period;  // With no limit, the first is a word.
  return quota > 0 && period > 0 ? std::min(cores, ceil_div(quota, period)) : cores;
}

}  // namespace

void parallel_for(xla::ffi::ThreadPool& pool, Size count, Size work, std::function<void(Size, Size)> run) {
  static Board& board = *new Board;  // It is never destroyed, since a helper may be awake as the process exits.
  static const Size cores = usable_cores();  // With simulated devices, the pool has more threads than that.
  Size most = std::min(pool.num_threads(), cores), threads = std::min({most, count, work / kWorkWorthAThread});
  if (threads <= 1) return run(0, count);
  auto job = std::make_shared<Job>(std::move(run), count, threads);
  for (Size i = board.post(job, most - 1); i; i--) pool.Schedule([] { board.help(); });
  job->work(0);
  board.remove(job);
  job->wait();
}

}  // namespace moe_jax
