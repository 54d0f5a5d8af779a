#include "stream/workers.h"

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <tuple>
#include <vector>

namespace respool::stream {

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

  bool is_of_parent() const { return forks_ != fork_count(); }

  void post(Job job, int count) {
    const std::lock_guard lock(mutex_);
    while (std::ssize(threads_) < count) threads_.emplace_back(&Team::work, this, threads_.size());
    jobs_.push_back(std::move(job));
    delay_forks();
    changed_.notify_one();
  }

 private:
  void work(int index) {
    while (const Job job = next_job()) {
      job(index);
      allow_forks();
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

  int64_t forks_ = fork_count();
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Job> jobs_;
  bool closing_ = false;
  std::vector<std::thread> threads_;
};

Workers::Workers(int count) : count_(count) {}

Workers::~Workers() { forget_parents_team(); }

void Workers::post(Job job) {
  const std::lock_guard lock(mutex_);
  forget_parents_team();
  if (!team_) team_ = std::make_unique<Team>();
  team_->post(std::move(job), count_);
}

// The parent's threads do not exist in a forked child, and may have held the team's lock.
void Workers::forget_parents_team() {
  if (team_ && team_->is_of_parent()) std::ignore = team_.release();
}

}  // namespace respool::stream
