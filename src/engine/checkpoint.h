#pragma once

#include <vector>

#include "engine/frame.h"

namespace respool {

// A copy of state that a run changes: buffers that outlive it, and generators.
class Checkpoint {
 public:
  Checkpoint(Frame& frame, const std::vector<BufferId>& buffers, const std::vector<at::Generator>& generators);

  void restore() const;

  // True if the state is now, bit for bit, what it was when this was taken.
  bool is_current() const;

 private:
  std::vector<std::pair<at::Tensor, at::Tensor>> memory_;  // the bytes, and their copy
  std::vector<std::pair<at::Generator, at::Tensor>> generators_;
};

}  // namespace respool
