#pragma once

#include "frontend/cpython/python.h"

namespace respool {

// Adds the class `Entry(target, session, is_root, inner)`: the callable through which an accelerated module or
// function is called. `inner` is what a module's call was replaced by before, or None.
void add_entry_type(py::module_& module);

}  // namespace respool
