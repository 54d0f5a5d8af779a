#pragma once

#include <chrono>
#include <functional>
#include <future>
#include <memory>

#include "base/forks.h"

// One thread of low priority that runs jobs in order, with `Effort::Background`.
namespace respool {

// The job is skipped if it has no owner left when its turn comes.
void run_in_background(std::weak_ptr<std::function<void()>> job);

// Ends the running job at its next `background_checkpoint`, waits for that, and runs no more. Call it before the
// process exits, without a lock that a job may need.
void stop_background_work();

// For a fork, whose child would inherit the locks that a job holds inside ATen, NVRTC or glibc. Waits until the running
// job has ended or has come to a `background_checkpoint`, and holds it there. Pauses nest. It waits for some seconds at
// most, since the job may need what the caller holds.
void pause_background_work();
void resume_background_work();

// Where a job holds no lock.
void background_checkpoint();

// A value that the background thread works out. Destroying this does not wait.
template <typename Value>
class Pending {
 public:
  template <typename Work>
  explicit Pending(Work work) {
    const auto task = std::make_shared<std::packaged_task<Value()>>(std::move(work));
    value_ = task->get_future();
    job_ = std::make_shared<std::function<void()>>([task] { (*task)(); });
    run_in_background(job_);
  }

  bool is_done() const { return value_.wait_for(std::chrono::seconds(0)) == std::future_status::ready; }
  // True in a forked child, where it never will be.
  bool is_lost() const { return process_ != fork_count(); }
  // Once it is done. Throws what the work threw.
  Value take() { return value_.get(); }

 private:
  int64_t process_ = fork_count();
  std::future<Value> value_;
  std::shared_ptr<std::function<void()>> job_;
};

}  // namespace respool
