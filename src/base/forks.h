#pragma once

#include <cstdint>
#include <mutex>

// A forked child has only the thread that forked. So a fork waits until no other is halfway through a change, and the
// child can tell what those others had taken and will never give back.
namespace respool {

// A fork waits until each `delay_forks` has had its `allow_forks`, on any thread. What lies between the two must not
// need Python's lock, which the forking thread holds.
void delay_forks();
void allow_forks();

struct ForkDelay {
  ForkDelay() { delay_forks(); }
  ForkDelay(const ForkDelay&) = delete;
  ForkDelay& operator=(const ForkDelay&) = delete;
  ~ForkDelay() { allow_forks(); }
};

// A mutex that no thread holds or waits for during a fork.
class ForkSafeMutex {
 public:
  void lock() {
    delay_forks();
    mutex_.lock();
  }
  void unlock() {
    mutex_.unlock();
    allow_forks();
  }

 private:
  std::mutex mutex_;
};

// Unlike the system's ids, thread ids are never reused. None is 0.
using ThreadId = int64_t;
ThreadId current_thread();
// Whether the thread was in a process from which this one was forked, and did not come along.
bool is_left_behind(ThreadId thread);

// The count of forks that led to this process.
int64_t fork_count();

}  // namespace respool
