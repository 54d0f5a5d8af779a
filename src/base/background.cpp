#include "base/background.h"

#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <stdexcept>
#include <thread>

#include "base/effort.h"
#include "base/forks.h"

namespace respool {
namespace {

std::atomic<bool> is_stopping = false;
thread_local bool is_background_thread = false;

// Its thread ends whenever it runs out of jobs, so an idle process has none.
struct BackgroundQueue {
  int64_t process = fork_count();
  std::mutex mutex;
  std::condition_variable has_changed;
  std::deque<std::weak_ptr<std::function<void()>>> jobs;
  bool has_thread = false;
  bool is_working = false;
  int pauses = 0;
  std::chrono::steady_clock::time_point pause_deadline;

  void wait_out_pauses(std::unique_lock<std::mutex>& lock) {
    if (pauses == 0) return;
    is_working = false;
    has_changed.notify_all();
    has_changed.wait(lock, [&] { return pauses == 0 || is_stopping; });
    is_working = true;
  }

  void work() {
    constexpr int kNiceness = 10;
    // On Linux the priority is the thread's, and those that it starts inherit it. glibc 2.28 has no gettid().
    setpriority(PRIO_PROCESS, syscall(SYS_gettid), kNiceness);
    thread_effort() = Effort::Background;
    is_background_thread = true;
    std::unique_lock lock(mutex);
    for (wait_out_pauses(lock); !jobs.empty() && !is_stopping; wait_out_pauses(lock)) {
      auto job = jobs.front().lock();
      jobs.pop_front();
      lock.unlock();
      if (job) (*job)();
      job.reset();
      lock.lock();
    }
    has_thread = is_working = false;
    has_changed.notify_all();
  }
};

// A forked child leaves its parent's queue alone, since that may be locked for good.
BackgroundQueue& background_queue() {
  static ForkSafeMutex mutex;
  static BackgroundQueue* queue = nullptr;
  const std::lock_guard lock(mutex);
  if (!queue || queue->process != fork_count()) queue = new BackgroundQueue;
  return *queue;
}

}  // namespace

void run_in_background(std::weak_ptr<std::function<void()>> job) {
  BackgroundQueue& queue = background_queue();
  const std::lock_guard lock(queue.mutex);
  if (is_stopping) return;
  queue.jobs.push_back(std::move(job));
  if (queue.has_thread) return;
  std::thread(&BackgroundQueue::work, &queue).detach();
  queue.has_thread = queue.is_working = true;
}

void stop_background_work() {
  is_stopping = true;
  BackgroundQueue& queue = background_queue();
  std::unique_lock lock(queue.mutex);
  queue.has_changed.notify_all();
  queue.has_changed.wait(lock, [&] { return !queue.has_thread; });
}

void pause_background_work() {
  constexpr std::chrono::seconds kLongestWait(10);
  BackgroundQueue& queue = background_queue();
  std::unique_lock lock(queue.mutex);
  if (queue.pauses++ == 0) queue.pause_deadline = std::chrono::steady_clock::now() + kLongestWait;
  queue.has_changed.wait_until(lock, queue.pause_deadline, [&] { return !queue.is_working; });
}

void resume_background_work() {
  BackgroundQueue& queue = background_queue();
  const std::lock_guard lock(queue.mutex);
  if (queue.pauses > 0 && --queue.pauses == 0) queue.has_changed.notify_all();
}

void background_checkpoint() {
  if (is_background_thread && !has_work_beside()) {
    BackgroundQueue& queue = background_queue();
    std::unique_lock lock(queue.mutex);
    queue.wait_out_pauses(lock);
  }
  if (is_stopping && thread_effort() == Effort::Background) throw std::runtime_error("the process is ending");
}

}  // namespace respool
