#pragma once

#include <memory>

#include "engine/aten/recording.h"
#include "frontend/guards/arguments.h"
#include "frontend/region/session.h"

namespace respool {

// What plans and scripts alike assume beyond a call's signature: the state, and how the arguments relate to it.
class StateGuards {
 public:
  // `is_identified` says of an argument whether the code has made a number or a key from its address.
  StateGuards(std::shared_ptr<Snapshot> state, const FlatArguments& arguments,
              c10::function_ref<bool(PyObject*)> is_identified);

  // For arguments with the same signature. The state must hold now.
  bool accepts(const FlatArguments& arguments) const { return relation_to_state(arguments) == relation_; }

  Snapshot& state() const { return *state_; }
  const std::shared_ptr<Snapshot>& shared_state() const { return state_; }
  // By place among the objects of the arguments.
  const std::vector<bool>& identified() const { return is_identified_; }

  // Throws FallbackReason if the recording uses what these guards do not cover.
  void check_covers(const Recording& recording, const Session& session) const;

 private:
  std::vector<int64_t> relation_to_state(const FlatArguments& arguments) const;

  std::shared_ptr<Snapshot> state_;
  std::vector<bool> is_identified_;
  std::vector<int64_t> relation_;
};

}  // namespace respool
