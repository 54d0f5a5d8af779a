#pragma once

#include <cstdint>
#include <future>

namespace respool {

// What a thread may spend on making a plan.
enum class Effort : uint8_t {
  Blocking,    // whatever it takes, while the caller waits
  Background,  // the same beside the caller, so with fewer cores and with nothing that would disturb it
  ReadyOnly,   // no trial and no compiling
};

inline Effort& thread_effort() {
  thread_local Effort effort = Effort::Blocking;
  return effort;
}

// Does some of this thread's work on another.
template <typename Work>
std::future<void> start_beside(Work work) {
  return std::async(std::launch::async, [work = std::move(work), effort = thread_effort()]() mutable {
    thread_effort() = effort;
    work();
  });
}

// Under `ReadyOnly`: a verdict or a kernel is not at hand. It is no std::exception, since nothing has failed.
struct NotReady {};

}  // namespace respool
