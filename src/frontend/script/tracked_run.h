#pragma once

#include <functional>

#include "frontend/script/script.h"
#include "frontend/trace/tracer.h"

namespace respool {

// A call that has just been recorded, and has changed nothing but tensors' values and the numbers among `variables`.
struct RecordedCall {
  PyObject* args;
  PyObject* kwargs;  // may be null
  const std::function<py::object(PyObject*, PyObject*)>& call_python;
  const FlatArguments& structure;
  Tracer& tracer;
  // The numbers of the state to track, with the values that they had before the call.
  std::vector<NumberSlot> variables;
  // Whether the arguments are as they were.
  c10::function_ref<bool()> are_arguments_unchanged;
};

// Runs the call's Python once more, with tracked numbers and as a mock run, and returns what it did as a script. The
// run must take the same way through the Python and give the same tape. It leaves no trace, and nobody gets its result.
// `state` is told to let the script's variables vary. Throws FallbackReason.
Script write_script(const RecordedCall& call, Snapshot& state);

// Python's `self.count += 1` takes no time, and a script's takes the whole call, in which another thread could count or
// reset too. So beside other threads a script may store only floats that the call has changed and then changed back,
// but for rounding. Those race in Python as well.
bool is_only_thread();
bool is_as_it_was(const NumberSlot& slot);

}  // namespace respool
