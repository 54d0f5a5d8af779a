#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <span>

#include "engine/aten/recording.h"

namespace respool {

// The tensors of a call from C++, and all that a plan may assume about them and about torch's modes.
struct TensorCall {
  // Undefined tensors are allowed. `state` counts by address too.
  TensorCall(std::span<const at::Tensor> arguments, std::span<const at::Tensor> state, std::vector<int64_t> numbers);

  std::vector<int64_t> key;
  std::vector<Input> inputs;
  std::optional<std::string> fallback_reason;  // why no plan may take the call; the rest is then incomplete
};

}  // namespace respool
