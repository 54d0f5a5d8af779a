#pragma once

#include <functional>

#include "frontend/effects/carried_state.h"
#include "frontend/script/script.h"
#include "frontend/trace/tracer.h"

namespace respool {

// A call that has just been recorded. Beyond its edits it has changed only tensors' values and the numbers among
// `variables`.
struct RecordedCall {
  CallObjects given;
  const std::function<py::object(PyObject*, PyObject*)>& call_python;
  const ObjectContents& before;  // of its structure
  std::span<const Edit> edits;
  const CarriedSlots& carried;
  Tracer& tracer;
  // The numbers of the state to track, with the values that they had before the call.
  std::vector<NumberSlot> variables;
  // Takes other objects apart as the call's structure was.
  c10::function_ref<FlatArguments(const CallObjects&, FlatArguments::Options)> flatten;
};

// Runs the call's Python once more, with tracked numbers and as a mock run, and returns what it did as a script. The
// run must take the same way through the Python and give the same tape. It leaves no trace, and nobody gets its result.
// `state` is told to let the script's variables vary. Throws FallbackReason.
Script write_script(const RecordedCall& call, Snapshot& state);

// True for a float that the call has changed and then changed back, but for rounding. Such stores race in Python as
// well, so neither a tracked run nor a replay has to keep other threads from them.
bool is_as_it_was(const NumberSlot& slot);

}  // namespace respool
