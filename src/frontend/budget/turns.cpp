#include "frontend/budget/turns.h"

#include <c10/util/ScopeExit.h>
#include <pthread.h>

#include <algorithm>
#include <chrono>

#include "frontend/cpython/python.h"

namespace respool {
namespace {

constexpr std::chrono::milliseconds kBetweenLooks{50};
// A call stands still if it uses no weight for this many looks: few if its thread sleeps, many if it computes.
constexpr int kLooksAtSleeper = 20;
constexpr int kLooksAtWorker = 1200;
// A thread that polls now and then counts as asleep.
constexpr std::chrono::milliseconds kSleepersTime{1};

std::chrono::nanoseconds time_on(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

}  // namespace

ThreadId Turns::holder() {
  queue_.remove_if([](const Ticket& ticket) { return is_left_behind(ticket.thread); });
  return queue_.empty() ? 0 : queue_.front().thread;
}

bool Turns::take(const stream::Pager& pager) {
  const bool is_free = holder() == 0;
  pthread_getcpuclockid(pthread_self(), &queue_.emplace_back().clock);
  if (is_free) return true;
  // By the thread, since a signal's handler that calls the model may have used this ticket and left its own.
  auto leave = c10::make_scope_exit([&] {
    if (holder() == current_thread()) return give_back();
    queue_.erase(std::ranges::find(queue_, current_thread(), &Ticket::thread));
  });
  if (!wait(queue_.back().is_first.get_future(), pager)) return false;
  leave.release();
  return true;
}

bool Turns::wait(const std::future<void>& is_first, const stream::Pager& pager) {
  int64_t position = -1;
  std::chrono::nanoseconds time{};
  for (int still = 0, asleep = 0; holder() != current_thread();) {
    if (asleep >= kLooksAtSleeper || still >= kLooksAtWorker) return false;
    const std::chrono::nanoseconds time_before = std::exchange(time, time_on(queue_.front().clock));
    const int64_t position_before = position;
    {
      const py::gil_scoped_release unlocked;
      is_first.wait_for(kBetweenLooks);
      position = pager.position();
    }
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    still = position == position_before ? still + 1 : 0;
    asleep = still > 0 && std::chrono::abs(time - time_before) < kSleepersTime ? asleep + 1 : 0;
  }
  return true;
}

void Turns::give_back() {
  queue_.pop_front();
  if (holder() != 0) queue_.front().is_first.set_value();
}

}  // namespace respool
