#pragma once

#include "bindings/code_set.h"

namespace respool {

// Adds the keys of sys.modules that a piece of code may have looked up.
void add_modules(py::set& modules, const CodeSet::Member& member);

}  // namespace respool
