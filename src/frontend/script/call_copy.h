#pragma once

#include "frontend/script/tracked_number.h"
#include "frontend/script/tracked_run.h"

namespace respool {

// What a tracked run is given: a private copy of what the recorded call was given, with tracked numbers.
class CallCopy {
 public:
  // Throws FallbackReason.
  CallCopy(const RecordedCall& call, const Snapshot& state, TrackedNumbers& numbers);
  CallCopy(const CallCopy&) = delete;
  CallCopy& operator=(const CallCopy&) = delete;

  CallObjects objects() const { return {args_.ptr(), kwargs_.ptr(), carried_.ptr()}; }
  // It has the signature of the call's own.
  const FlatArguments& structure() const { return structure_; }

  bool has_read_a_log() const;
  // After the run. Nothing if it has changed what no edit can, or what is not a copy.
  std::optional<std::vector<Edit>> edits() const;
  py::list outcome(PyObject* result, std::span<const Edit> edits) const { return before_->outcome(result, edits); }

 private:
  bool are_of_copies(std::span<const Edit> edits) const;

  const FlatArguments& original_;
  py::object args_;
  py::object kwargs_;
  py::object carried_;
  std::vector<const void*> logs_;
  FlatArguments structure_;
  std::vector<py::object> kept_;  // the run may drop what its arguments hold
  std::optional<ObjectContents> before_;
};

}  // namespace respool
