#pragma once

#include "frontend/cpython/python.h"

namespace respool {

// Adds `Checkpoint`, `Load` and `commit`, on which python/respool/_weights/load.py and _meta.py are built.
void add_weight_types(py::module_& module);

}  // namespace respool
