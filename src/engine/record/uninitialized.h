#pragma once

#include <memory_resource>
#include <span>
#include <unordered_set>

#include "engine/aten/aten_call.h"

namespace respool {

// Finds tensors that are allocated by an op and then filled by none: by `at::tensor`, or by a composite op with a
// kernel of its own. The tape would lack that work, and verification can miss the lack if it is used only as a mask.
class UninitializedBuffers {
 public:
  void allocated(BufferId buffer) { unwritten_.insert(buffer); }

  // Call it for each op that goes onto the tape. True if the op reads an uninitialised tensor.
  bool note(const Op& op);

  // These bracket the outermost composite op. `first` is the next buffer to be made. `leave` is true if the op
  // returns an uninitialised tensor.
  void enter(BufferId first) { first_ = first; }
  bool leave(const c10::OperatorHandle& handle, std::span<const BufferId> results) const;

 private:
  std::pmr::unsynchronized_pool_resource pool_;          // packed_tape.h says why
  std::pmr::unordered_set<BufferId> unwritten_{&pool_};  // allocated, and written by no op since
  BufferId first_ = 0;
};

}  // namespace respool
