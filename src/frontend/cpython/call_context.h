#pragma once

#include <cstdint>

namespace respool {

class Region;
struct Session;

// What the accelerated calls on one thread's stack tell those inside them.
struct CallContext {
  static CallContext& current() {
    thread_local CallContext context;
    return context;
  }

  int depth = 0;                                     // of regions
  bool bypasses_regions = false;                     // an enclosing region has to see plain Python
  bool defers_signals = false;                       // to the end of the plan that is running
  Region* root_in_cooldown = nullptr;                // which takes the entries of submodules that gave up
  int64_t replayed_ops = 0;                          // so far on this thread
  const Session* precision_session = nullptr;        // whose call has set the policy's precision
  const Session* explicit_device_session = nullptr;  // whose call has suspended the default device
};

}  // namespace respool
