#pragma once

#include <chrono>
#include <thread>

#include "base/forks.h"
#include "base/scoped.h"
#include "base/stopwatch.h"
#include "frontend/cpython/python.h"

namespace respool {

// While it lives, some model's state holds what only a tracked run may see, and other threads wait where they come by
// `wait`. The GIL guards this.
class ExclusiveState {
 public:
  // It gives up after a while, since the waiting thread may hold what a finalizer on the other one needs.
  static void wait() {
    constexpr double kLongestWait = 5e6;  // microseconds
    if (!is_others()) return;
    for (const Stopwatch watch; is_others() && watch.microseconds() < kLongestWait;) {
      const py::gil_scoped_release unlocked;
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  }

  static bool is_others() { return owner_ != 0 && owner_ != current_thread() && !is_left_behind(owner_); }

 private:
  static inline ThreadId owner_ = 0;

  Scoped<ThreadId> own_{owner_, current_thread()};
};

}  // namespace respool
