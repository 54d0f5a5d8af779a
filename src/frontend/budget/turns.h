#pragma once

#include <ctime>
#include <future>
#include <list>

#include "stream/pager.h"

namespace respool {

// The outermost calls under a budget take turns, so that only one has activations. The GIL guards it.
class Turns {
 public:
  // The thread that has the turn, or 0.
  ThreadId holder();

  // Waits for the turn, and raises what a signal's handler raises meanwhile. False if the call that has the turn
  // stands still: it may be waiting for this thread, which then has to go on without one.
  bool take(const stream::Pager& pager);
  void give_back();

 private:
  struct Ticket {
    ThreadId thread = current_thread();
    clockid_t clock = 0;  // of the thread's processor time
    std::promise<void> is_first;
  };

  bool wait(const std::future<void>& is_first, const stream::Pager& pager);

  std::list<Ticket> queue_;  // the first has the turn
};

}  // namespace respool
