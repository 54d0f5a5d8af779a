#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

#include "engine/aten/compat.h"

namespace respool {

// Hides what this thread runs in a scope from its recording, if it has one.
class RecordingPause {
 public:
  RecordingPause() { ++depth(); }
  RecordingPause(const RecordingPause&) = delete;
  RecordingPause& operator=(const RecordingPause&) = delete;
  ~RecordingPause() { --depth(); }

  // How many pauses this thread is in.
  static int& depth() {
    thread_local int count = 0;
    return count;
  }

 private:
  c10::impl::ExcludeDispatchKeyGuard excluded_{compat::kRecorderKey};
};

}  // namespace respool
