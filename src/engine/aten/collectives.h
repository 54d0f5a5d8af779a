#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <span>
#include <vector>

#include "tape/tape.h"

namespace respool {

// Torch's functional collectives, and the operator that stands for a process group's blocking ones.
bool is_collective(const c10::OperatorHandle& handle);
bool is_wait_for_collective(const c10::OperatorHandle& handle);

// A recording and a plan wait for each collective at once, so no later step has to.
void wait_for_collective(c10::ArrayRef<c10::IValue> results);

// The args whose values a collective sends: those that it only reads, or else all.
std::vector<int> sent_args(const Op& op);

// What the collectives of one call were given and what they gave, for a dry run to use in their place.
class CollectiveLog {
 public:
  void begin(std::span<const at::Tensor> sent);
  // With what it has written, and then its new results.
  void end(std::span<const at::Tensor> outputs);

  // Fills the outputs as the next collective did. False if that was given other values.
  bool repeat(std::span<const at::Tensor> sent, std::span<const at::Tensor> outputs);

 private:
  struct Entry {
    std::vector<at::Tensor> sent;
    std::vector<at::Tensor> outputs;
  };
  std::vector<Entry> entries_;
  size_t repeated_ = 0;
};

}  // namespace respool
