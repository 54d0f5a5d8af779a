#pragma once

#include <cstdint>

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

// Under `ReadyOnly`: a verdict or a kernel is not at hand. It is no std::exception, since nothing has failed.
struct NotReady {};

}  // namespace respool
