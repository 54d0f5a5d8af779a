#pragma once

#include <span>
#include <unordered_set>

#include "engine/aten_call.h"

namespace respool {

// Finds a composite op that does more than call other ops: one that allocates a tensor and fills it with a kernel of
// its own. The tape would lack that work, and verification can miss the lack if it is used only as a mask.
class BlankBuffers {
 public:
  void allocated(BufferId buffer) { blank_.insert(buffer); }

  // For each op that goes onto the tape.
  void note(const Op& op);

  // Around the outermost composite op. `first` is the next buffer to be made. True if it filled a tensor unseen.
  void enter(BufferId first);
  bool leave(const c10::OperatorHandle& handle, std::span<const BufferId> results) const;

 private:
  bool is_own(BufferId buffer) const { return buffer >= first_ && blank_.contains(buffer); }

  std::unordered_set<BufferId> blank_;  // allocated, and written by no op since
  BufferId first_ = 0;
  bool read_own_ = false;
};

}  // namespace respool
