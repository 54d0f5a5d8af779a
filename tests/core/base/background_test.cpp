#include "base/background.h"

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <thread>

#include "base/effort.h"

namespace respool {
namespace {

// Stands for a lock inside a library.
class Busy {
 public:
  void work() {
    is_busy_ = has_begun_ = true;
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    is_busy_ = false;
  }

  bool is_seen_by_a_fork() const {
    while (!has_begun_) std::this_thread::yield();
    const pid_t child = fork();
    if (child == 0) _exit(is_busy_ ? 1 : 0);
    int status = -1;
    waitpid(child, &status, 0);
    return status != 0;
  }

 private:
  std::atomic<bool> is_busy_ = false;
  std::atomic<bool> has_begun_ = false;
};

TEST(Background, AForkComesBetweenTwoJobs) {
  Busy busy;
  std::vector<Pending<void>> jobs;
  jobs.reserve(4);
  for (int i = 0; i < 4; ++i) jobs.emplace_back([&] { busy.work(); });
  EXPECT_FALSE(busy.is_seen_by_a_fork());
  for (Pending<void>& job : jobs) job.take();
}

TEST(Background, AForkHoldsALongJobAtACheckpoint) {
  Busy busy;
  std::atomic<bool> has_forked = false;
  Pending<void> job([&] {
    while (!has_forked) {
      busy.work();
      background_checkpoint();
    }
  });
  for (int i = 0; i < 3; ++i) EXPECT_FALSE(busy.is_seen_by_a_fork());
  has_forked = true;
  job.take();
}

TEST(Background, AForkWaitsForTheWorkBesideAJob) {
  Busy busy;
  std::atomic<bool> has_forked = false;
  Pending<void> job([&] {
    while (!has_forked) {
      std::future<void> beside = start_beside([&] {
        background_checkpoint();
        busy.work();
      });
      while (beside.wait_for(std::chrono::milliseconds(1)) != std::future_status::ready) background_checkpoint();
      beside.get();
      background_checkpoint();
    }
  });
  EXPECT_FALSE(busy.is_seen_by_a_fork());
  has_forked = true;
  job.take();
}

}  // namespace
}  // namespace respool
