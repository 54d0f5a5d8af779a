#include "stream/workers.h"

#include <pthread.h>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <tuple>
#include <vector>

namespace respool::stream {
namespace {

// The jobs of all workers in the process.
struct AllJobs {
  std::mutex mutex;
  std::condition_variable finished;
  int64_t unfinished = 0;
  int64_t forks = 0;  // that led to this process
};

AllJobs& all_jobs();

// The lock is held across the fork.
void finish_all_jobs() {
  std::unique_lock lock(all_jobs().mutex);
  all_jobs().finished.wait(lock, [] { return all_jobs().unfinished == 0; });
  lock.release();
}

AllJobs& all_jobs() {
  static AllJobs* const jobs = [] {
    const auto in_child = [] {
      ++all_jobs().forks;
      all_jobs().mutex.unlock();
    };
    pthread_atfork(
        finish_all_jobs, [] { all_jobs().mutex.unlock(); }, in_child);
    return new AllJobs;
  }();
  return *jobs;
}

}  // namespace

class Workers::Team {
 public:
  Team() = default;
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;

  ~Team() {
    std::unique_lock lock(mutex_);
    closing_ = true;
    lock.unlock();
    changed_.notify_all();
    for (std::thread& thread : threads_) thread.join();
  }

  bool is_of_parent() const { return forks_ != all_jobs().forks; }

  void post(Job job, int count) {
    const std::lock_guard lock(mutex_);
    while (std::ssize(threads_) < count) threads_.emplace_back(&Team::work, this, threads_.size());
    jobs_.push_back(std::move(job));
    changed_.notify_one();
  }

 private:
  void work(int index) {
    while (const Job job = next_job()) {
      job(index);
      const std::lock_guard lock(all_jobs().mutex);
      if (--all_jobs().unfinished == 0) all_jobs().finished.notify_all();
    }
  }

  // Empty at the end.
  Job next_job() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return closing_ || !jobs_.empty(); });
    if (jobs_.empty()) return {};
    Job job = std::move(jobs_.front());
    jobs_.pop_front();
    return job;
  }

  int64_t forks_ = all_jobs().forks;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Job> jobs_;
  bool closing_ = false;
  std::vector<std::thread> threads_;
};

Workers::Workers(int count) : count_(count) {}

Workers::~Workers() { forget_parents_team(); }

void Workers::post(Job job) {
  const std::lock_guard lock(all_jobs().mutex);
  forget_parents_team();
  if (!team_) team_ = std::make_unique<Team>();
  team_->post(std::move(job), count_);
  ++all_jobs().unfinished;
}

// Its threads do not exist here, and may have held its lock.
void Workers::forget_parents_team() {
  if (team_ && team_->is_of_parent()) std::ignore = team_.release();
}

}  // namespace respool::stream
