#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>
#include <span>
#include <vector>

#include "tape/tape.h"

namespace respool {

// Torch's functional collectives, and the operator that stands for a process group's blocking ones.
bool is_collective(const c10::OperatorHandle& handle);
bool is_wait_for_collective(const c10::OperatorHandle& handle);

// A plan waits for each collective at once, so no later step has to. `CollectiveWatch` sees to it that this is safe.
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

// Follows a recorded call's functional collectives from their starts to their waits, and adds no wait of its own.
// Waiting early can hang if eager communicates in between, since other ranks may start things in another order.
class CollectiveWatch {
 public:
  // The log, which must outlive this, gets each collective from now on.
  void use_log(CollectiveLog& log) { log_ = &log; }

  // Around a collective that is on the tape. `tensors` are the op's, by arg.
  void begin(const Op& op, std::span<const at::Tensor> tensors);
  void started(const Op& op, std::span<const at::Tensor> tensors, c10::ArrayRef<c10::IValue> results);
  void waited(const at::Tensor& tensor);

  // Where the collective that has not been waited for was started, if there is one.
  std::optional<Site> unfinished() const { return awaited_.empty() ? std::nullopt : std::optional(site_); }

 private:
  void finish_if_waited();

  CollectiveLog* log_ = nullptr;
  Site site_;
  std::vector<at::Tensor> outputs_;
  std::vector<c10::Storage> awaited_;
};

}  // namespace respool
