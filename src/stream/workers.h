#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace respool::stream {

// Threads that start jobs in the order in which they were posted, and finish them all before they are destroyed.
class Workers {
 public:
  // A job is given the index of its thread, and must not throw.
  using Job = std::function<void(int)>;

  explicit Workers(int count) : count_(count) {}
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;

  ~Workers() {
    std::unique_lock lock(mutex_);
    closing_ = true;
    lock.unlock();
    changed_.notify_all();
    for (std::thread& thread : threads_) thread.join();
  }

  void post(Job job) {
    const std::lock_guard lock(mutex_);
    while (std::ssize(threads_) < count_) threads_.emplace_back(&Workers::work, this, threads_.size());
    jobs_.push_back(std::move(job));
    changed_.notify_one();
  }

 private:
  void work(int index) {
    for (;;) {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [this] { return closing_ || !jobs_.empty(); });
      if (jobs_.empty()) return;
      const Job job = std::move(jobs_.front());
      jobs_.pop_front();
      lock.unlock();
      job(index);
    }
  }

  int count_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Job> jobs_;
  bool closing_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace respool::stream
