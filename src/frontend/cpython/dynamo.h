#pragma once

#include "frontend/cpython/python.h"

// Access to Dynamo's frame evaluation hook.
namespace respool {

// torch._C._dynamo.eval_frame, whose `set_eval_frame` turns the compiler on and off for a thread.
py::object compiler_hooks();

// True while torch.compile evaluates this thread's frames in Python's place.
bool is_compiling();

}  // namespace respool
