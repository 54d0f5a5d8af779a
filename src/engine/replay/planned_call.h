#pragma once

#include <c10/util/FunctionRef.h>

#include <span>

#include "base/stopwatch.h"
#include "engine/aten/fallback_reason.h"
#include "engine/aten/recording.h"

namespace respool {

// One call of the user's, as a plan cache sees it. The front end's subclass keeps the result.
//
// The caller holds one lock, which protects the cache and its plans: the GIL, or a mutex. Any of these methods may
// release it for a time.
class PlannedCall {
 public:
  PlannedCall(std::span<const Input> inputs, const Stopwatch& clock) : inputs(inputs), clock(clock) {}
  PlannedCall(const PlannedCall&) = delete;
  PlannedCall& operator=(const PlannedCall&) = delete;
  virtual ~PlannedCall() = default;

  // Runs the user's own code, with no replay inside it.
  virtual void run_eagerly() = 0;
  virtual void unlocked(c10::function_ref<void()> work) = 0;
  // Tells why this kind of call runs eager.
  virtual void fall_back(FallbackReason reason, bool starts_cooldown) = 0;

  const std::span<const Input> inputs;
  const Stopwatch& clock;    // started with the call
  bool awaits_plan = false;  // a plan that would take it is still being compiled
};

}  // namespace respool
