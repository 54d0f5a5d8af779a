#pragma once

#include <cstdint>
#include <future>
#include <memory>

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

// Whatever this thread has started beside itself owns a share of it until it ends.
inline const std::shared_ptr<bool>& work_beside() {
  thread_local const auto shared = std::make_shared<bool>();
  return shared;
}

inline bool has_work_beside() { return work_beside().use_count() > 1; }

// Does some of this thread's work on another.
template <typename Work>
std::future<void> start_beside(Work work) {
  auto run = [work = std::move(work), effort = thread_effort(), share = work_beside()]() mutable {
    const std::shared_ptr<bool> until_the_end = std::move(share);
    thread_effort() = effort;
    work();
  };
  return std::async(std::launch::async, std::move(run));
}

// Under `ReadyOnly`: a verdict or a kernel is not at hand. It is no std::exception, since nothing has failed.
struct NotReady {};

}  // namespace respool
