#pragma once

#include "frontend/cpython/python.h"

namespace respool {

// Adds what a profile needs to save and put back a tensor. None of it runs a subclass's Python or changes a guard.
void add_tensor_state(py::module_ module);

}  // namespace respool
