#pragma once

#include "engine/replay/program.h"

namespace respool {

// Allows a program's graph to be launched before all guards have passed. Such a run writes only its own memory and
// cannot fail on any data, so if its weights are still there, its results can simply be dropped.
class SpeculativeLaunch {
 public:
  // Nothing if a run could do harm. The program must outlive the result.
  static std::optional<SpeculativeLaunch> of(const Program& program);

  bool weights_are_in_place() const;

 private:
  struct Weight {
    const c10::StorageImpl* storage;  // the program's weak reference keeps it readable, and without data once freed
    const char* address;
    int64_t bytes;
  };

  std::vector<Weight> weights_;  // in the order in which their storages lie in memory
};

}  // namespace respool
