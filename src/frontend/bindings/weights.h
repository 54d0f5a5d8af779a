#pragma once

#include "frontend/cpython/python.h"

namespace respool {

// Adds `Checkpoint`, `Load` and `commit`, on which load.py and meta.py in python/respool/_weights are built.
void add_weight_types(py::module_& module);

}  // namespace respool
